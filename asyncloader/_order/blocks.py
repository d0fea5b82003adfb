"""The order of a block shuffle, in which each rank has blocks of its own."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np

from asyncloader._order.base import BatchItems, OrderIterator, Position
from asyncloader._order.computed import IndexOrder
from asyncloader._order.remainder import Range, Remainder, joined
from asyncloader._util.dtypes import Array
from asyncloader._util.forks import cached_property
from asyncloader.errors import StateError
from asyncloader.samplers._block_shuffle import BlockShuffle
from asyncloader.samplers._shard import Shard, part_of

_CACHED = 16384  # positions computed at a time


class BlockOrder(IndexOrder):
    """Each rank takes an equal range of the shuffled blocks, even if that splits a block.

    A rank's i-th sample has the global position `i * world_size + rank`, at any batch size. The
    ranks' ranges are the epoch's parts, and its samples are numbered part after part. On another
    number of ranks the parts stay as they were, and each rank takes an equal run of what is left.
    """

    sampler: BlockShuffle
    per_world = True
    keeps_parts = False  # whether later epochs keep them too

    def iterator(self, start: Position) -> OrderIterator:
        self.check_size()
        if self.parts and start.remainder is None:
            whole = Remainder([(0, len(self.sampler))])
            remainder = self._dealt(whole, start.epoch, self.parts)
            start = start._replace(remainder=remainder, parts=self.parts)
        return _BlockIterator(self, start)

    def part(self, epoch: int, rank: int, ranks: int) -> Callable[[int, int], Array]:
        """The order of that rank's range of the epoch."""
        return self.sampler._part(self.seed, epoch, *_padded_part(len(self.sampler), rank, ranks))

    def adopt(self, start: Position) -> None:
        kept = self.keeps_parts and start.parts != self.splitter.shard.world_size
        self.parts = start.parts if kept else 0

    def reach(self, remainder: Remainder | None) -> int:
        return len(self.sampler)

    def _remainder_of(self, start: Position, ranks: int) -> Remainder:
        whole = super()._remainder_of(start, ranks)
        if start.parts and start.remainder is None:
            return self._dealt(whole, start.epoch, start.parts, ranks)
        return whole

    def _offsets(self, shard: Shard, size: int, behind: int, share: Range) -> Range:
        begin, end = part_of(size, shard.rank, shard.world_size)
        first = begin + behind // shard.world_size
        return first, min(end, first + share[1] - share[0])

    def _going_on(self, start: Position, left: Remainder, ranks: int) -> Position:
        total, own = len(self.sampler), self.splitter.shard.world_size
        parts = start.parts or ranks
        if left.size == total:
            kept = parts if self.keeps_parts and parts != own else 0
            return start._replace(remainder=None, parts=kept)
        runs = (part_of(total, rank, own) for rank in range(own))
        if parts == own and start.position % own == 0:
            usual = Remainder((begin + start.position // own, end) for begin, end in runs)
            if left == usual:
                return start._replace(remainder=None, parts=0)
        return start._replace(remainder=self._dealt(left, start.epoch, parts), parts=parts)

    def _dealt(self, left: Remainder, epoch: int, parts: int, ranks: int = 0) -> Remainder:
        """Rearrange ascending numbers so that every rank meets a change of weights at one step."""
        total, ranks = len(self.sampler), ranks or self.splitter.shard.world_size
        begins = [part_of(total, part, parts)[0] for part in range(parts)]
        runs: list[list[Range]] = [[] for _ in range(ranks)]
        behind = 0
        for low, high in pairwise([0, *self.weight_changes(epoch), total]):
            stretch = Remainder(
                span
                for part, begin in enumerate(begins)
                for span in left.within(*(begin + len(range(part, n, parts)) for n in (low, high)))
            )
            at = 0
            for rank, run in enumerate(runs):
                count = len(range((rank - behind) % ranks, stretch.size, ranks))
                run += stretch.between(at, at + count)
                at += count
            behind += stretch.size
        return Remainder(span for run in runs for span in run)

    def check_resumable(self, start: Position) -> None:
        super().check_resumable(start)
        total, ranks = len(self.sampler), self.splitter.shard.world_size
        base = total - start.remainder.size if start.remainder else 0
        if (start.position - base) % ranks and start.position != total:
            raise StateError(
                f"The state is damaged: its position is {start.position}, "
                f"which {ranks} ranks cannot have reached."
            )

    def _check_remainder(self, start: Position) -> None:
        super()._check_remainder(start)
        if bool(start.parts) != bool(start.remainder) and not (start.parts and self.keeps_parts):
            raise StateError("The state is damaged: it has only one of parts and remainder.")

    def user_position(self) -> tuple[int, int] | None:
        if self.sampler.position and self.splitter.shard.world_size > 1:
            raise StateError(
                "The BlockShuffle is part of the way through its own order, which the ranks of a "
                "shard do not follow. Call its reset(), and resume from the loader's state."
            )
        return super().user_position()


def _padded_part(total: int, rank: int, ranks: int) -> Range:
    """With fewer samples than ranks, a rank that has none pads with one of another's."""
    return part_of(total, rank % max(1, total), ranks)


class _BlockIterator(OrderIterator):
    def __init__(self, order: BlockOrder, start: Position) -> None:
        self._order = order
        self._start = start
        self._total = len(order.sampler)
        self._rank, self._ranks = order.splitter.shard.rank, order.splitter.shard.world_size
        size = start.remainder.size if start.remainder else self._total
        self._base = self._total - size  # the position at which these ranks began
        self._begin, end = _padded_part(size, self._rank, self._ranks)
        self._length = end - self._begin
        self._cache: Array = np.empty(0, np.int64)
        self._cache_at = 0

    @cached_property
    def _take(self) -> Callable[[int, int], Array]:
        start = self._start
        if start.remainder is None:
            return self._order.part(start.epoch, self._rank, self._ranks)
        part = lru_cache(maxsize=2)(partial(self._order.part, start.epoch, ranks=start.parts))
        pieces = partial(_pieces, start, self._total, self._begin, self._length)
        return lambda first, stop: joined(part(n)(a, b) for n, a, b in pieces(first, stop))

    def get(self, step: int) -> BatchItems | None:
        splitter = self._order.splitter
        begin = self._start.position + step * splitter.per_step
        share = splitter.share(self._total - begin)
        if share is None:
            return None
        first = (begin - self._base) // self._ranks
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
        batch = BatchItems(indices, begin + self._rank, self._ranks, after, last)
        if self._start.remainder is None:
            return batch
        parts = self._start.parts
        pieces = _pieces(self._start, self._total, self._begin, self._length, first, stop)
        return batch.at(joined(np.arange(a, b) * parts + n for n, a, b in pieces))


def _pieces(
    start: Position, total: int, begin: int, length: int, first: int, stop: int
) -> Iterator[tuple[int, int, int]]:
    """The samples `first:stop` of a rank's run of the remainder, as parts and ranges of those."""
    assert start.remainder is not None
    each, extra = divmod(total, start.parts)
    for low, high in start.remainder.between(begin + first, begin + min(stop, length)):
        at = low
        while at < high:
            part = at // (each + 1) if at < extra * (each + 1) else (at - extra) // each
            edge, end = part_of(total, part, start.parts)
            yield part, at - edge, min(high, end) - edge
            at = end
