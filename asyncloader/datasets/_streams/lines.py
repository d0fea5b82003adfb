"""The lines of files that are dealt to partitions, in windows that may be shuffled.

The dealing, the window's size, both shuffles and the cursor are part of the state format.
"""

import io
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from asyncloader._util.permutation import BLOCKS, WINDOWS, Permutation
from asyncloader.datasets._io import compression
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.remote.stream import RangeStream
from asyncloader.datasets._streams.base import (
    Partition,
    PartitionedStream,
    PartitionReader,
    Workers,
)
from asyncloader.datasets._streams.operations import Lines
from asyncloader.errors import DataError, StateError

MAX_LINE = 64 << 20
_BLOCK = 1 << 18
_FETCHED = 4 << 20  # of a remote file at once, at most
_PRIME = 2**64 - 59  # folds the place of a window into the 64 bits of a key
_LEAST_WINDOW, _ALL_WINDOWS = 256, 16384  # in lines: of one partition, and of all together


class LineStream(PartitionedStream):
    def __init__(self, files: list[File], partitions: int, length: int | None) -> None:
        self.files = files
        self.partitions = min(partitions, len(files))
        self.length = length
        self.window = max(_LEAST_WINDOW, _ALL_WINDOWS // self.partitions)

    def _open(self, partition: Partition, cursor: Any) -> PartitionReader:
        return _LineReader(self, partition, cursor)

    def _identity(self) -> dict[str, Any]:
        """It leaves out the paths, so that a corpus may move."""
        sizes = zlib.crc32(repr([file.size for file in self.files]).encode())
        return {"kind": "lines", "files": len(self.files), "sizes": sizes, "window": self.window}

    def _release(self) -> None:
        for file in self.files:
            file.release()

    def __repr__(self) -> str:
        files = f"{len(self.files):,} file{'s' * (len(self.files) != 1)}"
        return f"JSONLStream({files}, partitions={self.partitions}, length={self.length})"


class _Window(NamedTuple):
    lap: int  # passes over the files before this one
    turn: int  # files that the partition has read in this lap before this one
    first: int  # lines of the file before the window
    lines: Lines


class _LineReader(PartitionReader):
    """Its cursor is the place of a window, and how many of its lines were taken."""

    def __init__(self, stream: LineStream, partition: Partition, cursor: Any) -> None:
        lap, turn, first, self._taken = map(int, cursor or (0, 0, 0, 0))
        self.laps = lap
        self._window = _Window(lap, turn, first, Lines.of("", (), ()))
        self._windows = _windows(stream, partition, lap, turn, first)
        self._workers = partition.workers
        self._next: Callable[[], _Window | None] | None = self._read_ahead()

    def cursor(self) -> Any:
        return *self._window[:3], self._taken

    def take(self, count: int) -> list[Any]:
        taken: list[Any] = []
        while len(taken) < count and (lines := self.take_some(count - len(taken))):
            taken += lines
        return taken

    def take_some(self, count: int) -> list[Any]:
        """As `Lines`, which lie in one window."""
        while self._taken >= len(self._window.lines):
            if (window := (self._next or self._read_ahead())()) is None:
                self._next = lambda: None
                return []
            if window[:3] != self._window[:3]:  # otherwise it is the one that was saved
                self._taken = 0
            self._window, self._next, self.laps = window, None, window.lap
        held, part = self._window.lines, slice(self._taken, self._taken + count)
        lines = Lines.of(held.path, held.numbers[part], held[part])
        self._taken += len(lines)
        if self._next is None and 2 * self._taken > len(self._window.lines):
            self._next = self._read_ahead()
        return lines

    def _read_ahead(self) -> Callable[[], _Window | None]:
        windows = self._windows
        return self._workers.read(lambda: next(windows, None))


def _windows(
    stream: LineStream, partition: Partition, lap: int, turn: int, first: int
) -> Iterator[_Window]:
    """The partition's windows from this one on. None is empty, and none spans two files."""
    total, seed, epoch, nonempty_lap = len(stream.files), partition.seed_for(), partition.epoch, lap
    while lap - nonempty_lap <= partition.max_empty_laps:
        order = Permutation(total, seed, epoch, purpose=BLOCKS, lap=lap)
        # The places move on with each lap, or a small file would repeat more often than others.
        places = range((partition.number + lap) % partition.count, total, partition.count)
        for place in places[turn:]:
            number = order.take(place, place + 1).item() if partition.shuffle else place
            file = stream.files[number]
            for texts in _read(file, first, stream.window, partition.workers):
                size, where = len(texts), ((lap * total + place) << 40 | first) % _PRIME
                lines = Lines.of(file.path, range(first + 1, first + 1 + size), texts)
                if partition.shuffle:
                    picks = Permutation(size, seed, epoch, purpose=WINDOWS, lap=where).take(0, size)
                    shuffled = map(texts.__getitem__, picks.tolist())
                    lines = Lines.of(file.path, (picks + (first + 1)).tolist(), shuffled)
                nonempty_lap = lap
                yield _Window(lap, turn, first, lines)
                first += len(texts)
                if texts[-1] is None and not partition.workers.skips:
                    raise too_long(f"line {first} of {file.path!r}")  # Its end may be far away.
            turn, first = turn + 1, 0
        if partition.length is None:
            return
        lap, turn = lap + 1, 0
    raise DataError(f"The stream's files, such as {stream.files[0].path!r}, have no lines.")


def too_long(place: str) -> DataError:
    limit = f"{MAX_LINE >> 20} MiB"
    return DataError(f"The text in {place} is longer than the limit of {limit}.")


def _read(file: File, first: int, size: int, workers: Workers) -> Iterator[list[bytes | None]]:
    """The lines from `first` on, `size` at a time. One that is too long ends its list early."""
    held: list[bytes | None] = []
    for lines in _blocks(_content(file), workers):
        held += lines[first:] if first else lines
        first = max(0, first - len(lines))
        while len(held) >= size or (held and held[-1] is None):
            yield held[:size]
            del held[:size]
    if first:
        raise StateError(f"{file.path!r} has fewer lines than when the state was saved.")
    if held:
        yield held


def _content(file: File) -> Iterator[bytes]:
    """It comes through ranged reads, because open partitions may outnumber descriptors."""
    stored: io.BufferedReader = io.BufferedReader(RangeStream(file, _FETCHED if file.remote else 0))
    if (codec := compression.detect(stored)) is None:
        return iter(lambda: stored.read(_BLOCK), b"")
    return compression.content_pieces(stored, codec, file.path)


def _blocks(content: Iterator[bytes], workers: Workers) -> Iterator[list[Any]]:
    """Lists of lines. One that is too long comes alone, as None, before its end is read."""
    parts: list[bytes] = []  # of the line that is not yet complete
    length = 0
    for block in content:
        workers.check_running()
        head, *lines = block.split(b"\n")
        if length <= MAX_LINE < length + len(head):
            parts.clear()
            yield [None]
        if (length := length + len(head)) <= MAX_LINE:
            parts.append(head)
        if lines:
            complete = [b"".join(parts)] if length <= MAX_LINE else []
            parts, length = [rest := lines.pop()], len(rest)
            yield complete + lines
    if 0 < length <= MAX_LINE:
        yield [b"".join(parts)]
