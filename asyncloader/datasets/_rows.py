"""Rows of an array that lies uncompressed in a file, or in several."""

import bisect
import itertools
import os
from collections.abc import Sequence

import numpy as np

from asyncloader._util.dtypes import Array, DType
from asyncloader._util.layout import Field
from asyncloader.datasets._columns import ArrayColumn, Column, native
from asyncloader.datasets._combine import by_part
from asyncloader.datasets._io import _readahead
from asyncloader.datasets._io._handles import DataFile, Handle
from asyncloader.errors import DataError

_MAP_ABOVE = 2  # rows in one read; for fewer, mapping the file costs more than it saves


def strides_of(shape: Sequence[int], itemsize: int, *, fortran: bool = False) -> tuple[int, ...]:
    """The strides of an array with no gaps."""
    sizes = shape[:-1] if fortran else shape[:0:-1]
    steps = list(itertools.accumulate(sizes, lambda step, size: step * size, initial=itemsize))
    return tuple(steps if fortran else steps[::-1])[: len(shape)]


class FileRows(Column):
    """An array at `offset` in a file. `strides` allow Fortran order, records and overlapping rows.

    A batch is one gather from a memory map, during which the GIL is released. The caller has
    checked that the array lies within the file.
    """

    def __init__(
        self,
        file: DataFile,
        offset: int,
        shape: Sequence[int],
        dtype: DType,
        strides: Sequence[int] | None = None,
    ) -> None:
        self.length = shape[0]
        self.field = Field(shape[1:], native(dtype))
        self._file, self._offset, self._shape, self._stored = file, offset, tuple(shape), dtype
        dense = strides_of(shape, dtype.itemsize)
        self._strides = dense if strides is None else tuple(strides)
        self._rows_are_whole = self._strides[1:] == dense[1:]
        self._is_dense = self._strides == dense
        self._ahead = _readahead.ReadAhead()

    def read_into(self, indices: Array, out: Array) -> None:
        if len(indices) > 1 and self.is_cold(indices):
            self.advise(indices)
        self.gather(indices, out)

    def is_cold(self, indices: Array) -> bool:
        """Whether these rows are probably not in the page cache."""
        if not self._rows_are_whole or self.field.nbytes == 0:
            return False
        end = self._offset + indices.item(-1) * self._strides[0] + self.field.nbytes
        handle = self._file.handle()
        return self._ahead.is_cold(handle.fd, end - 1)

    def advise(self, indices: Array) -> None:
        """Have the kernel start on these rows."""
        handle = self._file.handle()
        if len(indices) > _MAP_ABOVE and self._ahead.start_bulk(self._file, handle):
            return
        if self._rows_are_whole:
            starts = indices * self._strides[0] + self._offset
            _readahead.advise(handle.fd, starts, self.field.nbytes)

    def gather(self, indices: Array, out: Array) -> None:
        """`read_into` without advice."""
        if out.nbytes == 0:
            return
        file = self._file
        handle = file.handle()
        if self._rows_are_whole and len(indices) <= _MAP_ABOVE:
            self._read(handle, indices, out)
        else:
            file.verify(handle)  # touching a map beyond the file's end is a SIGBUS
            faults = _readahead.major_faults()
            self._take(handle, indices, out)
            if _readahead.major_faults() > faults:
                self._ahead.missed()
        file.verify(handle)

    def _read(self, handle: Handle, indices: Array, out: Array) -> None:
        for index, row in zip(indices.tolist(), _bytes_of(out), strict=True):
            start, done = self._offset + index * self._strides[0], 0
            while done < len(row):
                count = os.preadv(handle.fd, [row[done:].data], start + done)
                if count == 0:
                    self._file.verify(handle)
                    raise DataError(f"{self._file.path!r} ends inside row {index}.")
                done += count
        self._swap(out)

    def _take(self, handle: Handle, indices: Array, out: Array) -> None:
        memory = self._file.mapped(handle)
        if self._is_dense:
            # As bytes, because `take` would copy a whole array that is unaligned or swapped.
            rows: Array = np.ndarray((self.length, self.field.nbytes), "u1", memory, self._offset)
            rows.take(indices, 0, _bytes_of(out), "clip")
            self._swap(out)
        else:
            rows = np.ndarray(self._shape, self._stored, memory, self._offset, self._strides)
            out[...] = rows[indices]

    def _swap(self, out: Array) -> None:
        if not self._stored.isnative:
            out.byteswap(inplace=True)

    def locate(self, index: int) -> str:
        return self._file.path

    def release(self) -> None:
        self._file.release()


def _bytes_of(out: Array) -> Array:
    return out.reshape(len(out), -1).view(np.uint8)


class LoadedRows(ArrayColumn):
    """An array that was read from a file into memory."""

    def __init__(self, array: Array, path: str) -> None:
        super().__init__(array)
        self._path = path

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.array, self._path)

    def locate(self, index: int) -> str:
        return self._path


class ConcatColumn(Column):
    """The rows of several columns in turn. They have one shape, and one dtype unless it is text."""

    def __init__(self, parts: Sequence[Column]) -> None:
        self._parts = parts
        *self._starts, self.length = 0, *itertools.accumulate(part.length for part in parts)
        self._offsets = np.array(self._starts, np.int64)
        self.field = max((part.field for part in parts), key=lambda field: field.nbytes)
        self.in_memory = all(part.in_memory for part in parts)

    def read_into(self, indices: Array, out: Array) -> None:
        groups = [(self._parts[n], at, rows) for n, at, rows in by_part(self._offsets, indices)]
        on_disk = [(part, rows) for part, _, rows in groups if isinstance(part, FileRows)]
        probed = on_disk[:: len(on_disk) // 2 or 1] if len(indices) > 1 else []
        if any(part.is_cold(rows) for part, rows in probed):
            for file_rows, rows in on_disk:
                file_rows.advise(rows)
        for part, places, rows in groups:
            read = part.gather if isinstance(part, FileRows) else part.read_into
            first, last = places.item(0), places.item(-1)
            if last - first == len(places) - 1 and part.field == self.field:
                read(rows, out[first : last + 1])
            else:
                piece = np.empty((len(rows), *part.field.shape), part.field.dtype)
                read(rows, piece)
                out[places] = piece

    def _find(self, index: int) -> tuple[Column, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._parts[number], index - self._starts[number]

    def row(self, index: int) -> object:
        part, local = self._find(index)
        return part.row(local)

    def locate(self, index: int) -> str | None:
        part, local = self._find(index)
        return part.locate(local)

    def release(self) -> None:
        for part in self._parts:
            part.release()
