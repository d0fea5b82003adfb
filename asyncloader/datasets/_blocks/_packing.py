"""Stores the small fields of a row side by side in the block cache.

A shuffled read of 20 columns that lie apart misses the processor's cache 20 times a row.
"""

from collections.abc import Callable, Sequence

import numpy as np

from asyncloader._util.dtypes import Array, DType
from asyncloader._util.layout import Field

_SIZES = (8, 4, 2, 1)  # In this order, the fields of a record need no padding between them.
_MIN_MEMBERS = 4
_LINE_BYTES = 64  # This is a line of the processor's cache.
_TILE_BYTES = 2 << 20  # This many bytes of records stay in the processor's cache.
_STAGED_BYTES = 16 << 20  # A larger block is written into its records, to save memory.


class PackedScalars:
    """Maps a row's fields to the `stored` ones, of which the last may be a record of scalars."""

    def __init__(self, fields: Sequence[Field]) -> None:
        small = [
            i
            for i, field in enumerate(fields)
            if not field.shape and field.nbytes in _SIZES and not field.dtype.hasobject
        ]
        small = small if len(small) >= _MIN_MEMBERS else []
        self._dtypes = [field.dtype for field in fields]
        self._apart = sorted(set(range(len(fields))).difference(small))
        # For each size: a dtype of it, its bytes in a record, and the fields that have it.
        self._groups: list[tuple[DType, slice, list[int]]] = []
        used = 0
        for size in _SIZES:
            if members := [i for i in small if fields[i].nbytes == size]:
                span = slice(used, used := used + size * len(members))
                self._groups.append((np.dtype(f"u{size}"), span, members))
        self.is_used = bool(small)
        self.stored = [fields[i] for i in self._apart]
        if small:
            padding = -used % self._groups[0][0].itemsize
            self.stored.append(Field((used + padding,), np.uint8))

    def fill(self, blocks: list[list[Array]], load: Callable[[list[list[Array]]], None]) -> None:
        """Fill the stored arrays of each block. `load` fills its array for each field.

        Interleaving whole columns in one call is twice as fast as writing them one by one.
        """
        outs, staged = [], []
        for *apart, records in blocks:
            arrays = dict(zip(self._apart, apart, strict=True))
            for dtype, span, members in self._groups:
                columns = target = records[:, span].view(dtype).T
                if len(members) > 1 and records.nbytes <= _STAGED_BYTES:
                    staged.append((target, columns := _staging(len(members), len(records), dtype)))
                for i, column in zip(members, columns, strict=True):
                    arrays[i] = column.view(self._dtypes[i])
            outs.append([arrays[i] for i in range(len(arrays))])
        load(outs)
        for target, columns in staged:
            target[...] = columns

    def destinations(self, outs: Sequence[Array]) -> list[Array]:
        """The arrays that the stored fields are read into, on their way to `outs`."""
        records = np.empty((len(outs[0]), *self.stored[-1].shape), np.uint8)
        return [*(outs[i] for i in self._apart), records]

    def unpack(self, stored: list[Array], outs: Sequence[Array]) -> None:
        """Copy the packed fields from `destinations(outs)` to `outs`."""
        step = max(1024, _TILE_BYTES // stored[-1].shape[1])
        for first in range(0, len(stored[-1]), step):
            tile = slice(first, first + step)
            for dtype, span, members in self._groups:
                for i, column in zip(members, stored[-1][tile, span].view(dtype).T, strict=True):
                    outs[i][tile] = column.view(self._dtypes[i])


def _staging(count: int, rows: int, dtype: DType) -> Array:
    """Columns that lie an odd number of lines apart, or they would evict each other."""
    lines = -(-rows * dtype.itemsize // _LINE_BYTES) | 1
    return np.empty((count, lines * _LINE_BYTES // dtype.itemsize), dtype)[:, :rows]
