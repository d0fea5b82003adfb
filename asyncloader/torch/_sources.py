"""What a pass draws from: a sampler's keys, or the samples of a stream read without workers."""

import zlib
from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from asyncloader.torch._randomness import Randomness, unwrap


class Source:
    """A loader's batch sampler, or its sampler if it does not batch."""

    name = "sampler"

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.iterable: Any = loader._index_sampler
        self.layers = unwrap(self.iterable, ("batch_sampler", "sampler"))
        self.randomness = Randomness(self.layers, loader.generator)

    def batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """What is drawn for each batch, given `iter(self.iterable)`."""
        return iterator

    def ends_with(self, keys: Any) -> bool:
        """Whether making this batch ran the inner sampler to its end."""
        return type(self.iterable) is BatchSampler and len(keys) < self.iterable.batch_size

    def digest(self, keys: Any) -> int | None:
        """A number by which another process knows these keys again."""
        return zlib.crc32(repr(_plain(keys)).encode())


class Stream(Source):
    """An `IterableDataset`, whose samples take the place of keys."""

    name = "dataset"

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.iterable = loader.dataset
        self.layers = [loader.dataset]
        self.randomness = Randomness(unwrap(loader.dataset, ("dataset",)), loader.generator)
        self._size, self._drop_last = loader.batch_size, loader.drop_last

    def batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        return iterator if self._size is None else _Batches(iterator, self._size, self._drop_last)

    def ends_with(self, keys: Any) -> bool:
        return self._size is not None and len(keys) < self._size

    def digest(self, keys: Any) -> None:
        return None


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


def _plain(key: Any) -> Any:
    """The key without its other objects, whose text may hold an address."""
    if isinstance(key, np.ndarray | np.generic | torch.Tensor):
        key = key.tolist()
    if isinstance(key, dict):
        key = list(key.items())
    if isinstance(key, list | tuple):
        return key if set(map(type, key)) == {int} else list(map(_plain, key))
    return key if isinstance(key, int | float | str | bytes | slice | range) else None
