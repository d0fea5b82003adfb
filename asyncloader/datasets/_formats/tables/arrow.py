"""Arrow columns as the arrays and objects that samples hold."""

import functools
import itertools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncloader._util.dtypes import Array, DType
from asyncloader._util.layout import Field
from asyncloader.errors import OptionError, OptionTypeError

MAX_DEPTH = 30  # Values may nest this deep. A sample's own dict adds one level.
EXACT = 2**53  # A float64 holds every integer up to here.

_NUMBERS = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_DTYPES = {pa.from_numpy_dtype(dtype): dtype for dtype in map(np.dtype, _NUMBERS)}
_FILL_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


class NullFound(Exception):
    """A null stands among integers that were not made floats. The argument is its row."""


class InexactInteger(Exception):
    """An integer that is to become a float is too large for one."""


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def dtype_of(kind: Any) -> DType:
    """The NumPy dtype of a type of number. pyarrow's own method may need pandas."""
    return _DTYPES[kind]


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType) and not pa.types.is_map(kind)


def plain(kind: Any) -> Any:
    """The type without what only concerns storage, so that files of two writers compare equal."""
    if isinstance(kind, pa.BaseExtensionType):
        if isinstance(kind, pa.Bool8Type):
            return pa.bool_()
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


def merged(one: Any, other: Any) -> Any | None:
    """The type that holds the values of both, or None if there is none."""
    tensors = [tensor for kind in (one, other) if (tensor := _tensor(kind)) is not None]
    if len({(*kind.shape, *_axes(kind)) for kind in tensors}) > 1:
        return None
    if plain(one) == plain(other):
        return one
    kinds = [plain(one), plain(other)]
    if all(pa.types.is_timestamp(kind) and kind.tz for kind in kinds):
        kinds = [pa.timestamp(kind.unit, "UTC") for kind in kinds]
    try:
        schemas = [pa.schema([("", kind)]) for kind in kinds]
        both = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return None
    if max(map(_decimals, kinds)) > _decimals(both):  # Arrow would round them to floats.
        return None
    if not tensors:
        return both
    item = both.value_type if is_list(both) else both
    if not pa.types.is_fixed_size_list(item):
        return None
    item = pa.fixed_shape_tensor(item.value_type, tensors[0].shape, None, _axes(tensors[0]))
    return pa.list_(item) if is_list(both) else item


def _tensor(kind: Any) -> Any | None:
    """The tensor type of a column of tensors, or of lists of them."""
    kind = kind.value_type if is_list(kind) else kind
    return kind if isinstance(kind, pa.FixedShapeTensorType) else None


def _decimals(kind: Any) -> int:
    children = (kind.field(i).type for i in range(kind.num_fields))
    return int(pa.types.is_decimal(kind)) + sum(map(_decimals, children))


def _axes(tensor: Any) -> list[int]:
    """For each axis of a tensor type, the stored axis that it is."""
    return tensor.permutation or list(range(len(tensor.shape)))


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


def number_type(kind: Any) -> Any | None:
    """The type of a column's numbers, if its rows become NumPy scalars or arrays."""
    leaf = plain(kind)
    leaf = leaf.value_type if is_list(leaf) else leaf
    while pa.types.is_fixed_size_list(leaf):
        leaf = leaf.value_type
    return leaf if is_number(leaf) else None


def lacks_numbers(column: Any) -> bool:
    """Whether a chunked array with a `number_type` has a null where its rows need a number."""
    column = column.cast(plain(column.type))
    column = pc.list_flatten(column) if is_list(column.type) else column
    while not column.null_count and pa.types.is_fixed_size_list(column.type):
        column = pc.list_flatten(column)
    return bool(column.null_count)


def filtered(column: Any, mask: Array) -> Any:
    """The rows of a chunked array for which `mask` is true."""
    try:
        return column.filter(mask)
    except pa.ArrowNotImplementedError:  # Views of strings lack it.
        return column.cast(plain(column.type)).filter(mask)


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
        if (tensor := _tensor(kind)) is not None:
            shape, self._axes = tensor.shape, _axes(tensor)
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
