"""Gathering and converting rows with the C extension, or with NumPy where that is missing."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# `kernel(source, indices, out)` converts the rows at `indices`, or all rows for None. It returns
# False, and does nothing, if a row of `source` has gaps or `out` is not contiguous.
Kernel = Callable[[Array, Array | None, Array], bool]

native: Any
try:
    native = importlib.import_module("asyncloader._kernels._native")
except ImportError:  # it was installed without a compiler, or this Python cannot load it
    native = None

_TILE = 256  # constants that change with every value are repeated up to about this many


def catch_bus_errors() -> None:
    """From now on, `take` raises `EOFError` if a mapped file has become too short for it."""
    if native:
        native.catch_bus_errors()


def take(source: Array, indices: Array, out: Array) -> None:
    """`out[k] = source[indices[k]]`, for int64 indices. A negative one is an `IndexError` too."""
    alike = source.dtype == out.dtype
    copies = native and alike and not out.dtype.hasobject
    if copies and native.gather(0, b"", 1, source, indices, out):
        return
    if len(indices) and indices.view(np.uint64).max() >= len(source):
        wrong = indices[indices.view(np.uint64) >= len(source)][0]
        raise IndexError(f"Index {wrong} is not one of {len(source)} rows.")
    # `take` would first make a contiguous, aligned copy of any other source.
    if alike and source.flags.c_contiguous and source.flags.aligned:
        source.take(indices, 0, out, "clip")  # the default mode would buffer `out`
    else:
        out[...] = source[indices]


def stacker(samples: Sequence[Any]) -> Callable[[Array], object] | None:
    """A function that stacks the samples into its argument, if they are plain arrays and alike."""
    first = samples[0]
    if not (native and type(first) is np.ndarray and first.dtype.kind in "biufc"):
        return None
    samples, size = tuple(samples), first.nbytes
    if not (first.dtype.isnative and native.stack(samples, size, None)):
        return None
    return lambda out: native.stack(samples, size, out) or np.stack(samples, out=out)


def cast_kernel(source: np.dtype[Any], out: np.dtype[Any]) -> Kernel | None:
    """The kernel for a cast, if there is one."""
    return _kernel(source, out, b"", 1)


def affine_kernel(
    source: np.dtype[Any], out: np.dtype[Any], shift: Array, scale: Array, run: int
) -> Kernel | None:
    """The kernel for `(x - shift) * scale` in float32, if there is one.

    Along a row, each pair of constants serves `run` values, and then the first pair again.
    """
    constants = np.stack([shift, scale]).astype(np.float32)
    if len(shift) == 1 or not run:
        run = 2**62
    elif run < 32:
        constants = constants.repeat(run, axis=1)
        constants, run = np.tile(constants, max(1, _TILE // constants.shape[1])), 1
    return _kernel(source, out, constants.tobytes(), run)


def _kernel(source: np.dtype[Any], out: np.dtype[Any], constants: bytes, run: int) -> Kernel | None:
    pair = pair_of(source, out) if native else None
    if pair is None or (constants and not native.PAIRS[pair][2]):
        return None
    return functools.partial(native.gather, pair, constants, run)


@functools.lru_cache(maxsize=256)
def pair_of(source: np.dtype[Any], out: np.dtype[Any]) -> int | None:
    """The number of the extension's loop between these dtypes, if it has one."""
    if source.isnative and out.isnative:
        for number, (*names, _) in enumerate(native.PAIRS):
            if names == [source.name, out.name]:
                return number
    return None
