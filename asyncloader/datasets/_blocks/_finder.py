"""Which block each of many rows lies in."""

import numpy as np

from asyncloader._util.dtypes import Array

_CELLS_PER_BLOCK = 32
_MAX_BLOCKS = 4096  # For more blocks, the table would not fit in the processor's cache.
_MIN_ROWS = 256  # For fewer rows, one call of NumPy is faster than several.


class BlockFinder:
    """Block k holds the rows `ends[k - 1]:ends[k]`, perhaps none, and the first starts at 0.

    A binary search for shuffled rows mispredicts every other branch. Blocks of one size need only
    a division. For others, a table gives the block at the start of each short run of rows, and
    only rows beyond that block's end are searched for.
    """

    def __init__(self, ends: Array) -> None:
        self._ends = ends
        self._table: Array | None = None
        sizes = np.diff(ends, prepend=0)
        is_even = len(ends) and (sizes[:-1] == sizes[0]).all() and sizes[-1] <= sizes[0]
        self._size = int(sizes[0]) if is_even else 0
        if not is_even and 0 < len(ends) <= _MAX_BLOCKS:
            rows = int(ends[-1])
            self._bits = (rows // (_CELLS_PER_BLOCK * len(ends))).bit_length()
            starts = np.arange((rows >> self._bits) + 1) << self._bits
            self._table = ends.searchsorted(starts, "right")

    def __call__(self, rows: Array) -> Array:
        """The block of each row. They must be in range."""
        if self._size:
            return rows // self._size
        if self._table is None or len(rows) < _MIN_ROWS:
            return self._ends.searchsorted(rows, "right")
        blocks: Array = self._table.take(rows >> self._bits)
        beyond = (rows >= self._ends.take(blocks)).nonzero()[0]
        blocks[beyond] = self._ends.searchsorted(rows[beyond], "right")
        return blocks
