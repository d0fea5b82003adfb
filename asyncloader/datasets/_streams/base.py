"""The interface of a stream of partitions, which `JSONLStream` and its wrappers implement."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from asyncloader.datasets._streams.operations import BadRow, Chunk, Operation, Operations, apply
from asyncloader.errors import UsageError

_T = TypeVar("_T")


class Workers:
    """Does a pass's work, and returns functions that wait for the results.

    This one does it only when those are called. A loader's works ahead, and may skip bad rows.
    """

    ahead = 0  # chunks that each partition has in flight, beyond those that it waits for
    skips = False  # whether `skip` may return
    stopped = False

    def read(self, function: Callable[[], _T]) -> Callable[[], _T]:
        return function

    def apply(self, operations: Operations, chunk: Chunk) -> Callable[[], list[Any]]:
        return partial(apply, operations, chunk, self)

    def skip(self, error: BaseException) -> None:
        """Leave out the row that has this error, or raise it."""
        raise error

    def skip_line(self, error: BaseException, path: str, line: int) -> None:
        """Like `skip`, for a row that is still one line of a file."""
        self.skip(error)

    def skipped(self) -> list[BadRow]:
        """The rows that were left out since the last call."""
        return []

    def stop(self) -> None:
        """Make all work of the pass give up soon. Safe from any thread."""
        self.stopped = True

    def check_running(self) -> None:
        if self.stopped:
            raise UsageError("This pass over the stream was closed.")


@dataclass(frozen=True)
class Partition:
    """One partition in one pass. Its rows depend on nothing but these values and the files."""

    number: int
    count: int  # of all partitions
    seed: int
    epoch: int  # always 0 with a `length`, since all epochs are then parts of one endless pass
    shuffle: bool
    length: int | None  # of the outermost stream's epochs. With one, no partition ever ends
    workers: Workers = field(default_factory=Workers)
    branch: tuple[int, ...] = ()  # which source of each enclosing mixture this is

    @property
    def max_empty_laps(self) -> int:
        """After this many passes over the files without a row, an endless partition gives up."""
        return 16 * self.count

    def seed_for(self, *purpose: int) -> int:
        """A seed for one use in this branch. It is part of the state format."""
        key = repr((self.seed, *purpose, *self.branch))
        return int.from_bytes(hashlib.shake_128(key.encode()).digest(8), "little")

    def position(self, row: int) -> int:
        """The global position of one of its rows, counted over all epochs."""
        if self.length is None:
            return row * self.count + self.number
        epoch, row = divmod(row, len(range(self.number, self.length, self.count)))
        return epoch * self.length + row * self.count + self.number


class PartitionReader(ABC):
    """The rows of one partition. One thread at a time calls it."""

    laps = 0  # how often it has come to the end of its files, if it knows

    @abstractmethod
    def take(self, count: int) -> list[Any]:
        """The next rows. Fewer than `count` means that the partition has ended."""

    def take_some(self, count: int) -> list[Any]:
        """Like `take`, but it may stop early rather than wait. Nothing means the end."""
        return self.take(count)

    def take_spare(self) -> list[Any]:
        """The next rows that are at hand, if reading them again after a resume costs little."""
        return []

    @abstractmethod
    def cursor(self) -> Any:
        """The place after the rows taken, as nested sequences of ints and None, never changed."""


class PartitionedStream(ABC):
    """A stream whose global order takes a row from each partition in turn."""

    partitions: int
    length: int | None

    @abstractmethod
    def _open(self, partition: Partition, cursor: Any) -> PartitionReader:
        """A reader at a cursor, or at the start for None. It must not wait for any data."""

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """The JSON values that a saved state must match, including those of its sources."""

    def _sources(self) -> Sequence["PartitionedStream"]:
        """The streams that it wraps."""
        return ()

    def _release(self) -> None:
        """Close descriptors and connections without blocking."""
        for source in self._sources():
            source._release()

    def map(self, function: Callable[[Any], Any]) -> "PartitionedStream":
        """A stream of `function(row)` for each row. It runs on the loader's workers."""
        return self._then(Operation.checked("map", function))

    def filter(self, function: Callable[[Any], Any]) -> "PartitionedStream":
        """A stream of the rows for which `function(row)` is true, called as for `map`."""
        return self._then(Operation.checked("filter", function))

    def _then(self, operation: Operation) -> "PartitionedStream":
        from asyncloader.datasets._streams.mapped import MappedStream

        return MappedStream(self, (operation,))

    def __iter__(self) -> Iterator[Any]:
        """The first epoch without shuffling, read on the calling thread."""
        count, left = self.partitions, self.length
        partitions = (Partition(number, count, 0, 0, False, left) for number in range(count))
        readers = [self._open(partition, None) for partition in partitions]
        while readers:
            for reader in readers.copy():
                if not (rows := reader.take(1)):
                    readers.remove(reader)
                    continue
                yield rows[0]
                if left is not None and not (left := left - 1):
                    return


def walk(stream: PartitionedStream) -> Iterator[PartitionedStream]:
    """The stream and all that it wraps."""
    yield stream
    for source in stream._sources():
        yield from walk(source)


def partitioned(dataset: Any) -> PartitionedStream | None:
    """The stream of partitions that a dataset is, or keeps as its `_partitioned`."""
    if isinstance(dataset, PartitionedStream):
        return dataset
    stream = getattr(dataset, "__dict__", {}).get("_partitioned")
    return stream if isinstance(stream, PartitionedStream) else None
