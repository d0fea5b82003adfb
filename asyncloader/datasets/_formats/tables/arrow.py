"""Arrow columns as the arrays and objects that samples hold."""

import itertools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.errors import OptionError, OptionTypeError

MAX_DEPTH = 30  # Values may nest this deep. A sample's own dict adds one level.


class NullFound(Exception):
    """A null stands where a number must. The argument is its row."""


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType) and not pa.types.is_map(kind)


def plain(kind: Any) -> Any:
    """The type without what only concerns storage, so that files of two writers compare equal."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return plain(kind.value_type)
    if is_list(kind):
        return pa.list_(plain(kind.value_type))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(plain(kind.value_type), kind.list_size)
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain(field.type)) for field in kind])
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    return pa.binary() if kind in (pa.large_binary(), pa.binary_view()) else kind


def stated_types(types: Any) -> dict[str, Any]:
    """The `types` option as Arrow types."""
    if types is None:
        return {}
    if not isinstance(types, Mapping) or not all(isinstance(name, str) for name in types):
        raise OptionTypeError(f"types must be a dict from column names to types, not {types!r}.")
    stated = {}
    for name, given in types.items():
        try:
            dtype = np.dtype(object if given is None else given)
        except (TypeError, ValueError):
            dtype = np.dtype(object)
        if dtype.kind not in "biuU" and dtype not in (np.float32, np.float64):
            raise OptionError(
                f"types[{name!r}] must be str, bool, an integer dtype, float32 or float64, "
                f"not {given!r}."
            )
        stated[name] = pa.from_numpy_dtype(dtype)
    return stated


class Converter:
    """Turns one column's Arrow arrays into a block's rows, and those into what users get."""

    def __init__(self, name: str, kind: Any, fill_null: Any) -> None:
        self.name, self._kind = name, plain(kind)
        self._ragged = is_list(self._kind)
        shape, leaf = [], self._kind.value_type if self._ragged else self._kind
        while pa.types.is_fixed_size_list(leaf):
            shape.append(leaf.list_size)
            leaf = leaf.value_type
        if isinstance(kind, pa.FixedShapeTensorType) and _is_in_order(kind.permutation or []):
            shape = kind.shape
        self._shape, self._leaf = tuple(shape), leaf
        self._dtype = np.dtype(leaf.to_pandas_dtype()) if is_number(leaf) else None
        self.field: Field | None = None
        self.is_nested = self._kind.num_fields > 0
        self._fill = self._checked(fill_null)
        if isinstance(fill_null, Mapping) and fill_null.get(name, 0) is None:
            self._dtype, self.is_nested = None, True  # It gives Python numbers and None.
        if self._dtype is not None and not self._ragged:
            self.field, self.is_nested = Field(shape, self._dtype), False
        elif pa.types.is_timestamp(self._kind) or pa.types.is_duration(self._kind):
            letter = "M" if pa.types.is_timestamp(self._kind) else "m"
            self.field = Field((), f"{letter}8[{self._kind.unit}]")
        elif pa.types.is_date(self._kind):
            self.field = Field((), "M8[D]")
        self.is_numeric = self._dtype is not None and self.field is not None
        self.refuses_nulls = self.is_numeric and self._fill is None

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

    def write(self, column: Any, out: Array) -> None:
        """Fill a block's rows from a chunked array. Raises `NullFound`."""
        first = 0
        for chunk in column.chunks:
            rows = out[first : first + len(chunk)]
            try:
                self._write(chunk, rows)
            except NullFound as found:
                raise NullFound(first + found.args[0]) from None
            first += len(chunk)

    def _write(self, chunk: Any, out: Array) -> None:
        if isinstance(chunk, pa.ExtensionArray):
            chunk = chunk.storage
        if isinstance(chunk, pa.DictionaryArray):
            chunk = chunk.dictionary_decode()
        if self.is_numeric:
            out[...] = self._numbers(chunk)
        elif self.field is not None:
            out[...] = chunk.to_numpy(zero_copy_only=False)
        elif self._dtype is not None:
            self._write_ragged(chunk, out)
        else:
            chunk.validate(full=True)
            if self._fill is not None:
                chunk = pc.fill_null(chunk, self._fill)
            # Nested values stay in Arrow's memory, and each read makes objects of its own.
            values = chunk if self.is_nested else chunk.to_pylist()
            out[...] = np.fromiter(values, object, len(out))

    def _write_ragged(self, chunk: Any, out: Array) -> None:
        offsets = chunk.offsets.to_numpy()
        start, offsets = int(offsets[0]), offsets - offsets[0]
        try:
            values = self._numbers(chunk.values.slice(start, int(offsets[-1])))
        except NullFound as found:
            raise NullFound(int(offsets.searchsorted(found.args[0], "right")) - 1) from None
        rows = (values[a:b] for a, b in itertools.pairwise(offsets.tolist()))
        out[...] = np.fromiter(rows, object, len(out))
        if chunk.null_count:
            out[_nulls(chunk)] = None

    def _numbers(self, chunk: Any) -> Array:
        """Numbers, or lists of a fixed size of them, as one array."""
        rows, missing = len(chunk), None
        while True:
            if chunk.null_count:
                nulls = _nulls(chunk)
                missing = nulls if missing is None else missing | nulls
            if not isinstance(chunk, pa.FixedSizeListArray):
                break
            size = chunk.type.list_size
            missing = None if missing is None else missing.repeat(size)
            chunk = chunk.values.slice(chunk.offset * size, len(chunk) * size)
        if missing is None:
            values: Array = chunk.to_numpy(zero_copy_only=False)
        elif self._fill is None:
            raise NullFound(int(missing.argmax()) * rows // len(missing))
        else:
            values = np.full(len(chunk), self._fill)
            values[~missing] = chunk.filter(~missing).to_numpy(zero_copy_only=False)
        return values.reshape(rows, *self._shape)

    def to_python(self, rows: Array) -> None:
        """Replace nested values from the cache with objects that the caller may change."""
        if self._dtype is not None:
            values = [None if row is None else row.copy() for row in rows]
        else:
            values = [row.as_py() for row in rows]
        rows[...] = np.fromiter(values, object, len(rows))


def _is_in_order(axes: list[int]) -> bool:
    return axes == sorted(axes)


def _nulls(chunk: Any) -> Array:
    mask: Array = chunk.is_null().to_numpy(zero_copy_only=False)
    return mask
