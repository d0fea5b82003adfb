"""Checks of the indices that users give."""

import operator
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader.errors import OptionTypeError, SampleIndexError


def one(index: Any, length: int, owner: str) -> int:
    """An index in `range(length)`. A negative one counts from the end."""
    try:
        number = operator.index(index)
    except TypeError:
        raise OptionTypeError(
            f"{owner} takes an integer or a slice as an index, not {type(index).__name__}. "
            "For several samples use get_batch(indices) or Subset(dataset, indices)."
        ) from None
    if not -length <= number < length:
        raise SampleIndexError(
            f"Index {number} is out of range for {owner}, which has {length} samples."
        )
    return number + length if number < 0 else number


def many(indices: Any, length: int, owner: str) -> Array:
    """A new int64 array of indices in `range(length)`, from integers or from a boolean mask."""
    array = np.asarray(indices if hasattr(indices, "__getitem__") else list(indices))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise OptionTypeError(
            f"Indices into {owner} must be integers along one axis, "
            f"not {array.dtype} of shape {array.shape}."
        )
    if array.size == 0:
        return np.empty(0, np.int64)
    if array.dtype.kind == "b":
        if len(array) != length:
            raise SampleIndexError(
                f"A mask of {len(array)} values does not fit {owner}, which has {length} samples."
            )
        return np.flatnonzero(array).astype(np.int64, copy=False)
    for extreme in (array.min(), array.max()):
        one(extreme, length, owner)
    checked = array.astype(np.int64)
    checked[checked < 0] += length
    return checked
