"""Arrays in memory."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncloader._util import dtypes, trees
from asyncloader._util.dtypes import Array
from asyncloader.datasets._columns import ArrayColumn, Column, is_dense
from asyncloader.datasets._protocol import RowDataset
from asyncloader.datasets._readers import Readers
from asyncloader.errors import DataError, OptionError, OptionTypeError


class ColumnDataset(RowDataset):
    """A dataset whose samples take one row from each `Column` of a tree."""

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

    def read_rows(self, indices: Array, out: Any) -> None:
        for column, array in zip(self._al_columns, self._al_fields.flatten(out), strict=True):
            column.read_into(indices, array)

    def locate(self, index: int) -> str | None:
        return self._al_columns[0].locate(index)

    def release(self) -> None:
        for column in self._al_columns:
            column.release()

    def _al_readers(self, plain: bool) -> Readers:
        changes: dict[str, Any] = {"get_items": None, "tensors": all(self._al_tensors)}
        if self._al_mixed:
            changes.update(read_into=None, schema=None, rowwise=False, in_memory=False)
        if type(self).read_rows is not ColumnDataset.read_rows:
            changes.update(in_memory=False)  # A subclass's code might block the event loop.
        return dataclasses.replace(super()._al_readers(plain), **changes)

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


class ArrayDataset(ColumnDataset):
    """Rows of arrays or CPU tensors of one length, which are used without being copied.

    `ArrayDataset(x, y)` gives tuples, also for a single array, and `ArrayDataset(x=x, y=y)` dicts.
    Tensors stay tensors. Columns of text or of other objects come as lists in a batch.
    """

    def __init__(self, /, *arrays: Any, **named: Any) -> None:
        if arrays and named:
            raise OptionError("Give ArrayDataset its arrays all by position or all by name.")
        if not arrays and not named:
            raise OptionError("ArrayDataset needs at least one array.")
        sources: dict[Any, Any] = dict(named.items() or enumerate(arrays))
        names = [trees.field_name((key,)) for key in sources]
        columns = list(map(_column, names, sources.values()))
        for name, column in zip(names, columns, strict=True):
            if column.length != columns[0].length:
                raise DataError(
                    f"The arrays of an ArrayDataset must be of one length, but {names[0]} has "
                    f"{columns[0].length} rows and {name} has {column.length}."
                )
        super().__init__(dict(zip(named, columns, strict=True)) if named else tuple(columns))


def _column(name: str, source: Any) -> ArrayColumn:
    if isinstance(source, Mapping):
        raise OptionTypeError(f"In ArrayDataset, {name} is a mapping. Use ArrayDataset(**columns).")
    if isinstance(source, np.ma.MaskedArray):
        raise OptionTypeError(
            f"In ArrayDataset, {name} is a masked array, and batches have no masks. "
            "Pass array.filled(value), and np.ma.getmaskarray(array) as a further field."
        )
    if dtypes.is_tensor(source):
        if not is_dense(source):
            raise OptionTypeError(
                f"In ArrayDataset, {name} must be a dense CPU tensor of a numeric dtype, not "
                f"{source.layout} {source.dtype} on {source.device}. Try .cpu() or .to_dense()."
            )
        array = source
    else:
        array = _from_list(source) if isinstance(source, list | tuple) else np.asarray(source)
    if array.ndim == 0:
        raise OptionTypeError(
            f"In ArrayDataset, {name} ({type(source).__name__}) has no first axis of samples."
        )
    return ArrayColumn(array)


def _from_list(values: Any) -> Array:
    """Numbers become an array. Text, ragged rows and the rest stay the objects that they are."""
    if not any(isinstance(value, str | bytes) or dtypes.is_tensor(value) for value in values):
        try:
            array = np.asarray(values)
        except ValueError:
            pass
        else:
            if dtypes.category(array.dtype) != "other":
                return array
    return np.fromiter(values, object, len(values))
