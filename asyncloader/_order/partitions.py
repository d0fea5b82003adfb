"""The order of a stream of partitions: a row from each in turn, which the ranks take in turn."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from asyncloader._order.base import OrderIterator, Position, SourceState
from asyncloader._order.layout import Layout
from asyncloader._order.partition_mark import FINISHED, Mark, Place, earliest
from asyncloader._order.partition_pass import EndlessPass, SinglePass
from asyncloader._order.ranks import check_same_step
from asyncloader._order.state_packing import damaged
from asyncloader._order.stream import StreamOrder
from asyncloader._util.exceptions import warn
from asyncloader.datasets._streams.base import Partition, PartitionedStream, Workers
from asyncloader.errors import OptionError, OptionTypeError, StateError
from asyncloader.samplers._shard import ShardSplitter


class PartitionOrder(StreamOrder):
    source: PartitionedStream
    merges = True
    needs_source_state = True

    def __init__(
        self, stream: PartitionedStream, splitter: ShardSplitter, seed: int, *, shuffle: bool
    ) -> None:
        super().__init__(stream, splitter, seed, is_async=False)
        self.shuffle = shuffle
        self.length = stream.length
        shard, count = splitter.shard, stream.partitions
        _check(stream, splitter)
        step = math.gcd(shard.world_size, count)
        self.own_partitions = range(shard.rank % step, count, step)
        # Of an endless stream, where the latest pass began and where it got to.
        self.began: SourceState = None
        self.reached: SourceState = None

    def __len__(self) -> int:
        if self.length is None:
            raise OptionTypeError(
                "The loader has no length, because a stream's rows are not counted. Give the "
                "stream a length=, which is then the number of rows in an epoch."
            )
        return self.splitter.steps(self.length)

    def identity(self) -> dict[str, Any]:
        return {
            "kind": "partitions",
            "partitions": self.source.partitions,
            "length": self.length,
            "shuffle": self.shuffle,
            "stream": self.source._identity(),
        }

    def identity_until(
        self, identity: Mapping[str, Any], epoch: int, position: int
    ) -> Mapping[str, Any]:
        reach = epoch * (self.length or 0) + position
        own = {"stream's length" if key == "length" else key: identity[key] for key in identity}
        return _leaves(self.source, own.pop("stream", None), reach, "stream") | own

    def iterator(self, start: Position) -> OrderIterator:
        return SinglePass(self, start) if self.length is None else EndlessPass(self, start)

    def partition(self, number: int, epoch: int, workers: Workers) -> Partition:
        count, epoch = self.source.partitions, epoch if self.length is None else 0
        return Partition(number, count, self.seed, epoch, self.shuffle, self.length, workers)

    def row_at(self, number: int, epoch: int, position: int) -> int:
        """The first row of a partition of an endless stream that is not before that place."""
        count = self.source.partitions
        whole = len(range(number, self.length or 0, count))
        return epoch * whole + len(range(number, position, count))

    def nearest_places(self, start: Position) -> dict[int, Place]:
        """Of all the cursors that it knows, each partition's last one that is not past `start`."""
        places: dict[int, Place] = {}
        for saved in (self.began, self.reached, start.source_state):
            for number, place in Mark.load(saved).places.items():
                least = places[number].row if number in places else 0
                if least <= place.row <= self.row_at(number, start.epoch, start.position):
                    places[number] = place
        return places

    def state_at_start(self, epoch: int) -> SourceState:
        places = {} if self.length is None else self.nearest_places(Position(epoch))
        return Mark(places).dump(endless=True) if places else None

    def check_resumable(self, start: Position) -> None:
        saved = start.source_state
        if start.position and not saved:
            raise StateError("The state holds no place in the stream to go on from.")
        for number, place in Mark.load(saved).places.items():
            try:  # these workers read nothing until a row is taken
                self.source._open(self.partition(number, start.epoch, Workers()), place.cursor)
            except (TypeError, ValueError, LookupError) as error:
                raise damaged("mark", saved) from error

    def merge(self, starts: Sequence[Position], saved_by: Layout) -> Position:
        marks = [Mark.load(start.source_state) for start in starts]
        places = {n: place for n, place in earliest(marks).items() if n in self.own_partitions}
        first = min(starts, key=lambda start: start.epoch)
        if self.length is not None:
            # Under "exact", a rank with no share of the last step is in the next epoch already.
            ranks, left = len(starts), self.length - first.position
            idle = {(first.position + turn) % ranks for turn in range(left, ranks)}
            ahead = (first.epoch + 1, 0)
            check_same_step(
                [first if r in idle and s[:2] == ahead else s for r, s in enumerate(starts)]
            )
            state = Mark(places).dump(endless=True) if places or first.position else None
            return first._replace(source_state=state, skipped=0)
        nexts = []
        for start, mark in zip(starts, marks, strict=True):
            finished = (start.epoch, start.position) == (first.epoch + 1, 0)
            if start.done or not (finished or start.epoch == first.epoch):
                check_same_step(starts)  # which refuses them
            nexts.append(FINISHED if finished else mark.next)
        if not any(nexts):
            return Position(first.epoch)
        earlier = {ranks for mark in marks for ranks in mark.earlier} | {tuple(nexts)}
        kept = tuple(sorted(ranks for ranks in earlier if max(ranks) > min(nexts)))
        furthest = max(starts, key=lambda start: start.position)
        state = Mark(places, min(nexts), kept).dump(endless=False)
        return Position(first.epoch, furthest.position, furthest.batches, state)

    def release(self) -> list[threading.Thread]:
        self.source._release()
        return []


def _check(stream: PartitionedStream, splitter: ShardSplitter) -> None:
    ranks, count, length = splitter.shard.world_size, stream.partitions, stream.length
    if length is None and ranks > 1 and splitter.shard.uneven != "exact":
        raise OptionError(
            "One pass over a stream ends at another step on each rank, and the others would then "
            "hang. To train, give the stream a length=. To evaluate, pass "
            'al.Shard(..., uneven="exact").'
        )
    if length is not None and length < count:
        raise OptionError(
            f"The stream's length is {length}, so an epoch would never reach some of its {count} "
            f"partitions. Raise the length, or pass partitions={length}."
        )
    if (repeats := ranks // math.gcd(ranks, count)) > 1:
        warn(
            f"The stream has {count} partition{'s' * (count != 1)}, which {ranks} ranks cannot "
            f"share out, so {repeats} ranks decompress and map each. The order is not affected. "
            "Choose partitions= as a multiple of the world size, with at least as many files."
        )


def _leaves(stream: PartitionedStream, identity: Any, position: int, name: str) -> dict[str, Any]:
    """The values of a stream's identity and its sources', by the names that a message gives them.

    A mixture's schedule is checked here instead, since it must agree only before `position`.
    """
    if not isinstance(identity, Mapping):
        return {name: identity}
    own = dict(identity)
    if "schedule" in own and (check := getattr(stream, "_check_resumable", None)):
        check(identity, position)
        del own["schedule"]
    leaves: dict[str, Any] = {}
    if isinstance(own.get("sources"), list) and len(own["sources"]) == len(stream._sources()):
        sources = list(zip(stream._sources(), own.pop("sources"), strict=True))
        for number, (source, saved) in enumerate(sources):
            inner = f"{name} source {number}" if len(sources) > 1 else f"{name} source"
            leaves |= _leaves(source, saved, position, inner)
    return {f"{name} {key}": value for key, value in own.items()} | leaves
