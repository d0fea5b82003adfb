"""The order of a block shuffle, in which each rank has blocks of its own."""

from collections.abc import Callable

import numpy as np

from asyncloader._order.base import BatchItems, OrderIterator, Position
from asyncloader._order.computed import IndexOrder
from asyncloader._util.dtypes import Array
from asyncloader._util.forks import cached_property
from asyncloader.errors import StateError
from asyncloader.samplers._block_shuffle import BlockShuffle

_CACHED = 16384  # positions computed at a time


class BlockOrder(IndexOrder):
    """Each rank takes an equal range of the shuffled blocks, even if that splits a block.

    A rank's i-th sample has the global position `i * world_size + rank`, at any batch size.
    """

    sampler: BlockShuffle
    per_world = True

    def iterator(self, start: Position) -> OrderIterator:
        self.check_size()
        return _BlockIterator(self, start)

    def part(self, epoch: int, rank: int, ranks: int) -> Callable[[int, int], Array]:
        """The order of that rank's range of the epoch."""
        return self.sampler._part(self.seed, epoch, *_padded_run(len(self.sampler), rank, ranks))

    def check_resumable(self, start: Position) -> None:
        super().check_resumable(start)
        ranks = self.splitter.shard.world_size
        if start.position % ranks and start.position != len(self.sampler):
            raise StateError(
                f"The state is damaged: its position is {start.position}, "
                f"which {ranks} ranks cannot have reached."
            )

    def user_position(self) -> tuple[int, int] | None:
        if self.sampler.position and self.splitter.shard.world_size > 1:
            raise StateError(
                "The BlockShuffle is part of the way through its own order, which the ranks of a "
                "shard do not follow. Call its reset(), and resume from the loader's state."
            )
        return super().user_position()


def _run(total: int, rank: int, ranks: int) -> tuple[int, int]:
    """A rank's range of so many samples."""
    each, extra = divmod(total, ranks)
    begin = rank * each + min(rank, extra)
    return begin, begin + each + (rank < extra)


def _padded_run(total: int, rank: int, ranks: int) -> tuple[int, int]:
    """With fewer samples than ranks, a rank that has none pads with one of another's."""
    return _run(total, rank % max(1, total), ranks)


class _BlockIterator(OrderIterator):
    def __init__(self, order: BlockOrder, start: Position) -> None:
        self._order = order
        self._start = start
        self._total = len(order.sampler)
        self._rank, self._ranks = order.splitter.shard.rank, order.splitter.shard.world_size
        begin, end = _padded_run(self._total, self._rank, self._ranks)
        self._length = end - begin
        self._cache: Array = np.empty(0, np.int64)
        self._cache_at = 0

    @cached_property
    def _take(self) -> Callable[[int, int], Array]:
        return self._order.part(self._start.epoch, self._rank, self._ranks)

    def get(self, step: int) -> BatchItems | None:
        splitter = self._order.splitter
        begin = self._start.position + step * splitter.per_step
        share = splitter.share(self._total - begin)
        if share is None:
            return None
        first = begin // self._ranks
        stop = first + share[1] - share[0]
        if stop > self._length:
            # Padding repeats the last sample, whose block is still decoded.
            padding = self._take(self._length - 1, self._length)
            indices = np.concatenate([self._take(first, self._length), padding])
        else:
            if first < self._cache_at or stop > self._cache_at + len(self._cache):
                self._cache_at, self._cache = first, self._take(first, max(stop, first + _CACHED))
            indices = self._cache[first - self._cache_at : stop - self._cache_at]
        after = begin + splitter.per_step
        last = splitter.share(self._total - after) is None
        return BatchItems(indices, begin + self._rank, self._ranks, after, last)
