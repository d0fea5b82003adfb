"""Arrow's types: comparing and merging those of several files, and finding their numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncloader._util.dtypes import Array, DType
from asyncloader.errors import OptionError, OptionTypeError

MAX_DEPTH = 30  # Values may nest this deep. A sample's own dict adds one level.
EXACT = 2**53  # A float64 holds every integer up to here.

_NUMBERS = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_DTYPES = {pa.from_numpy_dtype(dtype): dtype for dtype in map(np.dtype, _NUMBERS)}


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
    tensors = [tensor for kind in (one, other) if (tensor := tensor_of(kind)) is not None]
    if len({(*kind.shape, *axes_of(kind)) for kind in tensors}) > 1:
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
    item = pa.fixed_shape_tensor(item.value_type, tensors[0].shape, None, axes_of(tensors[0]))
    return pa.list_(item) if is_list(both) else item


def tensor_of(kind: Any) -> Any | None:
    """The tensor type of a column of tensors, or of lists of them."""
    kind = kind.value_type if is_list(kind) else kind
    return kind if isinstance(kind, pa.FixedShapeTensorType) else None


def _decimals(kind: Any) -> int:
    children = (kind.field(i).type for i in range(kind.num_fields))
    return int(pa.types.is_decimal(kind)) + sum(map(_decimals, children))


def axes_of(tensor: Any) -> list[int]:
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
