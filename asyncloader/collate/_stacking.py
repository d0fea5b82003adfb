"""Turning samples into columns that know their size before any memory is allocated."""

import contextlib
import itertools
import numbers
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from asyncloader._kernels import gather
from asyncloader._util import dtypes, subclasses, trees
from asyncloader._util.dtypes import Array, DType
from asyncloader._util.layout import Field
from asyncloader._util.subclasses import Subclass
from asyncloader._util.trees import Path, Structure, field_name
from asyncloader.collate import _packed
from asyncloader.errors import CastError, CollateError, DataError

# Names a sample in a message, given its offset in the batch.
NameOf = Callable[[int], str]

_NUMBERS = (numbers.Number, np.bool_, np.number, np.datetime64, np.timedelta64)
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


class Column:
    """A field that is yet to be stacked: `write(out)` fills an array that matches `field`."""

    __slots__ = ("field", "subclass", "tensor", "write")

    def __init__(self, field: Field, write: Callable[[Array], object], tensor: bool) -> None:
        self.field = field
        self.write = write
        self.tensor = tensor  # whether the samples held torch tensors
        self.subclass: Subclass | None = None

    @classmethod
    def of(cls, array: Array, tensor: bool = False) -> "Column":
        return cls(Field(array.shape, array.dtype), lambda out: np.copyto(out, array), tensor)


# A batch that is yet to be stacked. A leaf that is not a Column is already final.
Columns = tuple[Structure, list[Any]]


def by_offset(offset: int) -> str:
    return f"sample {offset} of the batch"


def stack(samples: Sequence[Any], name_of: NameOf) -> Columns:
    """The default collate."""
    structure, fields = transpose(samples, name_of)
    leaves = [column(values, path, name_of) for path, values in fields]
    return with_length_keys((structure, leaves), samples)


def with_length_keys(columns: Columns, samples: Sequence[Any]) -> Columns:
    """The same batch, in which any packed rows get their length keys and one `use_cache`."""
    structure, leaves = columns
    if not _packed.occur_in(structure):
        return columns
    pairs, taken = {}, 0
    is_packed = _packed.has_marks(structure) and _packed.are_rows(samples)
    for number, (key, child) in enumerate(zip(structure.keys, structure.children, strict=True)):
        own = leaves[taken : (taken := taken + len(child.paths()))]
        pairs[key] = child, own
        if _packed.occur_in(child):
            below = [list(trees.values_of(sample, structure.keys))[number] for sample in samples]
            pairs[key] = with_length_keys((child, own), below)
    if is_packed:
        offsets = _packed.offsets_of([np.asarray(sample["position_ids"]) for sample in samples])
        added = packed_leaves(offsets, int(np.diff(offsets).max(initial=0)))
        pairs |= {key: (trees.LEAF, [leaf]) for key, leaf in added.items()}
    children = tuple(child for child, _ in pairs.values())
    leaves = [leaf for _, own in pairs.values() for leaf in own]
    return structure._replace(keys=tuple(pairs), children=children), leaves


def packed_leaves(offsets: Array, longest: int) -> dict[str, Any]:
    """What a packed batch has besides its rows, given where its documents start and end."""
    return {
        "use_cache": False,  # With a cache, transformers ignores where the positions restart.
        **dict.fromkeys(_packed.OFFSET_KEYS, Column.of(offsets.astype(np.int32))),
        **dict.fromkeys(_packed.LONGEST_KEYS, longest),
    }


def with_all_keys(values: Sequence[Any], depth: int = 0) -> Sequence[Any]:
    """The samples, with None for each key that one of their dicts lacks and another has."""
    kinds = set(map(type, values))
    if depth == trees.MAX_DEPTH or kinds not in ({dict}, {tuple}) or not any(values):
        return values
    if kinds == {tuple}:
        if len(set(map(len, values))) > 1:
            return values
        fields = [with_all_keys(field, depth + 1) for field in zip(*values, strict=True)]
        return list(zip(*fields, strict=True))
    keys = dict.fromkeys(itertools.chain.from_iterable(values))
    fields = [with_all_keys([value.get(key) for value in values], depth + 1) for key in keys]
    return [dict(zip(keys, row, strict=True)) for row in zip(*fields, strict=True)]


