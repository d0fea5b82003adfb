"""Iteration without workers: each batch is read when it is asked for, in the asking thread."""

from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from asyncloader.torch._position import Position
from asyncloader.torch._sources import fetch
from asyncloader.torch._tensors import tensor_gather


class InProcess:
    """It has the methods of `Workers`."""

    _position: Position

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._stream = isinstance(loader.dataset, IterableDataset)
        self._gather = tensor_gather(loader)

    def begin(self, position: Position) -> None:
        self._position = position
        stages = position.counters.stages
        self._fetching, self._collating = stages["fetch"], stages["collate"]

    def next(self) -> Any:
        position = self._position
        number, keys = position.keys.draw()
        drawn = perf_counter()
        if self._gather and (batch := self._gather(keys)) is not None:
            self._fetching.busy += perf_counter() - drawn
        else:
            samples = keys if self._stream else fetch(self._dataset, keys, self._batched)
            fetched = perf_counter()
            self._fetching.busy += fetched - drawn
            batch = self._collate(samples)
            self._collating.busy += perf_counter() - fetched
        staged = position.transfer.stage(batch)
        position.deliver(number, len(keys) if self._batched and hasattr(keys, "__len__") else 1)
        return staged

    def close(self) -> None:
        """There is nothing to stop."""
