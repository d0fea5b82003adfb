"""What a pass draws from: a sampler's keys, or the samples of a stream read without workers."""

import zlib
from collections.abc import Iterator, Mapping
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from asyncloader._order import third_party
from asyncloader.torch._randomness import Randomness, unwrap

_ENTRIES = 16  # of each container or array, that a digest looks at
_DEPTH = 3


class Source:
    """A loader's batch sampler, or its sampler if it does not batch."""

    name = "sampler"

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.iterable: Any = loader._index_sampler
        self.layers = unwrap(self.iterable, ("batch_sampler", "sampler"))
        stream = isinstance(loader.dataset, IterableDataset)  # which its workers copy
        deciding = unwrap(loader.dataset, ("dataset",)) if stream else self.layers
        self.randomness = Randomness(deciding, loader.generator)

    def holders(self) -> list[Any]:
        """The layers that have a state of their own."""
        return list(filter(third_party.has_state, self.layers))

    def batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """What is drawn for each batch, given `iter(self.iterable)`."""
        return iterator

    def ends_with(self, keys: Any) -> bool:
        """Whether making this batch ran the inner sampler to its end."""
        return type(self.iterable) is BatchSampler and len(keys) < self.iterable.batch_size


class Stream(Source):
    """An `IterableDataset`, whose samples take the place of keys."""

    name = "dataset"

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.iterable, self.layers = loader.dataset, [loader.dataset]
        self._size, self._drop_last = loader.batch_size, loader.drop_last

    def batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        return iterator if self._size is None else _Batches(iterator, self._size, self._drop_last)

    def ends_with(self, keys: Any) -> bool:
        return self._size is not None and len(keys) < self._size


class _Batches:
    """Not a generator, since torch goes on with a stream after it has raised."""

    def __init__(self, samples: Iterator[Any], size: int, drop_last: bool) -> None:
        # torch asks only for `__next__`, so the iterator need not be iterable itself.
        self._samples: Iterator[Any] = map(next, repeat(samples))
        self._size, self._drop_last = size, drop_last

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> list[Any]:
        batch = list(islice(self._samples, self._size))
        if len(batch) < self._size:
            self._samples = iter(())
            if self._drop_last or not batch:
                raise StopIteration
        return batch


def source_of(loader: DataLoader[Any]) -> Source:
    reads_here = isinstance(loader.dataset, IterableDataset) and not loader.num_workers
    return Stream(loader) if reads_here else Source(loader)


def fetch(dataset: Any, keys: Any, batched: bool) -> Any:
    """What torch's fetcher of an indexed dataset gives to `collate_fn`."""
    if not batched:
        return dataset[keys]
    if getitems := getattr(dataset, "__getitems__", None):
        return getitems(keys)
    return [dataset[key] for key in keys]


def digest(drawn: Any, before: int = 0) -> int:
    """A checksum by which another process knows keys or samples again."""
    return zlib.crc32(repr(_plain(drawn, _DEPTH)).encode(), before)


def _plain(value: Any, depth: int) -> Any:
    """The start of a value, without its other objects, whose text may hold an address."""
    if isinstance(value, int | float | slice | range):
        return value
    if isinstance(value, str | bytes):
        return value[:_ENTRIES], value[-_ENTRIES:]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return np.asarray(value).flat[:: 1 + value.size // _ENTRIES].tolist()
    if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
        step = 1 + value.numel() // _ENTRIES
        return None if value.is_nested else value.flatten()[::step].tolist()
    if depth and isinstance(value, list | tuple | Mapping):
        entries = value.values() if isinstance(value, Mapping) else value
        return [_plain(entry, depth - 1) for entry in islice(entries, _ENTRIES)]
    return None
