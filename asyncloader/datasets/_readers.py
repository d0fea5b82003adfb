"""The ways in which an indexed dataset can be read."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from threading import Thread
from typing import Any

import numpy as np

from asyncloader._util import dtypes, trees
from asyncloader._util.columns import ArrayColumn, arrays_of, is_dense
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.collate._stacking import Columns
from asyncloader.datasets import _methods
from asyncloader.datasets._blocks import _views as _block_views
from asyncloader.datasets._blocks._cache import Blocks
from asyncloader.datasets._mixture import Mixture
from asyncloader.errors import DataError, OptionError, OptionTypeError

_READERS = {
    "read_into": "read_into",
    "get_batch": "get_batch",
    "__getitems__": "get_items",
    "__getitem__": "get_item",
}


def _no_location(index: int) -> str | None:
    return None


def _nothing_to_release() -> list[Thread]:
    return []


@dataclass(frozen=True, kw_only=True)
class Readers:
    """One dataset's readers and traits. At least one reader is set, and all give the same data.

    The loader prefers them in the order listed. It passes only indices in `range(len(dataset))`,
    at least one a call, and the readers must not change or keep an array of indices.

    Where `mixture_of(dataset)` is set, the indices are those of its sources laid end to end.
    """

    # It fills C-contiguous arrays shaped like `schema`, for an int64 array. It is never async.
    read_into: Callable[[Array, Any], None] | None = None
    get_batch: Callable[[Array], Any] | None = None  # It returns the collated batch.
    get_items: Callable[[list[int]], Any] | None = None  # It returns a list of samples.
    get_item: Callable[[int], Any] | None = None  # It returns one sample.

    schema: Any = None  # With `read_into`, this is a tree of `Field` shaped like one sample.
    is_async: bool = False  # Every reader that is set returns an awaitable.
    in_memory: bool = False  # `read_into` only copies memory, so it may run on the event loop.
    # A row of `read_into` depends only on its index, so several batches may be read in one call.
    rowwise: bool = False
    # The arrays in RAM, one for each field, whose `rows(indices)` are all that `read_into` copies.
    arrays: Sequence[Array] = ()
    rows: Callable[[Array], Array] = np.asarray
    # It reads the same as `read_into`, with less copying, as fields that overlap in memory.
    read_views: Callable[[Array], list[Array]] | None = None
    # For samples that are arrays of ids and have `lengths`: given indices, starts and counts, it
    # returns those parts of the samples, end to end. Read `lengths` first. It is never async.
    read_spans: Callable[[Array, Array, Array], Array] | None = None
    # Given indices and a batch size, it reads those batches as the default collate would make them.
    get_columns: Callable[[Array, int], list[Columns]] | None = None
    columns_bytes: int = 0  # If `get_columns` is only a gather, it holds this much for a sample.
    packings: tuple[dict[str, Any], ...] = ()  # A state must match these of each `Pack` beneath.
    filters: tuple[str, ...] = ()  # And these digests of the rows that `filters=` kept.
    reuses_buffers: bool = False  # The next call may overwrite a batch or a list of samples.
    optional_keys: bool = False  # A key that one sample's dict lacks is None in the batch.
    tensors: bool = False  # The arrays that `read_into` fills are delivered as torch tensors.
    # These are the user's objects behind the readers that only one thread at a time may call.
    unsafe: tuple[object, ...] = ()
    blocks: Blocks | None = None  # It says which samples are stored together, if that matters.
    locate: Callable[[int], str | None] = _no_location  # It names the file that holds a sample.
    # It closes our files and threads without blocking, and returns the threads for joining.
    # Reads in flight finish, and later reads open what they need again.
    release: Callable[[], list[Thread]] = _nothing_to_release

    def takes_keys(self, dataset: Any) -> bool:
        """Whether only the user's own methods read `dataset`, so that any key can go to them."""
        if self.read_into or self.get_batch or type(dataset) in (list, tuple, range):
            return False
        return getattr(self.get_items or self.get_item, "__self__", None) is dataset