def build(columns: Columns, allocate: Callable[[Field], Array]) -> Any:
    """Make the batch. If any field came from tensors, every field that can be is a tensor."""
    structure, leaves = columns
    tensors = any(isinstance(leaf, Column) and leaf.tensor for leaf in leaves)
    built = []
    for leaf in leaves:
        if isinstance(leaf, Column):
            out = allocate(leaf.field)
            leaf.write(out)
            made = dtypes.to_tensor(out) if tensors and dtypes.in_torch(out.dtype) else out
            leaf = leaf.subclass.wrap(made) if leaf.subclass else made
        built.append(leaf)
    return structure.build(built)


def transpose(
    samples: Sequence[Any], name_of: NameOf
) -> tuple[Structure, list[tuple[Path, Sequence[Any]]]]:
    """The samples' shared structure, and each field's path with its value in every sample."""
    if not len(samples):
        raise CollateError("There are no samples to collate.")
    fields: list[tuple[Path, Sequence[Any]]] = []
    return _transpose(samples, (), fields, name_of), fields


def _transpose(
    values: Sequence[Any], path: Path, fields: list[tuple[Path, Sequence[Any]]], name_of: NameOf
) -> Structure:
    first = values[0]
    kind: type = type(first)
    if not trees.is_container(kind):
        fields.append((path, values))
        return trees.LEAF
    if len(path) == trees.MAX_DEPTH:
        raise DataError(f"{name_of(0)} is nested more than {trees.MAX_DEPTH} levels deep.")
    keys = trees.keys_of(first)
    children = _children(values, keys, kind)
    if children is None:
        raise _mismatch(values, path, name_of)
    pairs = zip(keys, children, strict=True)
    below = tuple(_transpose(child, (*path, key), fields, name_of) for key, child in pairs)
    return Structure(kind, keys, below, trees.factory_of(first))


def _mismatch(values: Sequence[Any], path: Path, name_of: NameOf) -> CollateError:
    first = values[0]
    offset = next(i for i, value in enumerate(values) if _signature(value) != _signature(first))
    return CollateError(
        f"{field_name(path) if path else 'The sample'} is {_describe(first)} in {name_of(0)} "
        f"but {_describe(values[offset])} in {name_of(offset)}. Give all samples the same "
        "fields, or pass a collate_fn."
    )


def _children(values: Sequence[Any], keys: Path, kind: type) -> list[Sequence[Any]] | None:
    kinds = set(map(type, values))
    try:
        if kinds == {kind} and issubclass(kind, tuple):
            return list(zip(*values, strict=True))
        if kinds == {dict} and set(map(len, values)) == {len(keys)}:
            return [list(map(itemgetter(key), values)) for key in keys]
    except (ValueError, KeyError):
        return None
    expected = _signature(values[0])
    if any(_signature(value) != expected for value in values):
        return None
    return list(zip(*(trees.values_of(value, keys) for value in values), strict=True))


def _signature(value: Any) -> object:
    if not trees.is_container(type(value)):
        return None
    keys = trees.keys_of(value)
    return frozenset(keys) if isinstance(value, Mapping) else keys


def _describe(value: Any) -> str:
    kind = type(value).__name__
    if type(value) is tuple:
        return f"a tuple of {len(value)}"
    if trees.is_container(type(value)):
        return f"a {kind} of {list(trees.keys_of(value))}"
    return "None" if value is None else f"of type {kind}"


def column(values: Sequence[Any], path: Path, name_of: NameOf) -> Any:
    """A `Column` that stacks the values, or a list of them if they are not numeric."""
    if write := gather.stacker(values):
        return Column(Field((len(values), *values[0].shape), values[0].dtype), write, False)
    kinds = set(map(type, values))
    made = _column(values, kinds, path, name_of)
    if isinstance(made, Column):
        made.subclass = common_subclass(values, kinds, path)
    return made


def common_subclass(values: Sequence[Any], kinds: set[type], path: Path) -> Subclass | None:
    """The subclass that the batch keeps. `kinds` are the types of the values."""
    if not any(map(subclasses.fits_batches, kinds)):
        return None
    first = subclasses.of(values[0])
    with contextlib.suppress(ValueError, RuntimeError):  # attributes that are arrays have no ==
        if all(subclasses.of(value) == first for value in values):
            return first
    warnings.warn(
        f"The samples differ in the class or the attributes of {field_name(path)} "
        f"({', '.join(sorted(kind.__name__ for kind in kinds))}), so the batch has only their "
        "values. Pass a collate_fn that keeps them, or return plain arrays or tensors.",
        RuntimeWarning,
        stacklevel=1,
    )
    return None


