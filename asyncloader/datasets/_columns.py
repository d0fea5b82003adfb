"""Samples made of one row from each of several columns, in memory or on disk."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from threading import Thread
from typing import Any

import numpy as np

from asyncloader._util import dtypes, trees
from asyncloader._util.dtypes import Array, DType
from asyncloader._util.layout import Field
from asyncloader.errors import OptionError


def native(dtype: DType) -> DType:
    """The same type in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_dense(tensor: Any) -> bool:
    """Whether NumPy can view this torch tensor."""
    try:
        dtypes.parse(tensor.dtype)
    except OptionError:
        return False
    is_strided = str(tensor.layout) == "torch.strided" and not tensor.is_nested
    return is_strided and tensor.device.type == "cpu"


class Column(ABC):
    """Rows of one shape and dtype. Indices are trusted to be in range."""

    field: Field  # of one row, in native byte order
    length: int
    in_memory = False
    tensor = False  # its rows are handed out as torch tensors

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
        # `take` would first make a contiguous, aligned copy of any other array.
        self.takes = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source,)

    def read_into(self, indices: Array, out: Array) -> None:
        if self.takes:
            self.array.take(indices, 0, out, "clip")  # the default mode buffers `out`
        else:
            out[...] = self.array[indices]

    def row(self, index: int) -> Any:
        if self.tensor:
            return dtypes.to_tensor(self.array[index, ...].copy())
        if self.field.shape:
            return self.array[index].astype(self.field.dtype, order="C")
        return self.array[index]


def _is_mapped(array: Any) -> bool:
    while array is not None and not isinstance(array, mmap.mmap):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array is not None


class Table:
    """Columns of one length, as the leaves of a sample. Text comes as `str`, `bytes` and lists."""

    def __init__(self, structure: trees.Structure, columns: Sequence[Column]) -> None:
        self.columns = list(columns)
        self.length = self.columns[0].length
        self.schema = structure.build(column.field for column in columns)
        self._shape = structure.build(range(len(columns)))
        self._structure = structure
        self._text = [column.field.dtype.kind in "SUT" for column in columns]
        self._numeric = [dtypes.category(column.field.dtype) != "other" for column in columns]
        self.fills_slabs = all(self._numeric) and len({column.tensor for column in columns}) == 1
        # What a batch of other objects looks like is for the loader's collate step to say.
        self.collates = all(map(max, self._text, self._numeric))
        self._readers = [
            _text_reader(column) if text else column.row
            for column, text in zip(columns, self._text, strict=True)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return _table, (self._shape, self.columns)

    def reader(self) -> Callable[[Array, Any], None]:
        """The `read_into` of these columns, with as few Python steps as their kinds allow."""
        structure, columns = self._structure, self.columns
        if structure.kind is None:
            return columns[0].read_into
        if any(child.kind is not None for child in structure.children):

            def read_nested(indices: Array, out: Any) -> None:
                for column, leaf in zip(columns, trees.flatten(out)[0], strict=True):
                    column.read_into(indices, leaf)

            return read_nested
        keyed = list(zip(structure.keys, columns, strict=True))
        takes = [(key, c.array.take) for key, c in keyed if isinstance(c, ArrayColumn) and c.takes]
        others = [(key, c.read_into) for key, c in keyed if key not in dict(takes)]

        def read_into(indices: Array, out: Any) -> None:
            for key, take in takes:
                take(indices, 0, out[key], "clip")
            for key, read in others:
                read(indices, out[key])

        return read_into

    def batch(self, indices: Array) -> Any:
        leaves = []
        for column, numeric in zip(self.columns, self._numeric, strict=True):
            rows = column.read(indices)
            if column.tensor:
                leaves.append(dtypes.to_tensor(rows))
            else:
                leaves.append(rows if numeric else rows.tolist())
        return self._structure.build(leaves)

    def row(self, index: int) -> Any:
        leaves = [read(index) for read in self._readers]
        return tuple(leaves) if type(self._shape) is tuple else self._structure.build(leaves)

    def locate(self, index: int) -> str | None:
        return self.columns[0].locate(index)

    def release(self) -> list[Thread]:
        for column in self.columns:
            column.release()
        return []


def _table(shape: Any, columns: list[Column]) -> Table:
    return Table(trees.flatten(shape)[1], columns)


def _text_reader(column: Column) -> Callable[[int], Any]:
    return lambda index: column.read(np.array([index])).tolist()[0]
