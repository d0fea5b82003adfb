"""Checks of the sizes, weights and lengths that samplers take."""

import hashlib
from collections.abc import Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asyncloader._util import checks
from asyncloader._util.permutation import MAX_SIZE
from asyncloader.errors import OptionError, OptionTypeError


def size_of(size: int | Sized) -> int:
    """An integer, or the length of a dataset."""
    return checks.integer("size", len(size) if isinstance(size, Sized) else size, maximum=MAX_SIZE)


def per_sample(name: str, values: ArrayLike) -> NDArray[Any]:
    """`values` as a flat array of finite numbers, none negative."""
    wanted = f"{name} must be a list or array with one number for each sample"
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OptionTypeError(f"{wanted}: {error}") from error
    if array.ndim == 0:
        raise OptionTypeError(f"{wanted}, not a {type(values).__name__}.")
    if array.ndim != 1:
        raise OptionError(f"{wanted}, but its shape is {array.shape}.")
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise OptionTypeError(f"{wanted}, but it holds {array.dtype}.")
    refuse(name, array, ~np.isfinite(array) | (array < 0), "it must be finite and not negative.")
    return array


def refuse(name: str, array: NDArray[Any], bad: NDArray[np.bool_], reason: str) -> None:
    """Raise an error that names the first bad sample, if there is one."""
    if count := np.count_nonzero(bad):
        index = int(bad.argmax())
        others = f" (the first of {count} such samples)" if count > 1 else ""
        raise OptionError(f"{name} gives sample {index} the value {array[index]}{others}: {reason}")


def digest(array: NDArray[Any]) -> str:
    """A fingerprint of the values, the same on machines of either byte order."""
    stored = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return hashlib.sha256(stored.data).hexdigest()[:32]
