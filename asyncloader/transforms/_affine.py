"""Shifting and scaling an array."""

import math

import numpy as np

from asyncloader._kernels.gather import Kernel, affine_kernel
from asyncloader._util.dtypes import Array, DType, channels_last
from asyncloader._util.layout import Field

_CACHE_BYTES = 1 << 20  # rows are done in groups of about this much, so the passes stay in cache


class Affine:
    """`(x - shift) * scale`, rounded after each operation, for arrays of one shape and dtype.

    The native and CUDA kernels do the same operations in the same order, and give the same values.
    """

    def __init__(self, field: Field, shift: Array, scale: Array, axis: int, dtype: DType) -> None:
        fits = field.dtype.itemsize <= 2 or field.dtype == np.float32
        self.work = np.dtype(np.float32 if fits and dtype != np.float64 else np.float64)
        self._field, self._axis, self.dtype = field, axis, dtype
        self.shift, self.scale = shift.astype(self.work), scale.astype(self.work)
        tail = field.shape[axis + 1 :] if shift.size > 1 else ()
        self.inner = math.prod(tail)  # elements in a row that share one channel's constants
        self._shifts = bool(self.shift.any())
        self._shift, self._scale = (
            self._broadcast(values, field.shape, axis) for values in (self.shift, self.scale)
        )
        row = math.prod(field.shape[1:]) * self.work.itemsize
        by_rows = field.shape and (shift.size == 1 or axis > 0)
        self._rows = max(1, _CACHE_BYTES // max(1, row)) if by_rows else None

    def channels_last(self) -> "Affine":
        """The same operation, for those arrays with axis 1 moved to the end."""
        shape = self._field.shape
        axis = channels_last(range(len(shape))).index(self._axis)
        field = Field(channels_last(shape), self._field.dtype)
        return Affine(field, self.shift, self.scale, axis, self.dtype)

    def kernel(self, out: DType) -> Kernel | None:
        """The native kernel that does the work of `apply` row by row, if there is one."""
        if self.work != np.float32 or self.dtype not in (self.work, out) or self._rows is None:
            return None
        shift = self.shift if self._shifts else np.zeros_like(self.shift)  # never -0.0
        return affine_kernel(self._field.dtype, out, shift, self.scale, self.inner)

    def _broadcast(self, values: Array, shape: tuple[int, ...], axis: int) -> Array:
        if values.size == 1:
            return values.reshape(())
        shaped = values.reshape(-1, *[1] * (len(shape) - axis - 1))
        # NumPy is slow over a short last axis, as in HWC, unless the constants fill a longer one.
        if self.inner < 32 and axis > 1:
            return np.broadcast_to(shaped, shape[axis - 1 :]).copy()
        return shaped

    def apply(self, source: Array, out: Array) -> None:
        rows = self._rows
        if rows is None or len(source) <= rows:
            self._apply(source, out)
            return
        for first in range(0, len(source), rows):
            self._apply(source[first : first + rows], out[first : first + rows])

    def _apply(self, source: Array, out: Array) -> None:
        work = out if out.dtype == self.work == self.dtype else np.empty(out.shape, self.work)
        work[...] = source
        if self._shifts:
            np.subtract(work, self._shift, work)
        np.multiply(work, self._scale, work)
        if work is not out:
            out[...] = work.astype(self.dtype, copy=False)
