"""The memory of a block cache: one array for each column, whose rows are reused by later blocks."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from asyncloader._kernels.gather import take
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field


class RingBuffer:
    """A ring of `capacity` rows, in which a new block replaces the oldest that are not pinned.

    If all blocks fit, each has its own place for good. The cache's lock guards everything but
    `rows_of` and `copy`, for which the caller has pinned the blocks.
    """

    def __init__(self, bounds: Array, fields: Sequence[Field], capacity: int) -> None:
        self._bounds, self._capacity = bounds, capacity
        self._columns = [np.empty((capacity, *field.shape), field.dtype) for field in fields]
        self._objects = [column for column in self._columns if column.dtype == object]
        self._holds_all = capacity >= bounds[-1]
        self._unfilled = int(np.count_nonzero(np.diff(bounds)))
        self.complete = False  # If set, every row lies at its own index and will stay there.
        self.ready = np.zeros(len(bounds) - 1, bool)
        self.pins = np.zeros(len(bounds) - 1, np.int32)
        self.shifts = np.zeros(len(bounds) - 1, np.int64)  # A row lies at its index plus this.
        self._head = 0
        # These hold (block, start, stop) in rising order, on either side of the head.
        self._behind: deque[tuple[int, int, int]] = deque()
        self._ahead: deque[tuple[int, int, int]] = deque()

    def place(self, block: int) -> bool:
        """Make room for a block, which the caller then pins. False if pinned blocks leave none."""
        if not self._holds_all:
            first = self._bounds.item(block)
            size = self._bounds.item(block + 1) - first
            if not self._seek(size):
                return False
            start, self._head = self._head, self._head + size
            while self._ahead and self._ahead[0][1] < self._head:
                self._evict(*self._ahead.popleft())
            self._behind.append((block, start, self._head))
            self.shifts[block] = start - first
        return True

    def _seek(self, size: int) -> bool:
        """Move the head to the next `size` rows in which nothing is pinned."""
        laps = 0
        while laps < 2:
            if self._head + size > self._capacity:
                self._behind.extend(self._ahead)
                self._head, self._ahead, self._behind = 0, self._behind, deque()
                laps += 1
            elif (count := self._obstacle(self._head + size)) == 0:
                return True
            else:
                self._behind.extend(self._ahead.popleft() for _ in range(count))
                self._head = self._behind[-1][2]
        return False

    def _obstacle(self, end: int) -> int:
        """How many blocks lie ahead up to and with the first pinned one before `end`; 0 if none."""
        for count, (block, start, _) in enumerate(self._ahead, 1):
            if start >= end:
                break
            if self.pins[block] and self._lies_at(block, start):
                return count
        return 0

    def _lies_at(self, block: int, start: int) -> bool:
        """Whether the block is still at `start`. After a failed load it may be placed again."""
        return bool(self._bounds.item(block) + self.shifts.item(block) == start)

    def _evict(self, block: int, start: int, stop: int) -> None:
        if self._lies_at(block, start):
            self.ready[block] = False
        for column in self._objects:
            column[start:stop] = None

    def rows_of(self, block: int) -> list[Array]:
        """The rows that are reserved for a block, in each column."""
        shift = self.shifts.item(block)
        rows = slice(self._bounds.item(block) + shift, self._bounds.item(block + 1) + shift)
        return [column[rows] for column in self._columns]

    def filled(self, blocks: list[int]) -> None:
        self.ready[blocks] = True
        if self._holds_all:
            self._unfilled -= len(blocks)
            self.complete = self._unfilled == 0

    def copy(self, rows: Array, outs: Sequence[Array], places: Array | None) -> None:
        """Copy these rows to `places` in `outs`, or to the whole of them."""
        for column, out in zip(self._columns, outs, strict=True):
            if places is None:
                take(column, rows, out)
            else:
                out[places] = column.take(rows, 0)
