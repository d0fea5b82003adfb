"""Stores the small fields of a row side by side in the block cache.

A shuffled read of 20 columns that lie apart misses the processor's cache 20 times a row.
"""

from collections.abc import Sequence

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field

_SMALL_BYTES = 8
_MIN_MEMBERS = 4
_TILE_BYTES = 2 << 20  # This many bytes of records stay in the processor's cache.


class PackedScalars:
    """Maps a row's fields to the `stored` ones, of which the last may be a record of scalars."""

    def __init__(self, fields: Sequence[Field]) -> None:
        small = {
            i: field
            for i, field in enumerate(fields)
            if not field.shape and 0 < field.nbytes <= _SMALL_BYTES and not field.dtype.hasobject
        }
        small = small if len(small) >= _MIN_MEMBERS else {}
        self._count = len(fields)
        self._apart = [i for i in range(len(fields)) if i not in small]
        self._packed = sorted(small, key=lambda i: -small[i].nbytes)  # This order needs no padding.
        self._record = np.dtype([(str(i), small[i].dtype) for i in self._packed], align=True)
        self._names = [(i, str(i)) for i in self._packed]
        self.is_used = bool(small)
        self.stored = [fields[i] for i in self._apart]
        if small:
            self.stored.append(Field((self._record.itemsize,), np.uint8))

    def views(self, stored: list[Array]) -> list[Array]:
        """An array for each field, which shares its memory with the arrays of `stored`."""
        if not self.is_used:
            return stored
        arrays = dict(zip(self._apart, stored, strict=False))
        records = stored[-1].view(self._record)[:, 0]
        arrays.update((i, records[name]) for i, name in self._names)
        return [arrays[i] for i in range(self._count)]

    def destinations(self, outs: Sequence[Array]) -> list[Array]:
        """The arrays that the stored fields are read into, on their way to `outs`."""
        records = np.empty((len(outs[0]), self._record.itemsize), np.uint8)
        return [*(outs[i] for i in self._apart), records]

    def unpack(self, stored: list[Array], outs: Sequence[Array]) -> None:
        """Copy the packed fields from `destinations(outs)` to `outs`."""
        records = stored[-1].view(self._record)[:, 0]
        step = max(1024, _TILE_BYTES // self._record.itemsize)
        for first in range(0, len(records), step):
            tile = slice(first, first + step)
            part = records[tile]
            for i, name in self._names:
                outs[i][tile] = part[name]