def readers_of(dataset: Any, *, plain: bool = False) -> Readers:
    """How to read `dataset`, which has `__len__` and `__getitem__` or `get_batch`.

    With `plain`, a built-in that can be read either way gives its blocking readers.
    """
    _refuse_lookalikes(dataset)
    if not is_indexed(dataset):
        raise OptionTypeError(
            f"{type(dataset).__name__} is not an indexed dataset: "
            "it needs __len__, and __getitem__ or get_batch."
        )
    if type(dataset) in (list, tuple, range):
        return Readers(get_item=dataset.__getitem__)
    if _is_numeric_array(dataset):
        return _array_readers(ArrayColumn(dataset))
    if is_instance(dataset, "pandas", "Series"):
        return Readers(get_item=dataset.iloc.__getitem__, unsafe=(dataset,))
    if _methods.owner(dataset, "_al_readers") is not None:
        return _builtin(dataset, plain)
    return _through_torch(dataset, _inspect(dataset, _methods.readers(dataset)))


def batched_readers(dataset: Any) -> Readers:
    """A user's readers other than `__getitem__`, which may be the very method that needs them."""
    readers = _methods.readers(dataset, without="__getitem__")
    if not readers:
        raise OptionTypeError(f"{type(dataset).__name__} must define __getitem__ or get_batch.")
    return _inspect(dataset, readers)


def is_indexed(dataset: Any) -> bool:
    """Whether it has a length and a reader. The placeholders of base classes do not count."""
    return _methods.owner(dataset, "__len__") is not None and bool(_methods.readers(dataset))


def mixture_of(dataset: Any) -> Mixture | None:
    """The mixture of a `Mix` or of a view that keeps its order, and otherwise None."""
    mixture: Mixture | None = _methods.attribute(dataset, "_al_mixture")
    return mixture


def refuse_mixture(dataset: Any, use: str) -> None:
    """Refuse to choose samples of a `Mix` by index, which would make all its epochs the same."""
    if mixture_of(dataset):
        raise OptionError(
            f"{use} cannot be applied to a Mix, whose samples change from epoch to epoch. Apply it "
            "to the datasets before mixing them, or pass length= for a shorter epoch."
        )


def is_async(function: Any) -> bool:
    """Whether calling it gives a coroutine, as far as its definition shows."""
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def unsafe_of(thing: Any) -> tuple[object, ...]:
    """A user's dataset or function in a tuple, or nothing if it sets `thread_safe = True`."""
    return () if _methods.attribute(thing, "thread_safe") is True else (thing,)


def defines_readers(kind: Any) -> bool:
    """Whether this very class implements `CheckedDataset`, which a user's subclass does not."""
    return isinstance(kind, type) and "_al_readers" in vars(kind)


def distinct(groups: Iterable[tuple[object, ...]]) -> tuple[object, ...]:
    """The members of all groups, each object once."""
    return tuple({id(member): member for group in groups for member in group}.values())


def release_all(releases: Iterable[Callable[[], list[Thread]]]) -> Callable[[], list[Thread]]:
    """One `release` that calls them all."""
    calls = list(releases)
    return lambda: [thread for release in calls for thread in release()]


