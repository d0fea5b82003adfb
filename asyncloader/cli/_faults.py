"""Reading a whole dataset in storage order, to find the samples that cannot be read."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from asyncloader._util import trees
from asyncloader._util.cores import usable_cores
from asyncloader._util.dtypes import Array
from asyncloader._util.threads import ThreadPool
from asyncloader.cli import _output
from asyncloader.datasets._combine import batch_reader, item_reader
from asyncloader.datasets._readers import Readers
from asyncloader.errors import DownloadError

# These errors are not the fault of a sample, and every other sample would raise them too.
FATAL_ERRORS = (DownloadError, ImportError, MemoryError)

_BATCH_BYTES = 4 << 20
_MAX_ROWS = 1 << 16
_FEW_ROWS = 32  # in a batch, where their size is unknown
_MAX_THREADS = 8
_DECODING_BYTES = 512 << 20  # of the blocks that all threads work on at once


@dataclass(frozen=True)
class Fault:
    """`count` bad samples from `index` on. Several mean a block that cannot be decoded."""

    index: int
    count: int
    file: str | None
    error: str


def decoded_bounds(readers: Readers) -> Array | None:
    """The edges of the blocks, if reading one row of a block means decoding all of it."""
    blocks = readers.blocks
    return np.unique(blocks.bounds) if blocks and blocks.nbytes else None


def scan(readers: Readers, length: int) -> Generator[tuple[int, list[Fault]], None, None]:
    """For each run of samples in turn, how many it has and its faults."""
    bisector, threads = _Bisector(readers, length), _threads(readers, length)
    pool, window = ThreadPool("check", threads), 2 * threads
    if readers.blocks and threads > 1:  # or they would push out each other's blocks
        readers.blocks.reserve(window)
    runs = bisector.runs()
    pending: deque[tuple[int, Future[list[Fault]]]] = deque()
    try:
        while True:
            for start, stop in itertools.islice(runs, window - len(pending)):
                pending.append((stop - start, pool.submit(bisector.faults, start, stop)))
            if not pending:
                return
            count, future = pending.popleft()
            yield count, future.result()
    finally:
        for _, future in pending:
            future.cancel()
        pool.shutdown(wait=not pending)


def _threads(readers: Readers, length: int) -> int:
    threads = min(usable_cores(), _MAX_THREADS)
    if readers.blocks and readers.blocks.nbytes and length:
        largest = readers.blocks.nbytes * int(np.diff(readers.blocks.bounds).max()) // length
        threads = min(threads, _DECODING_BYTES // max(1, largest))
    return max(1, threads)


def _batch_rows(readers: Readers, length: int) -> int:
    if readers.rowwise:
        row_bytes = sum(field.nbytes for field in trees.flatten(readers.schema)[0])
    elif readers.blocks and readers.blocks.nbytes:
        row_bytes = readers.blocks.nbytes // max(1, length)
    else:
        return _FEW_ROWS
    return min(_MAX_ROWS, max(1, _BATCH_BYTES // max(1, row_bytes)))


class _Bisector:
    """Reads by batch, and halves a batch that fails. Nothing is collated, so shapes may differ."""

    def __init__(self, readers: Readers, length: int) -> None:
        self._reading, self._length = readers, length
        self._bounds, self._rows = decoded_bounds(readers), _batch_rows(readers, length)
        self._one = item_reader(readers)
        # Images are decoded one by one even in a batch, so a batch of them would save nothing.
        self._batch = batch_reader(readers) if readers.rowwise or readers.get_batch else None

    def runs(self) -> Iterator[tuple[int, int]]:
        """Yield ranges of about a batch, each extended to the end of its last block."""
        start = 0
        while start < self._length:
            stop = min(start + self._rows, self._length)
            if self._bounds is not None:
                stop = int(self._bounds[self._bounds.searchsorted(stop)])
            yield start, stop
            start = stop

    def faults(self, start: int, stop: int) -> list[Fault]:
        if stop - start > 1 and not (self._batch or self._reading.get_items):
            return [fault for i in range(start, stop) for fault in self.faults(i, i + 1)]
        if (error := self._error(start, stop)) is None:
            return []
        whole = [Fault(start, stop - start, self._reading.locate(start), error)]
        edges = self._edges(start, stop)
        if stop - start == 1 or (edges == [start, stop] and self._is_all_bad(start, stop)):
            return whole
        middle = edges[len(edges) // 2] if len(edges) > 2 else (start + stop) // 2
        # Where no sample is to blame on its own, the failure must still be reported.
        return self.faults(start, middle) + self.faults(middle, stop) or whole

    def _edges(self, start: int, stop: int) -> list[int]:
        if self._bounds is None:
            return []
        low, high = self._bounds.searchsorted([start, stop + 1])
        return list(self._bounds[low:high].tolist())

    def _is_all_bad(self, start: int, stop: int) -> bool:
        """A block that cannot be decoded fails in the same words, whichever row is asked for."""
        first = self._error(start, start + 1)
        others = ((start + stop) // 2, stop - 1)
        return first is not None and all(self._error(i, i + 1) == first for i in others)

    def _error(self, start: int, stop: int) -> str | None:
        try:
            for first in range(start, stop, self._rows):
                self._read(first, min(first + self._rows, stop))
        except FATAL_ERRORS:
            raise
        except Exception as error:
            return _output.cause(error)
        return None

    def _read(self, start: int, stop: int) -> None:
        if self._batch:
            self._batch(np.arange(start, stop, dtype=np.int64))
        elif self._reading.get_items:
            self._reading.get_items(list(range(start, stop)))
        else:
            self._one(start)
