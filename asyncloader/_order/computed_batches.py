"""The order of one of our batch samplers, which is dealt out in whole batches."""

from collections.abc import Callable

import numpy as np

from asyncloader._order.base import BatchItems, OrderIterator, Position
from asyncloader._order.computed import ComputedOrder
from asyncloader._util.dtypes import Array
from asyncloader._util.forks import cached_property
from asyncloader.samplers._base import BatchSampler
from asyncloader.samplers._shard import ShardSplitter


class BatchOrder(ComputedOrder):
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

    def seek(self, start: Position, batch: int) -> tuple[Position, None]:
        bounds = self._bounds(start.epoch)
        behind = min(batch * self.splitter.per_step, len(bounds) - 1)
        return Position(start.epoch, int(bounds[behind]), batch), None

    def _bounds(self, epoch: int) -> Array:
        return self.sampler._batches(self.seed, epoch)[1]

    def _units(self, epoch: int, positions: list[int]) -> list[int]:
        return list(map(int, self._bounds(epoch).searchsorted(positions)))

    def _position(self, epoch: int, units: int) -> int:
        return int(self._bounds(epoch)[units])

    def user_position(self) -> tuple[int, int] | None:
        position = super().user_position()
        if position is None or position[1] == 0:
            return position
        epoch, batches = position
        return epoch, self._position(epoch, batches)


class _BatchSamplerIterator(OrderIterator):
    def __init__(self, order: BatchOrder, start: Position) -> None:
        self._order = order
        self._start = start

    @cached_property
    def _epoch(self) -> tuple[Array, Array, int]:
        indices, bounds = self._order.sampler._batches(self._order.seed, self._start.epoch)
        return indices, bounds, int(np.searchsorted(bounds, self._start.position))

    def get(self, step: int) -> BatchItems | None:
        indices, bounds, delivered = self._epoch
        splitter, total = self._order.splitter, len(bounds) - 1
        begin = delivered + step * splitter.per_step
        share = splitter.share(total - begin)
        if share is None:
            return None
        number = (begin + share[0]) % total
        remainder = self._start.remainder
        if remainder and (offset := number - total + remainder.size) >= 0:
            number = int(remainder.numbers(offset, offset + 1)[0])
        first, stop = int(bounds[number]), int(bounds[number + share[1] - share[0]])
        after = int(bounds[min(begin + splitter.per_step, total)])
        last = splitter.share(total - begin - splitter.per_step) is None
        return BatchItems(indices[first:stop], first, 1, after, last)
