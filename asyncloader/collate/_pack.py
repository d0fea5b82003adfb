"""Packing named fields of samples into the columns of a caller's matrices."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from asyncloader._util import checks, dtypes, trees
from asyncloader._util.dtypes import Array
from asyncloader.collate import _stacking
from asyncloader.errors import CastError, CollateError, OptionError, OptionTypeError

_MISSING: Any = object()


def pack_fields(samples: Iterable[Any], matrices: Mapping[str, Any]) -> dict[str, Array]:
    """Write the fields of sample j into column j of your matrices.

    `matrices` maps a field's path, such as "inputs/image", to a NumPy array or CPU tensor of the
    shape `(features, batch)`. If a sample is a mapping with one key and another mapping below it, a
    path may leave that key out. Each field is flattened row by row and cast to its matrix's dtype.
    Further columns are left alone, and an error changes no matrix.

    The result is a dict of column-major copies of the columns that were written. So
    `functools.partial(pack_fields, matrices=...)` works as a `collate_fn` with any number of
    workers. In a loader, read the batch, because the matrices hold whatever was loaded last. A
    loader's batches are row-major. For column-major memory, transpose each field in a
    `batch_transform` and use `batch[path].T`.
    """
    if isinstance(samples, Mapping | str) or not isinstance(samples, Iterable):
        raise OptionTypeError(
            f"pack_fields takes a list of samples, not a {type(samples).__name__}. "
            "For one sample, call pack_field."
        )
    if not isinstance(matrices, Mapping):
        raise OptionTypeError(
            f"matrices must be a dict from field path to matrix, not a {type(matrices).__name__}."
        )
    samples = list(samples)
    targets = {path: _matrix(path, matrix) for path, matrix in matrices.items()}
    packed = {}
    for path, target in targets.items():
        height, width = target.shape
        if width < len(samples):
            raise OptionError(
                f"The matrix for {trees.field_name((path,))} has {width} columns, but there are "
                f"{len(samples)} samples. Its shape must be (features, batch)."
            )
        packed[path] = columns = np.empty((height, len(samples)), target.dtype, order="F")
        for column, sample in enumerate(samples):
            columns[:, column] = _values(sample, path, target, _stacking.by_offset(column))
    for path, target in targets.items():
        target[:, : len(samples)] = packed[path]
    return packed


def pack_field(sample: Any, path: str, matrix: Any, column: int) -> int:
    """Write the field at `path` into one column of `matrix`, and return how many values it has.

    An error leaves the matrix as it was.
    """
    target = _matrix(path, matrix)
    column = checks.integer("column", column, maximum=target.shape[1] - 1)
    target[:, column] = _values(sample, path, target, f"the sample for column {column}")
    return len(target)


def _matrix(path: Any, matrix: Any) -> Array:
    """The caller's matrix as a NumPy array that shares its memory."""
    if not isinstance(path, str):
        raise OptionTypeError(f'A field path is text such as "inputs/image" or "0", not {path!r}.')
    name = f"The matrix for {trees.field_name((path,))}"
    if dtypes.is_tensor(matrix) and dtypes.is_host_tensor(matrix):
        matrix = dtypes.from_tensor(matrix)
    if not isinstance(matrix, np.ndarray):
        raise OptionTypeError(
            f"{name} must be a NumPy array or a CPU tensor, not a {type(matrix).__name__}."
        )
    if matrix.ndim != 2:
        raise OptionError(f"{name} has shape {matrix.shape}, but must be (features, batch).")
    if dtypes.category(matrix.dtype) in ("boolean", "other"):
        raise OptionError(f"{name} has dtype {matrix.dtype}, but must hold numbers.")
    if not matrix.flags.writeable:
        raise OptionError(f"{name} is read-only.")
    return np.asarray(matrix)


def _values(sample: Any, path: str, target: Array, place: str) -> Array:
    """The field as one column of `target`, in its dtype."""
    value, fields = _find(sample, path), sample
    if isinstance(sample, Mapping) and len(sample) == 1:
        ((key, child),) = sample.items()
        # LBANN keeps the fields under one key, the sample's id.
        if isinstance(child, Mapping) and (value is _MISSING or isinstance(value, Mapping)):
            value, fields, place = _find(child, path), child, f"{place} ({key!r})"
    name = f"{trees.field_name((path,))} of {place}"
    if value is _MISSING:
        paths = trees.flatten(fields)[1].paths()
        shown = ", ".join(map(trees.field_name, paths[:8])) + (", ..." if paths[8:] else "")
        has = shown if any(paths) else "no fields"
        raise CollateError(f"{name} is missing. The sample has {has}.")
    array = _numbers(value, path, place)
    if array.size != len(target):
        raise CollateError(
            f"{name} has {array.size} values, but its matrix has {len(target)} rows. "
            "A matrix's shape must be (features, batch)."
        )
    if dtypes.category(array.dtype) == "complex" != dtypes.category(target.dtype):
        raise CollateError(f"{name} is complex, but its matrix is {target.dtype}.")
    if dtypes.can_overflow(array.dtype, target.dtype):
        dtypes.check_fits(array, target.dtype, name, "Use a matrix of a wider dtype.")
    return array.astype(target.dtype, copy=False).reshape(-1)


def _find(node: Any, path: str) -> Any:
    """The value at a path. A mapping's key may itself hold slashes."""
    while trees.is_container(type(node)):
        if isinstance(node, Mapping) and path in node:
            return node[path]
        head, slash, path = path.partition("/")
        keys = trees.keys_of(node)
        key = next((key for key in keys if str(key) == head), _MISSING)
        if key is _MISSING:
            break
        if isinstance(node, tuple):
            node = node[keys.index(key)]
        else:
            (node,) = trees.values_of(node, (key,))
        if not slash:
            return node
    return _MISSING


def _numbers(value: Any, path: str, place: str) -> Array:
    name = f"{trees.field_name((path,))} of {place}"
    value = list(value) if type(value) is tuple else value
    whole = value if isinstance(value, list) else [value]
    if set(map(type, whole)) == {int}:
        # Left to itself, NumPy would round integers that need all 64 bits.
        if (wide := dtypes.wide_integer(min(whole), max(whole))) is None:
            raise CastError(f"{name} holds integers that fit in neither int64 nor uint64.")
        return np.array(whole, wide)
    arrays = _stacking.as_arrays([value], (path,), lambda _: place)
    if arrays is None or dtypes.category(arrays[0].dtype) == "other":
        found = f"of type {type(value).__name__}" if arrays is None else arrays[0].dtype
        raise CollateError(f"{name} is {found}, not numbers. Convert it in a transform.")
    return arrays[0]