def _column(values: Sequence[Any], kinds: set[type], path: Path, name_of: NameOf) -> Any:
    first = values[0]
    if len(kinds) == 1 and dtypes.is_tensor(first):
        if not dtypes.is_host_tensor(first):
            return list(values) if first.is_cpu else sys.modules["torch"].stack(list(values))
        if len(set(map(_dtype, values))) == 1:
            return _tensor_column(values, path, name_of)
    if all(map(_is_number, kinds)):
        return Column.of(_numbers(values, kinds, path, name_of))
    if len(kinds) > 1 and any(map(trees.is_container, kinds)):
        raise _mismatch(values, path, name_of)
    arrays = values if kinds == {np.ndarray} else as_arrays(values, path, name_of)
    dtype = None if arrays is None else common_dtype(arrays, path, name_of)
    if arrays is None or dtype is None:
        return list(values)
    shape = _common_shape(arrays, path, name_of)

    def write(out: Array) -> None:
        if not shape:
            out[...] = arrays
        elif out.size:
            np.concatenate(arrays, out=out.reshape(-1, *shape[1:]), casting="unsafe")

    tensor = kinds != {np.ndarray} and any(map(dtypes.is_tensor, values))
    return Column(Field((len(values), *shape), dtype), write, tensor)


def _is_number(kind: type) -> bool:
    if issubclass(kind, np.generic):
        return issubclass(kind, _NUMBERS) or kind.__module__ == "ml_dtypes"
    return issubclass(kind, int | float | complex)


def _numbers(values: Sequence[Any], kinds: set[type], path: Path, name_of: NameOf) -> Array:
    array = np.array(values)
    whole = all(issubclass(kind, int | np.integer | np.bool_) for kind in kinds)
    if whole and array.dtype.kind in "fO":
        exact = [(int(value), offset) for offset, value in enumerate(values)]
        return np.array([value for value, _ in exact], _wide_integer(exact, path, name_of))
    if array.dtype.kind == "O" or (len(kinds) > 1 and array.dtype.kind in "mM"):
        arrays = list(map(np.asarray, values))
        if (dtype := common_dtype(arrays, path, name_of)) is None:
            offset = next(i for i, one in enumerate(arrays) if one.dtype.hasobject)
            raise _too_wide(values[offset], path, name_of(offset))
        return np.array(arrays, dtype)
    return array


def _wide_integer(values: list[tuple[int, int]], path: Path, name_of: NameOf) -> DType:
    """The dtype for integers that NumPy would round, such as 64-bit hashes among small numbers.

    Each value comes with the offset of its sample.
    """
    low, high = min(values, default=(0, 0)), max(values, default=(0, 0))
    if (dtype := dtypes.wide_integer(low[0], high[0])) is None:
        worst, offset = max(low, high, key=lambda pair: abs(pair[0]))
        raise _too_wide(worst, path, name_of(offset))
    return dtype


def _too_wide(value: int, path: Path, sample: str) -> CastError:
    return CastError(
        f"{field_name(path)} is {value} in {sample}, and no NumPy dtype holds that together with "
        "the rest of the batch. Turn it into a float or a text in a transform."
    )


def _tensor_column(values: Sequence[Any], path: Path, name_of: NameOf) -> Column:
    torch = sys.modules["torch"]

    def write(out: Array) -> None:
        try:
            with torch.no_grad():
                torch.stack(values, out=dtypes.to_tensor(out))
        except RuntimeError:
            # Reading every tensor's shape costs as much as stacking, so torch finds the fault.
            _common_shape(values, path, name_of)
            raise

    first = values[0]
    return Column(Field((len(values), *first.shape), dtypes.parse(first.dtype)), write, True)


def as_arrays(values: Sequence[Any], path: Path, name_of: NameOf) -> list[Array] | None:
    """Each value as an array, or None if they are not arrays, numbers or lists of numbers."""
    if set(map(type, values)) == {str}:
        return None
    arrays = [_as_array(value, path, name_of, i) for i, value in enumerate(values)]
    found = [i for i, array in enumerate(arrays) if array is not None]
    if len(found) == len(values):
        return _adapt_empty(arrays)  # type: ignore[arg-type]
    # An empty list fits among lists of text as well as among lists of numbers.
    found = [i for i in found if not isinstance(values[i], list) or values[i]]
    if found:
        other = next(i for i, array in enumerate(arrays) if array is None)
        raise CollateError(
            f"{field_name(path)} is numeric in {name_of(found[0])} but "
            f"{_describe(values[other])} in {name_of(other)}. Fill it in a transform, "
            "or pass a collate_fn."
        )
    return None


