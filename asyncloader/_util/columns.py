"""Samples made of one row from each of several columns, in memory or on disk."""

import itertools
import mmap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncloader._kernels.gather import catch_bus_errors, take
from asyncloader._util import dtypes
from asyncloader._util.dtypes import Array, native
from asyncloader._util.layout import Field
from asyncloader.errors import DataError, OptionError


def is_dense(tensor: Any) -> bool:
    """Whether NumPy can view this torch tensor."""
    try:
        dtypes.parse(tensor.dtype)
    except OptionError:
        return False
    return dtypes.is_host_tensor(tensor)


def by_part(starts: Array, indices: Array) -> list[tuple[int, Array, Array]]:
    """For each part that the indices touch: its number, their places and its own indices."""
    owners = starts.searchsorted(indices, "right") - 1
    order = owners.argsort(kind="stable")
    owners = owners[order]
    local = indices[order] - starts[owners]
    cuts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(order)]
    return [
        (int(owners[first]), order[first:last], local[first:last])
        for first, last in itertools.pairwise(cuts)
        if last > first
    ]


class Column(ABC):
    """Rows of one shape and dtype. Indices are trusted to be in range."""

    field: Field  # It describes one row, in native byte order.
    length: int
    in_memory = False
    tensor = False  # Its rows are handed out as torch tensors.

    @abstractmethod
    def read_into(self, indices: Array, out: Array) -> None:
        """Fill `out`, which is C-contiguous."""

    def read(self, indices: Array) -> Array:
        out = np.empty((len(indices), *self.field.shape), self.field.dtype)
        self.read_into(indices, out)
        return out

    def row(self, index: int) -> Any:
        """One row, which the caller may change."""
        return self.read(np.array([index]))[0]

    def locate(self, index: int) -> str | None:
        return None

    def release(self) -> None:  # noqa: B027
        """Let go of open files."""


class ArrayColumn(Column):
    """The rows of an array or a dense CPU tensor, which is never copied whole."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.tensor = dtypes.is_tensor(source)
        array = dtypes.from_tensor(source) if self.tensor else np.asarray(source)
        self.array = array
        self.length = len(array)
        self.field = Field(array.shape[1:], native(array.dtype))
        self.in_memory = not _is_mapped(array)
        if not self.in_memory:
            catch_bus_errors()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source,)

    def read_into(self, indices: Array, out: Array) -> None:
        try:
            take(self.array, indices, out)
        except EOFError:
            raise DataError(
                "The file behind a mapped array was shortened, or its disk failed."
            ) from None

    def row(self, index: int) -> Any:
        if not self.in_memory:  # Only a gather survives a file that has become too short.
            rows = self.read(np.array([index]))
            return dtypes.to_tensor(rows[0, ...]) if self.tensor else rows[0]
        if self.tensor:
            return dtypes.to_tensor(self.array[index, ...].copy())
        if self.field.shape:
            return self.array[index].astype(self.field.dtype, order="C")
        return self.array[index]


def arrays_of(columns: Sequence[Column]) -> list[Array]:
    """The columns as arrays in RAM that hold their rows as they are read, or else nothing."""
    arrays = [c.array for c in columns if isinstance(c, ArrayColumn) and c.in_memory]
    return arrays if len(arrays) == len(columns) and all(a.dtype.isnative for a in arrays) else []


def _is_mapped(array: Any) -> bool:
    while array is not None and not isinstance(array, mmap.mmap):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array is not None
