"""A stream with functions applied to its rows, which the workers get in chunks."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from asyncloader.datasets._streams.base import Partition, PartitionedStream, PartitionReader, walk
from asyncloader.datasets._streams.operations import (
    Chunk,
    LeftOut,
    Lines,
    Operation,
    Operations,
    user_functions,
)
from asyncloader.errors import DataError

# These change the speed, never the order. Small first chunks make the first batch come soon.
_FIRST_CHUNK, _LARGEST_CHUNK = 2, 32

_Numbers = tuple[str, Sequence[int]] | None  # the file and the lines of a chunk, if it is of lines


class MappedStream(PartitionedStream):
    def __init__(self, source: PartitionedStream, operations: Operations) -> None:
        self.partitions = source.partitions
        self.length = source.length
        self._source = source
        self._operations = operations

    def _open(self, partition: Partition, cursor: Any) -> PartitionReader:
        return _MappedReader(self._source, self._operations, partition, cursor)

    def _identity(self) -> dict[str, Any]:
        return {"kind": "map", "sources": [self._source._identity()]}

    def _sources(self) -> Sequence[PartitionedStream]:
        return (self._source,)

    def _then(self, operation: Operation) -> PartitionedStream:
        return MappedStream(self._source, (*self._operations, operation))

    def __repr__(self) -> str:
        calls = (
            f".{kind}({getattr(function, '__name__', type(function).__name__)})"
            for kind, function in self._operations
            if kind != "parse"
        )
        return f"{self._source!r}{''.join(calls)}"


class _MappedReader(PartitionReader):
    """Its cursor is one of the source's, the source's rows before that, and those used after it."""

    def __init__(
        self, source: PartitionedStream, operations: Operations, partition: Partition, cursor: Any
    ) -> None:
        start, before, used = cursor or (None, 0, 0)
        self._before, self._used = int(before), int(used)
        self._source = source._open(partition, start)
        self._start = self._source.cursor() if cursor is None else start
        self._operations, self._partition = operations, partition
        # The number of streams tells nested maps apart.
        self._seed = partition.seed_for(partition.number, len(list(walk(source))))
        self._only_parses = not user_functions(operations)
        self._ahead = 0 if self._only_parses else partition.workers.ahead
        self._size = _FIRST_CHUNK
        self._drawn: int | None = None  # rows of the source, once it has caught up with the cursor
        self._exhausted = False
        self._in_flight = deque[tuple[Any, int, _Numbers, Callable[[], list[Any]]]]()
        self._rows: list[Any] = []  # the results of the chunk in hand
        self._lines: _Numbers = None
        self._whole = True  # whether none of them was left out
        self._nonempty_lap = self._source.laps

    def cursor(self) -> Any:
        return self._start, self._before, self._used

    def take(self, count: int) -> list[Any]:
        used = self._used
        if self._whole and used + count <= len(self._rows):
            self._used += count
            return self._rows[used : used + count]
        taken: list[Any] = []
        while len(taken) < count:
            if self._used >= len(self._rows) and not self._advance(count - len(taken)):
                break
            rows = self._rows[self._used : self._used + count - len(taken)]
            for row in rows:
                if type(row) is not LeftOut:
                    taken.append(row)
                elif row.error is not None and self._lines:
                    path, numbers = self._lines
                    self._partition.workers.skip_line(row.error, path, numbers[self._used])
                elif row.error is not None:
                    self._partition.workers.skip(row.error)
                self._used += 1
        return taken

    def take_spare(self) -> list[Any]:
        spare = self._rows[self._used :] if self._only_parses and self._whole else []
        self._used += len(spare)
        return spare

    def _advance(self, wanted: int) -> bool:
        """Take the next chunk in hand, and start enough for `wanted` rows. False at the end."""
        self._partition.workers.check_running()
        if self._drawn is None:
            self._drawn = self._before + len(self._source.take(self._used))
        needed = -(-wanted // _LARGEST_CHUNK) if self._ahead else 1
        while not self._exhausted and len(self._in_flight) < needed + self._ahead:
            self._start_chunk(self._drawn, max(self._size, min(wanted, _LARGEST_CHUNK)))
        if not self._in_flight:
            return False
        start, before, self._lines, result = self._in_flight.popleft()
        self._rows = result()
        self._start, self._before, self._used = start, before, 0
        self._whole = LeftOut not in map(type, self._rows)
        if self._whole or any(type(row) is not LeftOut for row in self._rows):
            self._nonempty_lap = self._source.laps
        elif self._source.laps - self._nonempty_lap > self._partition.max_empty_laps:
            raise DataError(
                f"Partition {self._partition.number} of the stream has had no row in "
                f"{self._partition.max_empty_laps} passes over its files, because all lines were "
                "blank, filtered out or skipped. With a length, it would search for ever."
            )
        return True

    def _start_chunk(self, before: int, size: int) -> None:
        start, partition = self._source.cursor(), self._partition
        try:
            rows = self._source.take_some(size)
        except Exception as error:  # it comes after the rows that are in flight
            self._in_flight.append((start, before, None, partial(_raise, error)))
            self._exhausted = True
            return
        self._drawn, self._exhausted = before + len(rows), not rows
        self._size = min(2 * self._size, _LARGEST_CHUNK * (1 + self._only_parses))
        if rows:
            chunk = Chunk(rows, self._seed, partition.epoch, before)
            lines = (rows.path, rows.numbers) if isinstance(rows, Lines) else None
            result = partition.workers.apply(self._operations, chunk)
            self._in_flight.append((start, before, lines, result))


def _raise(error: Exception) -> NoReturn:
    raise error
