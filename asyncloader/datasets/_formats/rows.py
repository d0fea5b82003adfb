"""Columns of rows that come from files, and the dataset that is made of such columns."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from asyncloader._util import dtypes, trees
from asyncloader._util.columns import ArrayColumn, Column, arrays_of, by_part
from asyncloader._util.dtypes import Array, DType, native
from asyncloader._util.layout import Field
from asyncloader._util.progress import Progress
from asyncloader.datasets._io.file import File, first_remote
from asyncloader.datasets._protocol import RowDataset
from asyncloader.errors import DataError

_T = TypeVar("_T")


class ColumnDataset(RowDataset):
    """A dataset whose samples take one row from each `Column` of a tree."""

    _al_one_by_one = True

    def __init__(self, tree: Any) -> None:
        self._al_columns: list[Column] = trees.flatten(tree)[0]
        super().__init__(self._al_columns[0].length, trees.map_leaves(lambda c: c.field, tree))
        self._al_in_memory = all(column.in_memory for column in self._al_columns)
        self._al_tensors = [column.tensor for column in self._al_columns]
        # A batch is read into arrays or into tensors, but never into some of each.
        self._al_mixed = len(set(self._al_tensors)) > 1
        # Single rows come straight from the columns, unless they need converting.
        self._al_direct = type(self).read_rows is ColumnDataset.read_rows and not any(
            column.field.dtype.kind in "SUT" for column in self._al_columns
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_al_columns" not in state and "_table" in state:  # The first release pickled it.
            ColumnDataset.__init__(self, vars(self).pop("_table"))

    def read_rows(self, indices: Array, out: Any) -> None:
        for column, array in zip(self._al_columns, self._al_fields.flatten(out), strict=True):
            column.read_into(indices, array)

    def locate(self, index: int) -> str | None:
        return self._al_columns[0].locate(index)

    @property
    def _al_file_starts(self) -> list[int]:
        first = self._al_columns[0]
        return first._starts if isinstance(first, ConcatColumn) else [0]

    def release(self) -> None:
        for column in self._al_columns:
            column.release()

    def _al_readers(self, plain: bool) -> Any:
        readers = super()._al_readers(plain)
        changes: dict[str, Any] = {"tensors": all(self._al_tensors)}
        if type(self).read_rows is not ColumnDataset.read_rows:
            changes.update(in_memory=False)  # A subclass's code might block the event loop.
        elif readers.read_into is not None:
            # Our own code needs no check of `out`.
            changes.update(read_into=self.read_rows, arrays=arrays_of(self._al_columns))
        if self._al_mixed:
            changes.update(read_into=None, schema=None, rowwise=False, in_memory=False, arrays=())
        return dataclasses.replace(readers, **changes)

    def _al_batch(self, indices: Array) -> Any:
        pairs = zip(self._al_read(indices), self._al_tensors, strict=True)
        leaves = [dtypes.to_tensor(a) if tensor else self._al_batched(a) for a, tensor in pairs]
        return self._al_fields.build(leaves)

    def _al_sample(self, index: int) -> Any:
        if self._al_direct:
            return self._al_fields.build([column.row(index) for column in self._al_columns])
        pairs = zip(self._al_read(np.array([index])), self._al_tensors, strict=True)
        leaves = [dtypes.to_tensor(a[0, ...]) if t else self._al_split(a)[0] for a, t in pairs]
        return self._al_fields.build(leaves)


def dense_strides(shape: Sequence[int], itemsize: int, *, fortran: bool = False) -> tuple[int, ...]:
    """The strides of an array with no gaps."""
    sizes = shape[:-1] if fortran else shape[:0:-1]
    steps = list(itertools.accumulate(sizes, lambda step, size: step * size, initial=itemsize))
    return tuple(steps if fortran else steps[::-1])[: len(shape)]


def map_files(function: Callable[[File], _T], files: Sequence[File]) -> list[_T]:
    """Call `function` on each file, concurrently if some are remote. No connection stays open."""
    remote = first_remote(files)

    def call(file: File) -> _T:
        bar.advance(file.path, 0)
        result = function(file)
        bar.advance(file.path)
        return result

    try:
        with Progress("Opening", len(files)) as bar:
            return list(map(call, files)) if remote is None else remote._map(call, files)
    finally:
        if remote is not None:
            remote.release()


class FileRows(Column):
    """An array at `offset` in a file. The caller has checked that it lies within the file.

    `strides` allow Fortran order, the fields of records, and rows that overlap. This takes the
    steps of `File.gather` one by one, so that `ConcatColumn` can advise all its files first.
    """

    def __init__(
        self,
        file: File,
        offset: int,
        shape: Sequence[int],
        dtype: DType,
        strides: Sequence[int] | None = None,
    ) -> None:
        self.length = shape[0]
        self.field = Field(shape[1:], native(dtype))
        self.file, self._offset, self._is_swapped = file, offset, not dtype.isnative
        dense = dense_strides(shape, dtype.itemsize)
        self._stride, *inner = dense if strides is None else strides
        self._inner = None if tuple(inner) == dense[1:] else tuple(inner)

    def read_into(self, indices: Array, out: Array) -> None:
        if len(indices) > 1 and self.is_cold(indices):
            self.advise(indices)
        self.copy(indices, out)

    def is_cold(self, indices: Array) -> bool:
        """Whether these rows are probably not in the page cache."""
        if self._inner is not None or self.field.nbytes == 0:
            return False
        end = self._offset + indices.item(-1) * self._stride + self.field.nbytes
        return self.file._is_cold(end - 1)

    def advise(self, indices: Array) -> None:
        """Have the kernel start to read these rows."""
        if self._inner is None:
            self.file._advise(indices, self._offset, self._stride, self.field.nbytes)

    def copy(self, indices: Array, out: Array) -> None:
        """Fill `out` without advising the kernel."""
        if out.nbytes:
            self.file._copy_rows(indices, out, self._offset, self.length, self._stride, self._inner)
            if self._is_swapped:
                out.byteswap(inplace=True)

    def locate(self, index: int) -> str:
        return self.file.path

    def release(self) -> None:
        self.file.release()


class LoadedRows(ArrayColumn):
    """An array at `offset` in `data`, which was read from the file at `path` into memory."""

    def __init__(
        self,
        path: str,
        data: Any,
        offset: int,
        shape: Sequence[int],
        dtype: DType,
        strides: Sequence[int] | None = None,
    ) -> None:
        super().__init__(np.ndarray(shape, dtype, data, offset if all(shape) else 0, strides))
        self._arguments = path, data, offset, shape, dtype, strides

    @classmethod
    def from_array(cls, path: str, array: Array) -> "LoadedRows":
        return cls(path, np.ascontiguousarray(array), 0, array.shape, array.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments  # A pickled view would repeat rows that overlap.

    def locate(self, index: int) -> str:
        return self._arguments[0]


def check_joinable(what: str, shards: Iterable[tuple[str, Field]]) -> None:
    """Raise unless one dtype holds the rows of all shards exactly. Each comes with its path."""
    paths: dict[Field, str] = {}
    for path, field in shards:
        paths.setdefault(field, path)
    for one, other in itertools.combinations(paths, 2):
        if one.shape != other.shape or not _promotes_exactly(one.dtype, other.dtype):
            raise DataError(
                f"{what} are {one!r} in {paths[one]!r} but {other!r} in {paths[other]!r}. "
                "To mix them, join a dataset for each file with Concat."
            )


def _promotes_exactly(one: DType, other: DType) -> bool:
    if one.shape or other.shape:
        return one.shape == other.shape and _promotes_exactly(one.base, other.base)
    if one.names or other.names:
        return one.names == other.names and all(
            _promotes_exactly(one[name], other[name]) for name in one.names or ()
        )
    if {one.kind, other.kind} <= set("iufc"):  # No float holds every integer of 64 bits.
        is_wide = any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in (one, other))
        return not is_wide or np.promote_types(one, other).kind in "iu"
    return one == other or (one.kind == other.kind and one.kind in "SU")


def concatenate(parts: Sequence[Column]) -> Column:
    return parts[0] if len(parts) == 1 else ConcatColumn(parts)


class ConcatColumn(Column):
    """The rows of several columns in turn. They have passed `check_joinable`."""

    def __init__(self, parts: Sequence[Column]) -> None:
        self._parts = parts
        *self._starts, self.length = 0, *itertools.accumulate(part.length for part in parts)
        self._offsets = np.array(self._starts, np.int64)
        stored = dict.fromkeys(part.field.dtype for part in parts)
        self.field = Field(parts[0].field.shape, functools.reduce(np.promote_types, stored))
        self.in_memory = all(part.in_memory for part in parts)
        self._remote = first_remote(part.file for part in parts if isinstance(part, FileRows))

    def read_into(self, indices: Array, out: Array) -> None:
        groups = [(self._parts[n], at, rows) for n, at, rows in by_part(self._offsets, indices)]
        if self._remote is not None:
            # Only this thread writes `out`, since the others may outlive a failed call.
            pieces = self._remote._map(lambda group: group[0].read(group[2]), groups)
            for (_, places, _), piece in zip(groups, pieces, strict=True):
                out[places] = piece
            return
        on_disk = [(part, rows) for part, _, rows in groups if isinstance(part, FileRows)]
        probed = on_disk[:: len(on_disk) // 2 or 1] if len(indices) > 1 else []
        if any(part.is_cold(rows) for part, rows in probed):
            for file_rows, rows in on_disk:
                file_rows.advise(rows)
        for part, places, rows in groups:
            read = part.copy if isinstance(part, FileRows) else part.read_into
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
        return part.row(local) if part.field == self.field else super().row(index)

    def locate(self, index: int) -> str | None:
        part, local = self._find(index)
        return part.locate(local)

    def release(self) -> None:
        for part in self._parts:
            part.release()
