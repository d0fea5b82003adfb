"""Collating samples of different sizes."""

import cmath
import functools
import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from asyncloader._util import checks, dtypes, trees
from asyncloader._util.dtypes import Array, DType
from asyncloader._util.layout import Field
from asyncloader._util.trees import Path, Structure, field_name
from asyncloader.collate import _stacking
from asyncloader.collate._stacking import Column, Columns, NameOf
from asyncloader.errors import CastError, CollateError, OptionError, OptionTypeError


class _Padding(NamedTuple):
    """The options of one field."""

    value: Any
    left: bool
    lengths: bool
    mask: bool


class Pad:
    """A `collate_fn` that pads each array field, on every axis, to the batch's largest sample.

    Name a field by its key, its position, or a path such as "inputs/ids". `value`, `side`,
    `lengths` and `mask` each take either one value or a dict with a value for some fields.

    Args:
        value: The number to pad with.
        fields: The fields to pad. By default all are padded.
        axis: A sample's sequence axis, to which the next four options apply.
        side: Whether to pad on the "right" or the "left".
        multiple_of: The padded size is rounded up to a multiple of this.
        lengths: Whether a padded field becomes `(padded, lengths)`.
        mask: Whether a padded field becomes `(padded, mask)`, or with both options `(padded,
            lengths, mask)`. The mask is True where there is data.
    """

    thread_safe = True
    """A loader may call it on several threads at once."""

    def __init__(
        self,
        value: float | Mapping[Hashable, float] = 0,
        *,
        fields: Sequence[Hashable] | None = None,
        axis: int = 0,
        side: Literal["right", "left"] | Mapping[Any, Literal["right", "left"]] = "right",
        multiple_of: int = 1,
        lengths: bool | Mapping[Any, bool] = False,
        mask: bool | Mapping[Any, bool] = False,
    ) -> None:
        for number in value.values() if isinstance(value, Mapping) else (value,):
            if not isinstance(number, numbers.Real | np.bool_):
                raise OptionTypeError(f"Pad's value must be a real number, not {number!r}.")
        if isinstance(fields, str | int):
            fields = [fields]
        if not isinstance(fields, Iterable | None):
            raise OptionTypeError(f"fields must be a list of keys or positions, not {fields!r}.")
        self._value = dict(value) if isinstance(value, Mapping) else value
        self._fields = None if fields is None else list(fields)
        self._axis = checks.integer("axis", axis, minimum=-trees.MAX_DEPTH)
        self._left = _checked(side, _is_left)
        self._multiple = checks.integer("multiple_of", multiple_of, minimum=1)
        self._lengths = _checked(lengths, functools.partial(checks.flag, "lengths"))
        self._mask = _checked(mask, functools.partial(checks.flag, "mask"))

    def __call__(self, samples: Sequence[Any]) -> Any:
        """The padded batch of `samples`."""
        columns = self._columns(samples, _stacking.by_offset)
        return _stacking.build(columns, lambda field: np.empty(field.shape, field.dtype))

    def _columns(self, samples: Sequence[Any], name_of: NameOf) -> Columns:
        structure, fields = _stacking.transpose(samples, name_of)
        paddings = self._paddings(structure, len(fields))
        groups = []
        for leaf, (path, values) in enumerate(fields):
            padded = leaf in paddings and not isinstance(values[0], numbers.Number | str)
            arrays = _stacking.as_arrays(values, path, name_of) if padded else None
            dtype = _stacking.common_dtype(arrays, path, name_of) if arrays else None
            if arrays and dtype is not None and any(array.ndim for array in arrays):
                tensor = any(map(dtypes.is_tensor, values))
                groups.append(self._pad(arrays, dtype, paddings[leaf], tensor, path, name_of))
                kinds = set(map(type, values))
                groups[-1][0].subclass = _stacking.common_subclass(values, kinds, path)
            else:
                groups.append([_stacking.column(values, path, name_of)])
        if any(len(group) > 1 for group in groups):
            shaped = structure.build(tuple(g) if len(g) > 1 else None for g in groups)
            structure = trees.flatten(shaped)[1]
        columns = [column for group in groups for column in group]
        return _stacking.with_length_keys((structure, columns), samples)

    def _paddings(self, structure: Structure, count: int) -> dict[int, _Padding]:
        chosen: Sequence[int] = range(count)
        if self._fields is not None:
            chosen = [i for f in self._fields for i in trees.select(structure, f, "Pad(fields=)")]

        def by_leaf(name: str, option: Any, default: Any) -> list[Any]:
            if not isinstance(option, Mapping):
                return [option] * count
            values = [default] * count
            for field, value in option.items():
                leaves = trees.select(structure, field, f"Pad({name}=)")
                if name != "value" and value and not set(leaves) & set(chosen):
                    raise OptionError(f"Pad({name}=) names {field!r}, which fields= leaves out.")
                for leaf in leaves:
                    values[leaf] = value
            return values

        options = [
            by_leaf("value", self._value, 0),
            by_leaf("side", self._left, False),
            by_leaf("lengths", self._lengths, False),
            by_leaf("mask", self._mask, False),
        ]
        return {leaf: _Padding(*(values[leaf] for values in options)) for leaf in chosen}

    def _pad(
        self,
        arrays: list[Array],
        dtype: DType,
        padding: _Padding,
        tensor: bool,
        path: Path,
        name_of: NameOf,
    ) -> list[Column]:
        name = field_name(path)
        deepest = max(range(len(arrays)), key=lambda i: arrays[i].ndim)
        rank = arrays[deepest].ndim
        for offset, array in enumerate(arrays):
            if array.shape == (0,):  # an empty list, whatever it would have held
                arrays[offset] = array.reshape((0,) * rank)
            elif array.ndim != rank:
                raise CollateError(
                    f"{name} has shape {arrays[deepest].shape} in {name_of(deepest)} but "
                    f"{array.shape} in {name_of(offset)}. Padding cannot add an axis."
                )
        if not -rank <= self._axis < rank:
            raise OptionError(f"Pad(axis={self._axis}) does not exist in {name}, of rank {rank}.")
        axis = self._axis % rank
        sizes = np.array([array.shape for array in arrays], np.int64)
        shape = sizes.max(axis=0).tolist()
        width = shape[axis] = -(-shape[axis] // self._multiple) * self._multiple
        fill_value = _fill_value(padding.value, dtype, name)

        def write(out: Array) -> None:
            out[...] = fill_value
            for row, array in zip(out, arrays, strict=True):
                where = [slice(size) for size in array.shape]
                if padding.left:
                    where[axis] = slice(width - array.shape[axis], width)
                row[tuple(where)] = array

        columns = [Column(Field((len(arrays), *shape), dtype), write, tensor)]
        if padding.lengths:
            columns.append(Column.of(sizes[:, axis], tensor))
        if padding.mask:
            mask = np.arange(width) < sizes[:, axis, None]
            columns.append(Column.of(mask[:, ::-1] if padding.left else mask, tensor))
        return columns


def _checked(option: Any, check: Callable[[Any], bool]) -> bool | dict[Hashable, bool]:
    if isinstance(option, Mapping):
        return {field: check(value) for field, value in option.items()}
    return check(option)


def _is_left(side: Any) -> bool:
    if side not in ("right", "left"):
        raise OptionError(f'side must be "right" or "left", not {side!r}.')
    return bool(side == "left")


def _fill_value(value: Any, dtype: DType, name: str) -> Array:
    if dtypes.category(dtype) == "other":
        return np.zeros((), dtype)
    huge = isinstance(value, int) and not -(2**63) <= value < 2**64
    with np.errstate(all="ignore"):
        fill_value = np.array(float(value) if huge else value).astype(dtype)
    held = fill_value.item()
    if dtypes.category(dtype) in ("integer", "boolean"):
        fits = held == value
    else:  # rounding is fine
        fits = cmath.isnan(held) == math.isnan(value) and cmath.isinf(held) == math.isinf(value)
    if not fits:
        raise CastError(
            f"Pad's value {value!r} does not fit {name}, which is {dtype}. "
            "Give each field its own, as in Pad({'labels': -100})."
        )
    return fill_value