def is_instance(value: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def _refuse_lookalikes(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, str | os.PathLike):
        raise OptionTypeError(
            f"{dataset!r} is a path or a text, not a dataset. "
            "Open it with one of al.datasets, such as NpyDataset(path)."
        )
    if (
        is_instance(dataset, "pandas", "DataFrame")
        or is_instance(dataset, "pyarrow", "Table")
        or (isinstance(dataset, Mapping) and isinstance(next(iter(dataset), 0), str))
    ):
        raise OptionTypeError(
            f"This {kind} is indexed by column, not by sample. "
            "Pass al.datasets.ArrayDataset(**columns), with an array for each name."
        )
    if (isinstance(dataset, np.ndarray) or dtypes.is_tensor(dataset)) and dataset.ndim == 0:
        raise OptionTypeError(f"This {kind} is a single value: it has no first axis of samples.")


def _is_numeric_array(dataset: Any) -> bool:
    if type(dataset) in (np.ndarray, np.memmap):
        return dtypes.category(dataset.dtype) != "other"
    return type(dataset) is getattr(sys.modules.get("torch"), "Tensor", None) and is_dense(dataset)


def _array_readers(column: ArrayColumn) -> Readers:
    return Readers(
        read_into=column.read_into,
        schema=column.field,
        get_batch=(lambda i: dtypes.to_tensor(column.read(i))) if column.tensor else column.read,
        get_item=column.row,
        rowwise=True,
        in_memory=column.in_memory,
        arrays=arrays_of([column]),
        tensors=column.tensor,
    )


def _builtin(dataset: Any, plain: bool) -> Readers:
    own: Readers = dataset._al_readers(plain)
    readers = _methods.readers(dataset)
    held = dataset._al_length
    ours = all(defines_readers(_methods.owner(dataset, name)) for name in readers)
    if not ours or len(dataset) != held:
        refuse_mixture(dataset, f"{type(dataset).__name__}'s own reader or __len__")
    if ours:
        if len(dataset) > held:
            raise DataError(
                f"{type(dataset).__name__} gives its length as {len(dataset)} but holds {held} "
                "samples. Override __getitem__ as well as __len__."
            )
        if len(dataset) == held:
            return own
        shorter = _block_views.of_subset(own.blocks, range(len(dataset)))
        return dataclasses.replace(own, blocks=shorter)
    found = _inspect(dataset, readers)
    return dataclasses.replace(
        found,
        tensors=own.tensors and found.read_into is not None,
        unsafe=distinct([found.unsafe, own.unsafe]),
        blocks=own.blocks if len(dataset) == held else None,
        locate=own.locate if len(dataset) == held else _no_location,
        release=own.release,
        packings=own.packings,
        filters=own.filters,
    )


def _inspect(dataset: Any, readers: dict[str, Any]) -> Readers:
    if is_async(readers.get("read_into", len)):
        raise OptionTypeError(
            f"{type(dataset).__name__}.read_into cannot be `async def`. "
            "Make it plain, or define `async def get_batch` instead."
        )
    awaits = is_async(next(iter(readers.values())))
    kept = {_READERS[name]: call for name, call in readers.items() if is_async(call) == awaits}
    schema = _fields(dataset) if "read_into" in kept else None
    return Readers(
        **kept, schema=schema, is_async=awaits, reuses_buffers=True, unsafe=unsafe_of(dataset)
    )


def _fields(dataset: Any) -> Any:
    leaves, structure = trees.flatten(dataset.schema)
    fields = []
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        try:
            fields.append(Field(map(int, leaf.shape), dtypes.parse(leaf.dtype)))
        except (AttributeError, TypeError, ValueError) as error:
            raise OptionTypeError(
                f"In {type(dataset).__name__}.schema, {trees.field_name(path)} needs the shape "
                f"and the numeric dtype of one sample, as np.empty(shape, dtype) has: {error}"
            ) from None
    return structure.build(fields)


def _through_torch(dataset: Any, found: Readers) -> Readers:
    """Two torch subsets of one dataset share its file handles, so they must share its lock."""
    if is_instance(dataset, "torch.utils.data", "Subset"):
        members = [dataset.dataset]
    elif is_instance(dataset, "torch.utils.data", "ConcatDataset"):
        members = dataset.datasets
    else:
        return found
    for member in members:
        refuse_mixture(member, f"torch's {type(dataset).__name__}")
    parts = [readers_of(m, plain=True) if is_indexed(m) else Readers(unsafe=(m,)) for m in members]
    unsafe = [part.unsafe for part in parts]
    if not type(dataset).__module__.startswith("torch."):
        unsafe.append(found.unsafe)
    elif all(part.is_async for part in parts):
        found = Readers(get_item=found.get_item, is_async=True)
    elif not any(part.get_items for part in parts):  # Then it only calls their __getitem__.
        found = dataclasses.replace(found, reuses_buffers=False)
    return dataclasses.replace(
        found,
        unsafe=distinct(unsafe),
        release=release_all(part.release for part in parts),
        packings=tuple(packing for part in parts for packing in part.packings),
        filters=tuple(digest for part in parts for digest in part.filters),
    )
