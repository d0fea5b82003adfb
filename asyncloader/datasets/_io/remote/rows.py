"""Rows of an array that lies uncompressed in an object, or in several."""

import itertools
from collections.abc import Sequence

import numpy as np

from asyncloader._util.dtypes import Array, DType
from asyncloader._util.layout import Field
from asyncloader.datasets._columns import Column, native
from asyncloader.datasets._combine import by_part
from asyncloader.datasets._io._file import File
from asyncloader.datasets._io.remote.store import Store
from asyncloader.datasets._rows import ConcatColumn, strides_of


class RemoteRows(Column):
    """`FileRows` by ranged reads: a range for each row, or for each element of a scattered row."""

    def __init__(
        self, file: File, offset: int, shape: Sequence[int], dtype: DType, strides: Sequence[int]
    ) -> None:
        self.length = shape[0]
        self.field = Field(shape[1:], native(dtype))
        self._file, self._offset, self._stored = file, offset, dtype
        self._step, *self._inner = strides
        self._rows_are_whole = tuple(self._inner) == strides_of(shape[1:], dtype.itemsize)

    def read_into(self, indices: Array, out: Array) -> None:
        if out.nbytes == 0:
            return
        starts, length = indices * self._step + self._offset, self.field.nbytes
        if not self._rows_are_whole:
            length = self._stored.itemsize
            for size, stride in zip(self.field.shape, self._inner, strict=True):
                starts = np.add.outer(starts, np.arange(size) * stride)
        pieces = self._file.read_ranges(
            starts.ravel().tolist(), itertools.repeat(length, starts.size)
        )
        out[...] = np.frombuffer(b"".join(pieces), self._stored).reshape(out.shape)

    def locate(self, index: int) -> str:
        return self._file.path

    def release(self) -> None:
        self._file.release()


class RemoteStacked(ConcatColumn):
    """`ConcatColumn`, with the files of a batch read at the same time."""

    def __init__(self, parts: Sequence[Column], store: Store) -> None:
        super().__init__(parts)
        self._store = store

    def read_into(self, indices: Array, out: Array) -> None:
        groups = list(by_part(self._offsets, indices))
        # Only this thread writes `out`: after a failure the others may outlive the call.
        pieces = self._store.each_file(lambda g: self._parts[g[0]].read(g[2]), groups)
        for (_, places, _), piece in zip(groups, pieces, strict=True):
            out[places] = piece
