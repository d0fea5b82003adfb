"""Arrays in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncloader._util import dtypes, trees
from asyncloader._util.columns import ArrayColumn, is_dense
from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats.rows import ColumnDataset
from asyncloader.errors import DataError, OptionError, OptionTypeError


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
