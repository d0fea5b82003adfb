"""Arrow columns as the arrays and objects that samples hold."""

import functools
import itertools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._formats.tables.arrow import (
    EXACT,
    axes_of,
    dtype_of,
    is_list,
    is_number,
    plain,
    tensor_of,
)
from asyncloader.errors import OptionError

_FILL_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


class NullFound(Exception):
    """A null stands among integers that were not made floats. The argument is its row."""


class InexactInteger(Exception):
    """An integer that is to become a float is too large for one."""


class Converter:
    """Turns one column's Arrow arrays into a block's rows, and those into what users get."""

    def __init__(self, name: str, kind: Any, fill_null: Any) -> None:
        if kind == pa.null() and isinstance(fill_null, Mapping):  # Only the fill shows a type.
            kind = _FILL_TYPES.get(type(fill_null.get(name)), kind)
        self.name, self._kind = name, plain(kind)
        self._ragged = is_list(self._kind)
        shape, leaf = [], self._kind.value_type if self._ragged else self._kind
        while pa.types.is_fixed_size_list(leaf):
            shape.append(leaf.list_size)
            leaf = leaf.value_type
        self._axes = list(range(len(shape)))
        if (tensor := tensor_of(kind)) is not None:
            shape, self._axes = tensor.shape, axes_of(tensor)
        self._shape = tuple(shape)
        self._dtype = self.stored_dtype = dtype_of(leaf) if is_number(leaf) else None
        self.field: Field | None = None
        self.is_nested = self._kind.num_fields > 0
        self._with_dtypes = _dtype_keeper(self._kind) if self.is_nested else None
        self._fill = self._checked(fill_null)
        if isinstance(fill_null, Mapping) and fill_null.get(name, 0) is None:
            # It gives Python numbers and None.
            self._dtype, self.is_nested, self._with_dtypes = None, True, None
        if self._dtype is not None and not self._ragged:
            self.field = Field([shape[axis] for axis in self._axes], self._dtype)
            self.is_nested = False
        elif pa.types.is_timestamp(self._kind) or pa.types.is_duration(self._kind):
            letter = "M" if pa.types.is_timestamp(self._kind) else "m"
            self.field = Field((), f"{letter}8[{self._kind.unit}]")
        elif pa.types.is_date(self._kind):
            self.field = Field((), "M8[D]")
        self.is_numeric = self._dtype is not None and self.field is not None
        self.is_unfilled = self._dtype is not None and self._fill is None  # It has numbers, too.
        self.is_widened = False

    def make_room_for_nan(self) -> None:
        """Give integers and booleans as float64 from now on."""
        if self._dtype is not None and self._dtype.kind != "f":
            self._dtype, self.is_widened = np.dtype(np.float64), True
            self.field = self.field and Field(self.field.shape, self._dtype)

    def __repr__(self) -> str:
        return f"{self.name!r}: {self.field or self._kind}"

    def _checked(self, fill_null: Any) -> Any:
        by_name = isinstance(fill_null, Mapping)
        value = fill_null.get(self.name) if by_name else fill_null
        if value is None or (self._dtype is None and not by_name):
            return None
        if self._dtype is None:
            if type(value) is {pa.string(): str, pa.binary(): bytes}.get(self._kind):
                return value
        elif isinstance(value, numbers.Real | np.bool_):
            try:
                with np.errstate(over="raise", invalid="raise"):
                    held = self._dtype.type(value)
                if self._dtype.kind == "f" or held == value:
                    return held
            except (ValueError, ArithmeticError):
                pass
        raise OptionError(
            f"Column {self.name!r} holds {self._kind}, so its nulls cannot become {value!r}. "
            "Give fill_null a dict, with a value that fits each column that needs one."
        )

    def write(self, column: Any, out: Array) -> list[Array]:
        """Fill a block's rows from a chunked array, and return the rows that got NaN for a null.

        Raises `NullFound` and `InexactInteger`.
        """
        first, gaps = 0, []
        for chunk in column.chunks:
            rows = self._write(_unwrapped(chunk), out[first : first + len(chunk)])
            if rows is not None and len(rows):
                if self._dtype is not None and self._dtype.kind != "f":
                    raise NullFound(first + int(rows[0]))
                gaps.append(first + rows)
            first += len(chunk)
        return gaps

    def _write(self, chunk: Any, out: Array) -> Array | None:
        gaps = None
        if self.is_numeric and (chunk.null_count or chunk.type.num_fields or self.is_widened):
            out[...], gaps = self._numbers(chunk)
        elif self.field is not None:
            out[...] = chunk.to_numpy(zero_copy_only=False)
        elif self._dtype is not None:
            gaps = self._write_ragged(chunk, out)
        else:
            chunk.validate(full=True)
            # Nested values stay in Arrow's memory, and each read makes objects of its own.
            values = chunk if self.is_nested else chunk.to_pylist()
            out[...] = np.fromiter(values, object, len(out))
            if self._fill is not None:
                out[_nulls(chunk)] = self._fill
        return gaps

    def _write_ragged(self, chunk: Any, out: Array) -> Array | None:
        offsets = chunk.offsets.to_numpy()
        start, offsets = int(offsets[0]), offsets - offsets[0]
        values, gaps = self._numbers(chunk.values.slice(start, int(offsets[-1])))
        rows = (values[a:b] for a, b in itertools.pairwise(offsets.tolist()))
        out[...] = np.fromiter(rows, object, len(out))
        if chunk.null_count:
            out[_nulls(chunk)] = None
        return None if gaps is None else offsets.searchsorted(gaps, "right") - 1

    def _numbers(self, chunk: Any) -> tuple[Array, Array | None]:
        """Numbers, or lists of a fixed size of them, as one array. Also its rows with a gap."""
        rows, missing, gaps = len(chunk), None, None
        while True:
            chunk = _unwrapped(chunk)
            if chunk.null_count:
                nulls = _nulls(chunk)
                missing = nulls if missing is None else missing | nulls
            if not isinstance(chunk, pa.FixedSizeListArray):
                break
            size = chunk.type.list_size
            missing = None if missing is None else missing.repeat(size)
            chunk = chunk.values.slice(chunk.offset * size, len(chunk) * size)
        present = chunk if missing is None else chunk.filter(~missing)
        values: Array = present.to_numpy(zero_copy_only=False)
        if self.is_widened:
            if len(values) and max(-int(values.min()), int(values.max())) > EXACT:
                raise InexactInteger
            values = values.astype(self._dtype)
        if missing is not None:
            nan = np.nan if values.dtype.kind == "f" else 0
            whole = np.full(len(chunk), nan if self._fill is None else self._fill, values.dtype)
            whole[~missing], values = values, whole
            if self._fill is None:
                gaps = np.flatnonzero(missing.reshape(rows, -1).any(axis=1))
        axes = (axis + 1 for axis in self._axes)
        return values.reshape(rows, *self._shape).transpose(0, *axes), gaps

    def to_python(self, rows: Array, as_stored: bool) -> None:
        """Replace nested values from the cache with objects that the caller may change."""
        if self._dtype is not None:
            dtype = self.stored_dtype if as_stored else self._dtype
            values = [None if row is None else row.astype(dtype) for row in rows]
        else:
            values = [row.as_py() for row in rows]
            values = values if self._with_dtypes is None else list(map(self._with_dtypes, values))
        rows[...] = np.fromiter(values, object, len(rows))


