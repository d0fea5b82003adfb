"""A `Mix` of streams. Each partition mixes its own part of every source.

Which source a row comes from, and the cursor, are part of the state format.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from asyncloader._util import checks
from asyncloader._util.permutation import MAX_SIZE
from asyncloader.datasets import _weights
from asyncloader.datasets._mixture import Schedule
from asyncloader.datasets._streams.base import (
    Partition,
    PartitionedStream,
    PartitionReader,
    Workers,
)
from asyncloader.datasets._streams.operations import Operation
from asyncloader.errors import OptionError

_GOLDEN = 0x9E3779B97F4A7C15  # in units of 2**-64. Its multiples spread evenly around a circle.


class MixedStream(PartitionedStream):
    """What `Mix` gives for streams."""

    def __init__(
        self, datasets: Sequence[PartitionedStream], schedule: Schedule, length: int | None
    ) -> None:
        counts = [stream.partitions for stream in datasets]
        if len(set(counts)) > 1:
            raise OptionError(
                f"The streams of a Mix need equal partitions, but have {counts}. A stream has no "
                f"more partitions than files. Pass partitions={min(counts)} to each."
            )
        if length is None:
            raise OptionError(
                "A Mix of streams needs length=, the number of rows in an epoch, because it starts "
                "each stream again when that is used up."
            )
        self.datasets, self.weights, self._schedule = tuple(datasets), schedule.shares, schedule
        self.partitions = counts[0]
        self.length = checks.integer("length", length, minimum=1, maximum=MAX_SIZE)

    def __repr__(self) -> str:
        details = [f"{self.length} samples", *_weights.described(self._schedule)]
        return f"Mix({', '.join(details)}, of streams with partitions={self.partitions})"

    def _open(self, partition: Partition, cursor: Any) -> PartitionReader:
        return _MixedReader(self, partition, cursor)

    def _identity(self) -> dict[str, Any]:
        sources = [stream._identity() for stream in self.datasets]
        return {"kind": "mix", "schedule": _weights.stored(self._schedule), "sources": sources}

    def _check_resumable(self, saved: Mapping[str, Any], position: int) -> None:
        _weights.check_agreement(self._schedule, saved["schedule"], max(1, position))

    def _sources(self) -> Sequence[PartitionedStream]:
        return self.datasets

    def _then(self, operation: Operation) -> PartitionedStream:
        """Rows that are left out must go before mixing, or positions would no longer count them."""
        sources = [stream._then(operation) for stream in self.datasets]
        return MixedStream(sources, self._schedule, self.length)


class _MixedReader(PartitionReader):
    """Its cursor is the rows taken, and each source's cursor, or None if it has given none."""

    def __init__(self, stream: MixedStream, partition: Partition, cursor: Any) -> None:
        self._stream, self._partition = stream, partition
        row, cursors = cursor or (0, [None] * len(stream.datasets))
        self._row, self._cursors = int(row), list(cursors)
        for source, saved in zip(stream.datasets, cursors, strict=True):
            if saved is not None:  # This refuses a damaged cursor now, and reads nothing.
                source._open(dataclasses.replace(partition, workers=Workers()), saved)
        self._readers: dict[int, PartitionReader] = {}
        self._prepare()

    def cursor(self) -> Any:
        return self._row, tuple(self._cursors)

    def take(self, count: int) -> list[Any]:
        if count == 1:
            rows = self._take(self._next, 1)
        else:
            turns = [self._source_of(self._row + ahead) for ahead in range(count)]
            taken = {number: iter(self._take(number, n)) for number, n in Counter(turns).items()}
            rows = [next(taken[number]) for number in turns]
        self._row += count
        self._prepare()
        return rows

    def _prepare(self) -> None:
        """Let the next row's source begin to read. One with a small weight stays shut till then."""
        self._next = self._source_of(self._row)
        self._reader(self._next)

    def _take(self, number: int, count: int) -> list[Any]:
        reader = self._reader(number)
        rows = reader.take(count)
        self._cursors[number] = reader.cursor()
        return rows

    def _reader(self, number: int) -> PartitionReader:
        if (reader := self._readers.get(number)) is None:
            own = dataclasses.replace(self._partition, branch=(*self._partition.branch, number))
            reader = self._stream.datasets[number]._open(own, self._cursors[number])
            self._readers[number] = reader
        return reader

    def _source_of(self, row: int) -> int:
        """A round is one row of every partition, and has the sources of as many draws.

        So the shares hold over any stretch of the global order. Each round is rotated, or a
        pattern whose period divides the partitions would keep a source from most of its files.
        """
        number, count = self._partition.number, self._partition.count
        length, position = self._partition.length, self._partition.position(row)
        assert length is not None
        first = position - number
        size = min(count, length - first % length)  # An epoch's last round may be short.
        epoch, offset = divmod(first, length)
        rounds = epoch * -(-length // count) + offset // count
        turn = (rounds * _GOLDEN % 2**64) * size >> 64
        return self._stream._schedule.source(first + (number + turn) % size, position)
