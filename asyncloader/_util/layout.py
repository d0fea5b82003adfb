"""The shapes of fields, and their offsets in slabs. A slab is one allocation of a batch."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from asyncloader._util import dtypes
from asyncloader.errors import OptionError, OptionTypeError

ALIGNMENT = 256
SHARED_BELOW = 1 << 20


class Field:
    """The `shape` and `dtype` of one field of a sample, such as `Field((28, 28), "uint8")`.

    A single number has the shape `()`. `Field((), object)` holds any Python value, such as text or
    an array whose size varies. `nbytes` is the size of one value, or of a pointer for an object.
    """

    __slots__ = ("dtype", "nbytes", "shape")

    def __init__(self, shape: Iterable[int], dtype: DTypeLike) -> None:
        try:
            shape = tuple(map(operator.index, shape))
        except TypeError:
            raise OptionTypeError(
                f"A Field's shape is a tuple of sizes, such as (128,) or (), not {shape!r}. For "
                "values whose size varies, use object as the dtype and () as the shape."
            ) from None
        if not isinstance(dtype, np.dtype):
            dtype = _parse(dtype)
        self.shape: tuple[int, ...] = shape + dtype.shape  # A subarray dtype adds axes.
        self.dtype: np.dtype[Any] = dtype.base
        self.nbytes: int = math.prod(shape) * dtype.itemsize

    def batched(self, rows: int) -> "Field":
        """The field of a batch of `rows` such samples."""
        return Field((rows, *self.shape), self.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _parse(name: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        return dtypes.parse(name)
    if name is None or dtype.itemsize == 0:
        raise OptionError(
            f"A Field needs a dtype of a known size, not {name!r}. For text or bytes of any "
            "length, use object."
        )
    return dtype


def aligned(nbytes: int) -> int:
    """Round up to a multiple of `ALIGNMENT`."""
    return nbytes + -nbytes % ALIGNMENT


class SlabLayout:
    """The fields that share one allocation, each at an aligned offset."""

    __slots__ = ("members", "nbytes")

    def __init__(self) -> None:
        self.members: list[tuple[int, Field, int]] = []  # leaf number, field, offset
        self.nbytes = 0

    def add(self, leaf: int, field: Field) -> None:
        offset = aligned(self.nbytes)
        self.members.append((leaf, field, offset))
        self.nbytes = offset + field.nbytes


def pack(fields: Sequence[tuple[int, Field]]) -> list[SlabLayout]:
    """Group numbered fields into slabs.

    Keeping a field keeps its whole slab, so only small fields of similar size share one. Twenty
    columns then cost one allocation and one copy, and keeping the labels does not keep the images.
    """
    slabs: dict[tuple[bool, int], SlabLayout] = {}
    for leaf, field in fields:
        shared = field.nbytes < SHARED_BELOW
        key = (shared, field.nbytes.bit_length() if shared else leaf)
        slabs.setdefault(key, SlabLayout()).add(leaf, field)
    return list(slabs.values())
