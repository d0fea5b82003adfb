"""Orders from our own samplers, in which any step can be computed without those before it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from asyncloader._order.base import BatchItems, Order, OrderIterator, Position
from asyncloader._util.dtypes import Array
from asyncloader.errors import SampleIndexError, StateError
from asyncloader.samplers._base import BatchSampler, IndexSampler
from asyncloader.samplers._shard import ShardSplitter
from asyncloader.samplers._substitutes import Substitutes

_BLOCK = 8192  # positions computed at a time


class _Computed(Order):
    def __init__(
        self, sampler: Any, splitter: ShardSplitter, seed: int, length: Callable[[], int]
    ) -> None:
        self.sampler = sampler
        self.splitter = splitter
        self.seed = seed if sampler._seed is None else sampler._seed
        self.length = length
        self._seen = (0, 0)
        self.check_size()

    def __len__(self) -> int:
        return self.splitter.steps(len(self.sampler))

    def identity(self) -> dict[str, Any]:
        return {**self.sampler._identity(), "seed": self.seed}

    @property
    def substitutes(self) -> Substitutes:
        self._follow()
        substitutes: Substitutes = self.sampler._substitutes()
        return substitutes

    def _follow(self) -> None:
        """Take up the dataset's present length, if the sampler is meant to."""

    def check_size(self) -> None:
        if self.sampler._size > self.length():
            raise SampleIndexError(
                f"The sampler draws from {self.sampler._size} indices, "
                f"but the dataset has {self.length()} samples."
            )

    def user_position(self) -> tuple[int, int] | None:
        place = (self.sampler.epoch, self.sampler.position)
        if place == self._seen:
            return None
        self._seen = place
        return place


class IndexOrder(_Computed):
    sampler: IndexSampler

    def __init__(
        self,
        sampler: IndexSampler,
        splitter: ShardSplitter,
        seed: int,
        length: Callable[[], int],
        *,
        follows_dataset: bool,
    ) -> None:
        """`follows_dataset`: the loader made the sampler, which grows with a growing dataset."""
        self._follows_dataset = follows_dataset
        super().__init__(sampler, splitter, seed, length)
        self.runs_on = "inline" if sampler._instant else "threads"
        self.typical_size = splitter.per_rank

    def _follow(self) -> None:
        if self._follows_dataset and self.sampler._size != self.length():
            self.sampler.reset(self.length())  # type: ignore[call-arg]

    def __len__(self) -> int:
        self._follow()
        return super().__len__()

    def identity(self) -> dict[str, Any]:
        self._follow()
        return super().identity()

    def iterator(self, start: Position) -> OrderIterator:
        self._follow()
        self.check_size()
        return _IndexIterator(self, start)

    def check_resumable(self, start: Position) -> None:
        if start.position > len(self.sampler):
            raise StateError(
                f"The state is damaged: its position is {start.position}, "
                f"but an epoch has {len(self.sampler)} samples."
            )


class _IndexIterator(OrderIterator):
    def __init__(self, order: IndexOrder, start: Position) -> None:
        self._order = order
        self._start = start
        self._share = order.splitter.share
        self._per_step = order.splitter.per_step
        self._total = len(order.sampler)
        # With many ranks a block would be nearly all theirs.
        self._block_size = _BLOCK if order.splitter.shard.world_size <= 8 else 0
        self._block: Array = np.empty(0, np.int64)
        self._block_at = 0

    @cached_property
    def _take(self) -> Callable[[int, int], Array]:
        return self._order.sampler._order(self._order.seed, self._start.epoch)

    def get(self, step: int) -> BatchItems | None:
        begin = self._start.position + step * self._per_step
        left = self._total - begin
        share = self._share(left)
        if share is None:
            return None
        first, stop = begin + share[0], begin + share[1]
        if stop > self._total:
            padding = np.arange(max(first, self._total), stop) % self._total
            head = self._take(0, int(padding.max()) + 1)[padding]
            indices = np.concatenate([self._take(min(first, self._total), self._total), head])
        else:
            if first < self._block_at or stop > self._block_at + len(self._block):
                self._block_at = first
                self._block = self._take(first, max(stop, first + self._block_size))
            indices = self._block[first - self._block_at : stop - self._block_at]
        last = self._share(left - self._per_step) is None
        return BatchItems(indices, first, 1, begin + self._per_step, last)


class BatchOrder(_Computed):
    sampler: BatchSampler
    runs_on = "threads"

    def __init__(
        self, sampler: BatchSampler, splitter: ShardSplitter, seed: int, length: Callable[[], int]
    ) -> None:
        super().__init__(sampler, splitter, seed, length)
        self.typical_size = max(1, sampler._size // max(1, len(sampler)))

    def iterator(self, start: Position) -> OrderIterator:
        self.check_size()
        return _BatchSamplerIterator(self, start)

    def user_position(self) -> tuple[int, int] | None:
        place = super().user_position()
        if place is None or place[1] == 0:
            return place
        epoch, batches = place
        return epoch, int(self.sampler._batches(self.seed, epoch)[1][batches])


class _BatchSamplerIterator(OrderIterator):
    def __init__(self, order: BatchOrder, start: Position) -> None:
        self._order = order
        self._start = start

    @cached_property
    def _epoch(self) -> tuple[Array, Array, int]:
        indices, bounds = self._order.sampler._batches(self._order.seed, self._start.epoch)
        return indices, bounds, int(np.searchsorted(bounds, self._start.position))

    def get(self, step: int) -> BatchItems | None:
        indices, bounds, behind = self._epoch
        splitter, total = self._order.splitter, len(bounds) - 1
        begin = behind + step * splitter.per_step
        share = splitter.share(total - begin)
        if share is None:
            return None
        number = (begin + share[0]) % total
        first, stop = int(bounds[number]), int(bounds[number + share[1] - share[0]])
        after = int(bounds[min(begin + splitter.per_step, total)])
        last = splitter.share(total - begin - splitter.per_step) is None
        return BatchItems(indices[first:stop], first, 1, after, last)
