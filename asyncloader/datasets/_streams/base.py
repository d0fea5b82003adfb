"""The interface of a stream of partitions, which `JSONLStream` and its wrappers implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Partition:
    """One partition in one pass. Its rows depend on nothing but these values and the files."""

    number: int
    count: int  # of all partitions
    seed: int
    epoch: int  # always 0 with a `length`, since all epochs are then parts of one endless pass
    shuffle: bool
    length: int | None  # of the outermost stream's epochs. With one, no partition ever ends
    workers: Any = None
    branch: tuple[int, ...] = ()  # which source of each enclosing mixture this is

    def position(self, row: int) -> int:
        """The global position of one of its rows, counted over all epochs."""
        if self.length is None:
            return row * self.count + self.number
        epoch, row = divmod(row, len(range(self.number, self.length, self.count)))
        return epoch * self.length + row * self.count + self.number


class PartitionReader(ABC):
    """The rows of one partition. One thread at a time calls it."""

    @abstractmethod
    def take(self, count: int) -> list[Any]:
        """The next rows. Fewer than `count` means that the partition has ended."""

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


def partitioned(dataset: Any) -> PartitionedStream | None:
    """The stream of partitions that a dataset is, or keeps as its `_partitioned`."""
    if isinstance(dataset, PartitionedStream):
        return dataset
    stream = getattr(dataset, "__dict__", {}).get("_partitioned")
    return stream if isinstance(stream, PartitionedStream) else None
