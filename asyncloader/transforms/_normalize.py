"""Scaling and standardising one field of a batch."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from asyncloader._util import checks, dtypes, trees
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.errors import OptionError
from asyncloader.transforms._affine import Affine
from asyncloader.transforms._fields import map_arrays


class Normalize:
    """Computes `(x - mean) / std` on one field. It first scales uint8, and only uint8, to 0..1.

    `mean` and `std` are numbers, or have one value for each entry along `axis`. That axis is 1 in a
    batch of CHW images, -1 for HWC, and 0 in a single CHW sample. `field` is a position, a key or a
    path such as "inputs/image".

    It is fastest at the end of `batch_transform`. There it writes straight into the batch on the
    CPU, or runs after the copy to a GPU. The values are the same wherever it stands.
    """

    thread_safe = True
    """A loader may call it on several threads at once."""

    def __init__(
        self,
        mean: ArrayLike,
        std: ArrayLike,
        *,
        field: Hashable = 0,
        axis: int = 1,
        dtype: Any = "float32",
    ) -> None:
        means, stds = _constants("mean", mean), _constants("std", std)
        if means.size != stds.size and 1 not in (means.size, stds.size):
            raise OptionError(f"mean has {means.size} values but std has {stds.size}.")
        if not stds.all():
            raise OptionError(f"std must not be zero, but is {stds.tolist()}.")
        self._mean, self._std = np.broadcast_arrays(means, stds)
        self._field = field
        self._axis = checks.integer("axis", axis, minimum=-trees.MAX_DEPTH)
        self._dtype = dtypes.parse(dtype)
        if dtypes.category(self._dtype) != "floating":
            raise OptionError(f"Normalize needs a floating dtype, not {self._dtype}.")

    def __call__(self, batch: Any) -> Any:
        """A batch like this one, with the field normalised in a new array."""
        return map_arrays(batch, "Normalize", self._field, self._dtype, self._apply)

    def _apply(self, source: Array, name: str) -> Array:
        out = np.empty(source.shape, self._dtype)
        affine = self._affine(Field(source.shape, source.dtype), name)
        if not ((kernel := affine.kernel(self._dtype)) and kernel(source, None, out)):
            affine.apply(source, out)
        return out

    def _leaves(self, structure: trees.Structure) -> list[int]:
        return trees.select(structure, self._field, "Normalize(field=)")

    def _affine(self, field: Field | None, name: str) -> Affine:
        if field is None or dtypes.category(field.dtype) in ("other", "complex"):
            raise OptionError(f"Normalize needs an array of real numbers, and {name} is not one.")
        rank, count = len(field.shape), self._mean.size
        if count > 1 and not (-rank <= self._axis < rank and field.shape[self._axis] == count):
            raise OptionError(
                f"Normalize has {count} values for axis {self._axis}, but {name} has shape "
                f"{field.shape}. Set axis= to the channels: 1 in a batch of CHW images, -1 for "
                "HWC, 0 in a single CHW sample, and 2 in a batch of video clips."
            )
        top = 255.0 if field.dtype == np.uint8 else 1.0
        axis = self._axis % max(1, rank)
        return Affine(field, self._mean * top, 1 / (self._std * top), axis, self._dtype)

    def __repr__(self) -> str:
        return f"Normalize({self._mean.tolist()}, {self._std.tolist()}, field={self._field!r})"


def _constants(name: str, given: ArrayLike) -> Array:
    try:
        values = np.asarray(given).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise OptionError(f"{name} must be a number or a list of numbers, not {given!r}.") from None
    if values.size == 0 or values.squeeze().ndim > 1 or not np.isfinite(values).all():
        raise OptionError(f"{name} must be finite, with one value or one a channel, not {given!r}.")
    return values.reshape(-1)
