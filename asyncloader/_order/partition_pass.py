"""One rank's pass over a stream of partitions, either endless or with each row once."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from asyncloader._order.base import BatchItems, Position
from asyncloader._order.iterable import END, BufferedIterator
from asyncloader._order.partition_mark import FINISHED, Mark, Place, as_lists
from asyncloader._util.exceptions import warn
from asyncloader.datasets._streams.base import PartitionReader, Workers

if TYPE_CHECKING:
    from asyncloader._order.partitions import PartitionOrder

_PASSED_OVER_AT_ONCE = 256
_MANY_ROWS = 10_000  # to pass over without a warning


class PartitionPass(BufferedIterator):
    order: "PartitionOrder"

    def __init__(self, order: "PartitionOrder", start: Position, places: dict[int, Place]) -> None:
        super().__init__(order, start)
        self.workers = Workers()
        self.looks_ahead = order.length is None
        self._count = order.source.partitions
        self._rank, self._ranks = order.splitter.shard.rank, order.splitter.shard.world_size
        self._places = places
        self._exhausted: set[int] = set()
        self._readers: dict[int, PartitionReader] = {}
        # For each partition, rows that were taken ahead, and how many come before those.
        self._spare: list[tuple[int, list[Any]]] = [(0, [])] * self._count

    @abstractmethod
    def _next_batch(self) -> BatchItems | None:
        """Read the next step, and set `_ended` if it is known to be the last."""

    def cut(self, chunk: list[Any], share: tuple[int, int]) -> BatchItems:
        raise NotImplementedError  # no rank reads a whole step

    def interrupt(self) -> None:
        self.workers.stop()

    def close(self) -> None:
        self.interrupt()
        self._readers.clear()
        self._spare.clear()
        super().close()

    def _pull(self) -> None:
        try:
            batch = self._next_batch()
        except BaseException as error:
            self._error, self._ended = error, True
            return
        if batch:
            self._batches[self._pulled], self.final_state = batch, batch.source_state
            self._pulled += 1
        # Bad lines after the last row belong to the last batch, which looking ahead has held back.
        if (latest := self._batches.get(self._pulled - 1)) and (bad := self.workers.skipped()):
            self._batches[self._pulled - 1] = latest._replace(skipped=(*latest.skipped, *bad))

    def _open_reader(self, number: int, row: int) -> None:
        """It begins to read in the background, so open all that a batch needs before taking any."""
        place = self._places.get(number)
        first, cursor = place if place and place.row <= row else (0, None)
        partition = self.order.partition(number, self.start.epoch, self.workers)
        self._readers[number] = self.order.source._open(partition, cursor)
        self._spare[number] = first, []

    def _take(self, number: int, row: int) -> Any:
        """That row of a partition, or `END`. Each call for a partition asks for a later row."""
        first, spare = self._spare[number]
        if row - first < len(spare):
            return spare[row - first]
        if number not in self._readers:
            self._open_reader(number, row)
        reader, at = self._readers[number], self._spare[number][0] + len(spare)
        while at < row and (passed := reader.take(min(row - at, _PASSED_OVER_AT_ONCE))):
            at += len(passed)
        taken = reader.take(1)
        self._places[number] = Place(at + len(taken), as_lists(reader.cursor()))
        self._spare[number] = at + len(taken), reader.take_spare()
        if not taken:
            self._exhausted.add(number)
        return taken[0] if taken else END

    def _own(self, position: int) -> int:
        """This rank's first position from that one on."""
        return position + (self._rank - position) % self._ranks


