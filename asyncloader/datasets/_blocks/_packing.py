"""Keeping the small fields of a row side by side.

A shuffled read of 20 columns that lie apart misses the processor's cache 20 times a row.
"""

from collections.abc import Sequence

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._blocks._cache import BlockCache

_SMALL_BYTES = 8
_MIN_MEMBERS = 4
_TILE_BYTES = 2 << 20  # of packed rows that are worked on together, field by field


class PackedScalars:
    """Maps a row's fields to those that a block cache holds, of which the last may be a pack."""

    def __init__(self, fields: Sequence[Field | None]) -> None:
        small = {
            i: f for i, f in enumerate(fields) if f and not f.shape and f.nbytes <= _SMALL_BYTES
        }
        small = small if len(small) >= _MIN_MEMBERS else {}
        self._count = len(fields)
        self._apart = [i for i in range(len(fields)) if i not in small]
        self._packed = sorted(small, key=lambda i: -small[i].nbytes)  # which aligns them
        self._record = np.dtype([(str(i), small[i].dtype) for i in self._packed], align=True)
        self.stored = [fields[i] for i in self._apart]
        if small:
            self.stored.append(Field((self._record.itemsize,), np.uint8))

    def tiles(self, rows: int) -> list[slice]:
        """Runs of rows whose packs stay in the processor's cache."""
        step = max(1024, _TILE_BYTES // self._record.itemsize) if self._packed else rows
        return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]

    def views(self, stored: Sequence[Array]) -> list[Array]:
        """An array for each field, over an array for each of `stored`."""
        arrays = dict(zip(self._apart, stored, strict=False))
        if self._packed:
            records = stored[-1].view(self._record)[:, 0]
            arrays.update((i, records[str(i)]) for i in self._packed)
        return [arrays[i] for i in range(self._count)]

    def read_into(self, cache: BlockCache, indices: Array, outs: Sequence[Array]) -> None:
        """Fill an array for each field from a cache of `stored`."""
        if not self._packed:
            cache.read_into(indices, outs)
            return
        packs = np.empty((len(indices), self._record.itemsize), np.uint8)
        stored = [*(outs[i] for i in self._apart), packs]
        cache.read_into(indices, stored)
        views = self.views(stored)
        for tile in self.tiles(len(indices)):
            for i in self._packed:
                outs[i][tile] = views[i][tile]
