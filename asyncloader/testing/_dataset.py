"""The check of a dataset: its arguments, and which rules apply."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any

from anyio.from_thread import start_blocking_portal

from asyncloader._loader.loader import DataLoader
from asyncloader._util import checks
from asyncloader.datasets._readers import is_indexed, mixture_of
from asyncloader.errors import OptionError
from asyncloader.samplers._shard import Shard
from asyncloader.testing._indexed import check_indexed
from asyncloader.testing._streams import check_stream


def check_dataset(dataset: Any, *, samples: int = 64, concurrent: bool = True) -> None:
    """Raise an `AssertionError` that names the first broken rule, the sample and the fix.

    Each sample must be read within 60 seconds on another thread, stay as it is while others are
    read, and be the same when it is read again. An indexed dataset must give the same samples to
    four calls at once. A stream with `state_dict` must resume exactly, from up to five places.

    A stream or a `get_batch` may reuse its buffer, and a warning then says when that is safe.
    `async def` code runs on a private event loop, so open its clients on first use. Fields that
    cannot be pickled are compared only by type.

    Args:
        dataset: A dataset, or a function that makes one.
        samples: How many samples to read. They are spread over an indexed dataset, or are the first
            of a stream.
        concurrent: Pass False for a dataset that gets one call at a time, to skip the calls at
            once.
    """
    samples = checks.integer("samples", samples, minimum=2)
    concurrent = checks.flag("concurrent", concurrent)
    is_factory = callable(dataset) and not (
        is_indexed(dataset) or isinstance(dataset, Iterable | AsyncIterable)
    )
    if isinstance(dataset, Iterator | AsyncIterator):
        raise OptionError(
            f"This {type(dataset).__name__} is an iterator, which can be read only once. "
            "Pass a function that makes it."
        )
    make = dataset if is_factory else lambda: dataset
    first = make()
    if mixture_of(first):
        raise OptionError("A Mix only draws from other datasets. Check each of mix.datasets.")
    is_stream = DataLoader(first, shard=Shard(0, 1)).sampler is None  # refuses a non-dataset
    with start_blocking_portal() as portal:
        if is_stream:
            check_stream(first, make, portal, samples)
        else:
            check_indexed(first, make, portal, samples, concurrent=concurrent)
