"""Orders from our own samplers, in which any step can be computed without those before it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncloader._order.base import BatchItems, Order, OrderIterator, Position, check_within_epoch
from asyncloader._order.layout import Layout
from asyncloader._order.ranks import steps_ahead
from asyncloader._order.remainder import Range, Remainder, joined
from asyncloader._order.state_packing import damaged
from asyncloader._util.dtypes import Array
from asyncloader._util.forks import cached_property
from asyncloader.errors import SampleIndexError, StateError
from asyncloader.samplers._base import IndexSampler
from asyncloader.samplers._shard import Shard, ShardSplitter, Uneven
from asyncloader.samplers._substitutes import Substitutes

_CACHED = 8192  # positions computed at a time


class ComputedOrder(Order):
    merges = True

    def __init__(
        self, sampler: Any, splitter: ShardSplitter, seed: int, length: Callable[[], int]
    ) -> None:
        self.sampler = sampler
        self.splitter = splitter
        self.seed = seed if sampler._seed is None else sampler._seed
        self.length = length
        self._last_seen = (0, 0)
        self.check_size()

    def __len__(self) -> int:
        self._sync_size()
        return self.splitter.steps(len(self.sampler))

    def identity(self) -> dict[str, Any]:
        self._sync_size()
        return {**self.sampler._identity(), "seed": self.seed}

    @property
    def substitutes(self) -> Substitutes:
        self._sync_size()
        substitutes: Substitutes = self.sampler._substitutes()
        return substitutes

    def _sync_size(self) -> None:
        """Resize the sampler to the dataset's current length, if it follows the dataset."""

    def check_size(self) -> None:
        if self.sampler._size > self.length():
            raise SampleIndexError(
                f"The sampler draws from {self.sampler._size} indices, "
                f"but the dataset has {self.length()} samples."
            )

    def check_seekable(self, batch: int) -> None:
        self._sync_size()
        check_within_epoch(batch, self.splitter.steps_of_any_rank(len(self.sampler)))

    def user_position(self) -> tuple[int, int] | None:
        position = (self.sampler.epoch, self.sampler.position)
        if position == self._last_seen:
            return None
        self._last_seen = position
        return position

    def check_resumable(self, start: Position) -> None:
        self._check_remainder(start)

    def _check_remainder(self, start: Position) -> None:
        if start.remainder is None:
            return
        total, behind = len(self.sampler), self._units(start.epoch, [start.position])[0]
        if max(start.remainder.ranges)[1] > total or behind < total - start.remainder.size:
            raise StateError("The state is damaged: its remainder does not fit its position.")

    def merge(self, starts: Sequence[Position], saved_by: Layout) -> Position:
        total, ranks = len(self.sampler), len(starts)
        slowest = min(range(ranks), key=lambda rank: starts[rank][:2])
        first = starts[slowest]
        for start in starts:
            self._check_remainder(start)
        uneven: Uneven = saved_by["uneven"] or "pad"
        size = saved_by["batch_size"] or 1
        old = [
            ShardSplitter(Shard(r, ranks, uneven), size, saved_by["drop_last"])
            for r in range(ranks)
        ]
        behind = self._units(first.epoch, [start.position for start in starts])
        if behind[slowest] > total:
            raise damaged("position", first.position)
        dealt = self._remainder_of(first, ranks)
        base = total - dealt.size
        # All that lies behind the slowest rank counts as one large step.
        each = -(-(behind[slowest] - base) // ranks)
        shares = [(r * each, min((r + 1) * each, behind[slowest] - base)) for r in range(ranks)]
        taken = [self._offsets(s.shard, dealt.size, 0, shares[s.shard.rank]) for s in old]
        for rank, begin in steps_ahead(starts, slowest, behind, size * ranks, total):
            if share := old[rank].share(total - begin):
                taken.append(self._offsets(old[rank].shard, dealt.size, begin - base, share))
        left = dealt.without(taken)
        if behind[slowest] == total or not left.size:
            following = Position(first.epoch + 1, parts=first.parts)
            return self._going_on(following, Remainder([(0, total)]), ranks)
        position = self._position(first.epoch, total - left.size)
        batches, skipped = max(s.batches for s in starts), max(s.skipped for s in starts)
        start = Position(first.epoch, position, batches, skipped=skipped, parts=first.parts)
        return self._going_on(start, left, ranks)

    def reach(self, remainder: Remainder | None) -> int:
        first, stop = remainder.ranges[-1] if remainder else (0, 0)
        return first if stop == len(self.sampler) else len(self.sampler)

    def _units(self, epoch: int, positions: list[int]) -> list[int]:
        """How many units lie before each position."""
        return positions

    def _position(self, epoch: int, units: int) -> int:
        return units

    def _remainder_of(self, start: Position, ranks: int) -> Remainder:
        """What was dealt to the ranks that saved `start`."""
        return start.remainder or Remainder([(0, len(self.sampler))])

    def _offsets(self, shard: Shard, size: int, behind: int, share: Range) -> Range:
        """Where a rank's share of a step lies in a remainder of that size."""
        return behind + share[0], behind + share[1]

    def _going_on(self, start: Position, left: Remainder, ranks: int) -> Position:
        """Add what is left to `start`, unless the position says it all. `ranks` saved it."""
        total = len(self.sampler)
        is_tail = left == Remainder([(total - left.size, total)])
        return start._replace(remainder=None if is_tail else left)


class IndexOrder(ComputedOrder):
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
        """With `follows_dataset`, the sampler is the loader's own and grows with the dataset."""
        self._follows_dataset = follows_dataset
        super().__init__(sampler, splitter, seed, length)
        self.runs_on = "inline" if sampler._instant else "threads"
        self.typical_size = splitter.per_rank

    def _sync_size(self) -> None:
        if self._follows_dataset and self.sampler._size != self.length():
            self.sampler.reset(self.length())  # type: ignore[call-arg]

    def iterator(self, start: Position) -> OrderIterator:
        self._sync_size()
        self.check_size()
        return _IndexIterator(self, start)

    def seek(self, start: Position, batch: int) -> tuple[Position, None]:
        position = min(batch * self.splitter.per_step, len(self.sampler))
        return Position(start.epoch, position, batch), None

    def check_resumable(self, start: Position) -> None:
        super().check_resumable(start)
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
        self._whole = self._share(self._per_step)
        self._total = len(order.sampler)
        # With many ranks, nearly all cached positions would belong to the others.
        self._cache_size = _CACHED if order.splitter.shard.world_size <= 8 else 0
        self._cache: Array = np.empty(0, np.int64)
        self._cache_at = 0

    @cached_property
    def _take(self) -> Callable[[int, int], Array]:
        take = self._order.sampler._order(self._order.seed, self._start.epoch)
        if (remainder := self._start.remainder) is None:
            return take
        base = self._total - remainder.size
        places = Remainder([(0, base), *remainder.ranges])  # padding comes from the epoch's head
        return lambda first, stop: joined(take(*span) for span in places.between(first, stop))

    def get(self, step: int) -> BatchItems | None:
        begin = self._start.position + step * self._per_step
        left = self._total - begin
        is_inner = left >= 2 * self._per_step  # it is whole, and so is the next step
        share = self._whole if is_inner else self._share(left)
        if share is None:
            return None
        first, stop = begin + share[0], begin + share[1]
        if stop > self._total:
            padding = np.arange(max(first, self._total), stop) % self._total
            head = self._take(0, int(padding.max()) + 1)[padding]
            indices = np.concatenate([self._take(min(first, self._total), self._total), head])
        else:
            if first < self._cache_at or stop > self._cache_at + len(self._cache):
                self._cache_at = first
                self._cache = self._take(first, max(stop, first + self._cache_size))
            indices = self._cache[first - self._cache_at : stop - self._cache_at]
        last = not is_inner and self._share(left - self._per_step) is None
        batch = BatchItems(indices, first, 1, begin + self._per_step, last)
        if (remainder := self._start.remainder) is None:
            return batch
        base = self._total - remainder.size
        return batch.at(remainder.numbers(first - base, stop - base))