def _dtype_keeper(kind: Any, in_list: bool = False) -> Callable[[Any], Any] | None:
    """A function that gives NumPy scalars where a value would otherwise collate to another dtype.

    It is None if there is no such place. What a list of structs or a map holds is never collated.
    """
    if is_number(kind):
        is_native = kind in (pa.bool_(), pa.int64(), pa.float64())
        return None if is_native else functools.partial(_scalar, dtype_of(kind).type)
    if is_list(kind) or isinstance(kind, pa.FixedSizeListType | pa.ListViewType):
        item = _dtype_keeper(kind.value_type, in_list=True)
        return item and functools.partial(_items, item)
    if not pa.types.is_struct(kind) or in_list:
        return None
    fields = {field.name: keeper for field in kind if (keeper := _dtype_keeper(field.type))}
    return functools.partial(_fields, fields) if fields else None


def _scalar(kind: Any, value: Any) -> Any:
    return None if value is None else kind(value)


def _items(keeper: Callable[[Any], Any], value: Any) -> Any:
    return value and list(map(keeper, value))


def _fields(keepers: dict[str, Callable[[Any], Any]], value: Any) -> Any:
    return value and value | {name: keeper(value[name]) for name, keeper in keepers.items()}


def _unwrapped(chunk: Any) -> Any:
    if isinstance(chunk, pa.ExtensionArray):
        chunk = chunk.storage
    return chunk.dictionary_decode() if isinstance(chunk, pa.DictionaryArray) else chunk


def _nulls(chunk: Any) -> Array:
    mask: Array = chunk.is_null().to_numpy(zero_copy_only=False)
    return mask