class EndlessPass(PartitionPass):
    """An epoch of a stream that has a length."""

    def __init__(self, order: "PartitionOrder", start: Position) -> None:
        super().__init__(order, start, order.nearest_places(start))
        self._before = [order.row_at(number, start.epoch, 0) for number in range(self._count)]

    def forget(self, step: int) -> None:
        if batch := self._batches.get(step):
            self.order.reached = batch.source_state
        super().forget(step)

    def _next_batch(self) -> BatchItems | None:
        if not (positions := self._positions()):
            self._ended = True
            return None
        length, count, before = self.order.length or 0, self._count, self._before
        if not self._pulled:
            self._begin()
        if len(self._readers) < len(self.order.own_partitions):
            for position in positions:
                if (number := position % count) not in self._readers:
                    self._open_reader(number, before[number] + position // count)
        real = positions if positions[-1] < length else positions[:-1]
        rows = [self._take(p % count, before[p % count] + p // count) for p in real]
        state = Mark(self._places).dump(endless=True)
        # The padding is a row that the next epoch has too, so the saved cursors stay before it.
        rows += [
            self._take(p % count, before[p % count] + p // count) for p in positions[len(real) :]
        ]
        self.position = min(length, self.position + self.order.splitter.per_step)
        self._ended = not self._positions()
        return BatchItems(rows, positions[0], self._ranks, self.position, source_state=state)

    def _positions(self) -> range:
        """This rank's in the next step."""
        splitter, length = self.order.splitter, self.order.length or 0
        if (share := splitter.share(length - self.position)) is None:
            return range(0)
        first = self._own(self.position)
        if splitter.shard.uneven == "exact":
            return range(first, min(length, self.position + splitter.per_step), self._ranks)
        return range(first, first + (share[1] - share[0]) * self._ranks, self._ranks)

    def _begin(self) -> None:
        order, start = self.order, self.start
        if not start.position:
            order.began = Mark(self._places).dump(endless=True)
        behind = sum(
            order.row_at(number, start.epoch, start.position)
            - (self._places[number].row if number in self._places else 0)
            for number in order.own_partitions
        )
        if behind > _MANY_ROWS + order.splitter.per_step:
            warn(
                f"Epoch {start.epoch} of this stream begins {behind:,} rows after the place that "
                "the loader has reached, and it must read and map all of those first. To go on "
                "from a loop that was left early, call loader.load_state_dict(loader.state_dict())."
            )


class SinglePass(PartitionPass):
    """An epoch with each row once. The turns of a partition that has ended are passed over."""

    def __init__(self, order: "PartitionOrder", start: Position) -> None:
        mark = Mark.load(start.source_state)
        super().__init__(order, start, mark.places)
        self._resumed = bool(mark.earlier)  # on another layout, which may have had some turns
        self._next, self._earlier = self._own(mark.next), mark.earlier
        # After this many of its turns, this rank has met every partition and every earlier rank.
        self._cycle = math.lcm(self._ranks, self._count, *map(len, mark.earlier)) // self._ranks

    def _next_batch(self) -> BatchItems | None:
        size, count, ranks = self.order.splitter.per_rank, self._count, self._ranks
        if len(self._readers) < len(self.order.own_partitions) and not self._earlier:
            for position in range(self._next, self._next + min(size, count) * ranks, ranks):
                if position % count not in self._readers:
                    self._open_reader(position % count, position // count)
        rows: list[Any] = []
        positions: list[int] = []
        while len(rows) < size and (turns := self._turns(size - len(rows))):
            taken = [self._take(position % count, position // count) for position in turns]
            found = [row is not END for row in taken]
            rows += itertools.compress(taken, found)
            positions += itertools.compress(turns, found)
        self._ended = len(rows) < size
        if not rows or (self._ended and self.order.splitter.drop_last):
            return None
        self._earlier = tuple(nexts for nexts in self._earlier if max(nexts) > self._next)
        state = Mark(self._places, self._next, self._earlier).dump(endless=False)
        self.position += len(rows) * ranks
        batch = BatchItems(rows, positions[0], ranks, self.position, source_state=state)
        return batch._replace(positions=positions) if self._exhausted or self._resumed else batch

    def _turns(self, most: int) -> Sequence[int]:
        """This rank's next positions that may have a row. There are none at the pass's end."""
        first, ranks, earlier = self._next, self._ranks, self._earlier
        if not (self._exhausted or earlier):
            self._next += most * ranks
            return range(first, self._next, ranks)
        turns: list[int] = []
        idle = 0
        for position in itertools.count(first, ranks):
            if len(turns) == most or idle == self._cycle:
                break
            had = max(nexts[position % len(nexts)] for nexts in earlier) if earlier else 0
            if had == FINISHED or position % self._count in self._exhausted:
                idle += 1
                continue
            idle = 0
            if position >= had:
                turns.append(position)
        self._next = position
        return turns
