"""Data that can be read only a chunk at a time."""

from collections.abc import Callable, Iterable
from typing import Any

from asyncloader._util import checks
from asyncloader.datasets._readers import is_async, unsafe_of
from asyncloader.errors import OptionError, OptionTypeError

_PRELOADERS = 4


class ChunkDataset:
    """The samples of a reader's chunks, for a `DataLoader`. Their number need not be known.

    The loader's `shuffle=True` shuffles the chunks, and then the samples of each window. The order
    never depends on `preloaders`, `cache_chunks` or timing.

    Args:
        reader: Has `__len__`, which counts chunks, and `read_chunk(i)`, plain or `async def`,
            which returns a list, an array or another iterable of samples.
        window: Chunks that are joined, and then shuffled and preprocessed together.
        preloaders: Calls of `read_chunk` at once. By default 1, or 4 if it is `async def` or the
            reader sets `thread_safe = True`.
        cache_chunks: Chunks that are read ahead of the window in use, at most. By default the
            larger of `window` and twice `preloaders`.
        preprocess: A plain function from a window's list of samples, after any shuffle, to the
            samples to use.
    """

    def __init__(
        self,
        reader: Any,
        *,
        window: int = 1,
        preloaders: int | None = None,
        cache_chunks: int | None = None,
        preprocess: Callable[[list[Any]], Iterable[Any]] | None = None,
    ) -> None:
        if isinstance(reader, type):
            raise OptionTypeError(f"reader must be an instance: write {reader.__name__}(...).")
        for method in ("__len__", "read_chunk"):
            if not callable(getattr(reader, method, None)):
                raise OptionTypeError(
                    f"A chunk reader needs __len__ and read_chunk, but {type(reader).__name__} "
                    f"has no {method}."
                )
        if preprocess is not None and (not callable(preprocess) or is_async(preprocess)):
            raise OptionTypeError(
                f"preprocess must be a plain function, not {preprocess!r}. Await in read_chunk."
            )
        self.reader = reader
        self.preprocess = preprocess
        self.window = checks.integer("window", window, minimum=1)
        if cache_chunks is not None:
            cache_chunks = checks.integer("cache_chunks", cache_chunks, minimum=1)
        if preloaders is None:
            alone = unsafe_of(reader) and not is_async(reader.read_chunk)
            preloaders = 1 if alone else min(_PRELOADERS, cache_chunks or _PRELOADERS)
        self.preloaders = checks.integer("preloaders", preloaders, minimum=1)
        self.cache_chunks = cache_chunks or max(self.window, 2 * self.preloaders)
        if self.cache_chunks < self.preloaders:
            raise OptionError(
                f"cache_chunks is {cache_chunks}, which leaves no room for the chunks of "
                f"{preloaders} preloaders. Raise it, or leave it out."
            )

    def __repr__(self) -> str:
        return (
            f"ChunkDataset({type(self.reader).__name__}, window={self.window}, "
            f"preloaders={self.preloaders}, cache_chunks={self.cache_chunks})"
        )
