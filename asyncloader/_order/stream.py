"""The order of a stream, which is whatever the stream yields."""

import inspect
from collections.abc import Callable
from typing import Any

from asyncloader._order import third_party
from asyncloader._order.base import BatchItems, OrderIterator, Position
from asyncloader._order.iterable import BufferedIterator, IterableOrder
from asyncloader._util.rng import READ, RngScope
from asyncloader.errors import StateError
from asyncloader.samplers._shard import Shard, ShardSplitter


class StreamOrder(IterableOrder):
    name = "stream"
    stage = "fetch"
    per_rank = True
    # Whether ranks take adjacent slices of a padded last step, which puts the padding at its end.
    pads_at_end = False

    def __init__(self, stream: Any, splitter: ShardSplitter, seed: int, *, is_async: bool) -> None:
        self.seed = seed
        # Copies a whole item, whose buffer the stream may fill again when it is next read.
        self.copy_item: Callable[[Any], Any] | None = None
        self.own_shard = Shard(0, 1)  # the part that the stream selects by itself
        if splitter.shard.world_size > 1 and third_party.shards_itself(stream, splitter.shard):
            self.own_shard = splitter.shard
            stream = _own_shard(stream, splitter.shard)
            splitter = ShardSplitter(Shard(0, 1), splitter.per_rank, splitter.drop_last)
        super().__init__(stream, splitter)
        # Looking ahead in a live source would hold a full batch back until the next one came.
        self.looks_ahead = self.stateful
        if is_async:
            self.runs_on = "async"

    def iterator(self, start: Position) -> OrderIterator:
        return StreamIterator(self, start)

    def layout(self) -> dict[str, Any]:
        layout: dict[str, Any] = {"shards_itself": self.own_shard.world_size > 1}
        replica = third_party.stream_replica(self.source)
        return layout | {"replica": replica} if replica else layout

    def check_resumable(self, start: Position) -> None:
        kind, saved = type(self.source).__name__, start.source_state or {}
        if "iterator" in saved and self.saved_with_state(saved) == self.stateful:
            return  # its iterator is checked once there is one
        if (start.position or start.done or start.source_state) and not self.stateful:
            raise StateError(
                f"The state was saved within a pass over a stream, and {kind} has no "
                "state_dict and load_state_dict to go back there with."
            )
        if (start.position or start.source_state) and not self.saved_with_state(saved):
            raise StateError(f"The state holds no place in the stream for {kind} to load.")


def _own_shard(stream: Any, shard: Shard) -> Any:
    if {"num_shards", "index"} <= inspect.signature(stream.shard).parameters.keys():
        part = stream.shard(num_shards=shard.world_size, index=shard.rank)  # Hugging Face's order
    else:
        part = stream.shard(shard.rank, shard.world_size)
    return stream if part is None else part


class StreamIterator(BufferedIterator):
    order: StreamOrder

    def __init__(self, order: StreamOrder, start: Position) -> None:
        super().__init__(order, start)
        self.looks_ahead = order.looks_ahead
        self._rank, self._ranks = order.splitter.shard.rank, order.splitter.shard.world_size
        self._latest: Any = None
        if (self._ranks == 1 or order.pads_at_end) and not order.copy_item:
            self.keep = list.append  # type: ignore[assignment]

    def begin_chunk(self) -> RngScope:
        own_shard = self.order.own_shard
        first = self.position * own_shard.world_size + own_shard.rank
        return RngScope(self.order.seed, self.start.epoch, (READ, 0), first, own_shard.world_size)

    def keep(self, chunk: list[Any], unit: Any) -> None:
        turn, copy = len(chunk) % self._ranks, self.order.copy_item
        if copy and turn <= self._rank:  # an earlier rank's item may be needed as padding
            unit = copy(unit)
        chunk.append(unit if turn == self._rank else None)
        self._latest = unit

    def cut(self, chunk: list[Any], share: tuple[int, int]) -> BatchItems:
        own_shard, count = self.order.own_shard, share[1] - share[0]
        if self.order.pads_at_end and len(chunk) % self._ranks:
            samples = [chunk[min(at, len(chunk) - 1)] for at in range(*share)]
            first, self.position = self.position + share[0], self.position + len(chunk)
            return BatchItems(samples, first, 1, self.position)
        samples = [*chunk[self._rank :: self._ranks], self._latest][:count]
        first = (self.position + self._rank) * own_shard.world_size + own_shard.rank
        self.position += len(chunk)
        return BatchItems(samples, first, self._ranks * own_shard.world_size, self.position)