def _adapt_empty(arrays: list[Array]) -> list[Array]:
    """`np.array([])` and `torch.tensor([])` are floats, which must not spread to integers."""
    filled = next((array for array in arrays if array.size), None)
    if filled is None:
        return arrays
    return [array if array.size else np.empty(array.shape, filled.dtype) for array in arrays]


def _as_array(value: Any, path: Path, name_of: NameOf, offset: int) -> Array | None:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise CollateError(
            f"{field_name(path)} has masked values in {name_of(offset)}, and stacking would "
            "expose them as data. Call .filled() in a transform."
        )
    if dtypes.is_tensor(value):
        return dtypes.from_tensor(value) if dtypes.is_host_tensor(value) else None
    if isinstance(value, np.ndarray) or _is_number(type(value)) or dtypes.is_jax(value):
        return np.asarray(value)
    inner, depth = value, 0
    while isinstance(inner, list) and inner and depth < trees.MAX_DEPTH:
        inner, depth = inner[0], depth + 1
    numeric = inner == [] if type(inner) is list else _is_number(type(inner))
    if not (isinstance(value, list) and numeric):
        return None
    try:
        array = np.array(value) if type(inner) is float else dtypes.from_list(value)
    except ValueError:
        array = np.array(None)
    if dtypes.category(array.dtype) == "other":
        raise CollateError(
            f"{field_name(path)} in {name_of(offset)} is a list that starts with numbers but is "
            "ragged, or holds something else too, or integers that no dtype holds. Fix it in a "
            "transform, or pass a collate_fn."
        )
    # A batch of nothing but empty lists most likely stands for tokens or labels.
    return array if array.size else array.astype(np.int64)


def common_dtype(arrays: Sequence[Array], path: Path, name_of: NameOf) -> DType | None:
    """The promoted dtype, in native byte order. None if the arrays hold Python objects."""
    found = set(map(_dtype, arrays))
    if any(dtype.hasobject for dtype in found):
        return None
    if (promoted := _promote(*found)) is not None:
        if promoted.kind == "f" and all(dtype.kind in "iub" for dtype in found):
            filled = [(offset, array) for offset, array in enumerate(arrays) if array.size]
            ends = [(int(end), at) for at, array in filled for end in (array.min(), array.max())]
            return _wide_integer(ends, path, name_of)
        return promoted
    firsts: dict[DType, int] = {}
    for offset, array in enumerate(arrays):
        firsts.setdefault(array.dtype, offset)
    pairs = list(itertools.combinations(firsts, 2))
    one, other = next((pair for pair in pairs if _promote(*pair) is None), pairs[-1])
    raise CollateError(
        f"{field_name(path)} is {one} in {name_of(firsts[one])} but {other} in "
        f"{name_of(firsts[other])}, and no dtype holds both. Convert it in a transform."
    )


def _promote(*found: DType) -> DType | None:
    """As NumPy does, except that numbers never become text or dates."""
    if len({dtypes.category(dtype) == "other" for dtype in found}) > 1:
        return None
    try:
        return np.result_type(*found)
    except TypeError:
        return None


def _common_shape(arrays: Sequence[Any], path: Path, name_of: NameOf) -> tuple[int, ...]:
    shape = tuple(arrays[0].shape)
    if len(set(map(_shape, arrays))) > 1:
        offset = next(i for i, array in enumerate(arrays) if array.shape != shape)
        raise CollateError(
            f"{field_name(path)} has shape {shape} in {name_of(0)} but "
            f"{tuple(arrays[offset].shape)} in {name_of(offset)}. Resize in a transform, "
            "or pass collate_fn=al.collate.Pad()."
        )
    return shape


def unstack(batch: Any, count: int, source: str) -> list[Any]:
    """The samples of a collated batch, as views of it. `[x, y]` is two fields, as `(x, y)` is."""
    hint = ""
    if isinstance(batch, list) and any(getattr(entry, "ndim", 0) for entry in batch):
        batch = tuple(batch)
        hint = " A list of arrays is read as fields. Return a list of samples from __getitems__."
    leaves, structure = trees.flatten(batch)
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        sized = isinstance(leaf, list) or getattr(leaf, "ndim", 0) > 0
        if not sized or len(leaf) != count:
            raise DataError(
                f"{source} was given {count} samples, but {field_name(path)} of its result has "
                f"{f'{len(leaf)} entries' if sized else 'no first axis'}.{hint}"
            )
    return list(map(structure.builder(), zip(*map(subclasses.rows, leaves), strict=True)))
