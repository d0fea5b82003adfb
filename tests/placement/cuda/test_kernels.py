"""The kernels' own source, run on the CPU, gives the bits that the host's conversion gives."""

import numpy as np
import pytest

from asyncloader._util import dtypes
from asyncloader._util.layout import Field
from asyncloader.memory import Device
from tests.placement.cuda import host_kernels
from tests.placement.cuda.variants import DTYPES, move, variants


@pytest.fixture(scope="module")
def compiled():
    codes = list({code: None for _, code in variants()})
    return dict(zip(codes, host_kernels.build(codes), strict=True))


def hard_values(dtype):
    """Every value of a narrow type. Of a wide one: its limits, ties of every precision, noise."""
    if dtype == np.bool_:
        return np.array([False, True])
    bits = np.dtype(f"u{dtype.itemsize}")
    if dtype.itemsize <= 2:
        return np.arange(1 << 8 * dtype.itemsize).astype(bits).view(dtype)
    noise = np.frombuffer(np.random.default_rng(0).bytes(2000 * dtype.itemsize), bits)
    ties = np.ravel([[1 + 2.0**-m, 1 + 3 * 2.0**-m, 2 - 2.0**-m] for m in [*range(1, 13), 24]])
    if dtype.kind == "f":
        scales = 2.0 ** np.r_[-150:-124, -26:18, 126:129]
        ends = [0, np.inf, np.nan, np.finfo(dtype).max]
        points = np.r_[np.outer(scales, ties).ravel(), scales, ends]
        points = np.r_[points, -points].astype(dtype)
    else:
        points = np.outer(2.0 ** np.arange(8 * dtype.itemsize - 1), ties).ravel().astype(dtype)
        points = np.r_[points, -points, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)]
    near = points.view(bits)
    return np.concatenate([near - 1, near, near + 1, noise]).view(dtype)


def wrong_places(got, wanted):
    """Any NaN will do for a NaN: GPUs and CPUs differ in its sign and payload."""
    bits = f"u{got.dtype.itemsize}"
    wrong = np.flatnonzero(got.view(bits) != wanted.view(bits))
    if dtypes.category(got.dtype) == "floating":
        wrong = wrong[~(np.isnan(got.ravel()[wrong]) & np.isnan(wanted.ravel()[wrong]))]
    return wrong


@pytest.mark.parametrize("source", DTYPES[:-2], ids=str)
def test_every_conversion_matches_the_host(compiled, source):
    with np.errstate(all="ignore"):
        values = hard_values(source)
        cases = [case for case, _ in variants() if case[0] == source]
        assert len(cases) > 10
        mismatches = []
        for _, inside, target in cases:
            some = values if inside is None else values[:: 1 + len(values) // 2500 * 2]
            array = np.resize(some, (-(-len(some) // 6), 3, 2))
            field = Field(array.shape, source)
            got, wanted = np.empty(array.shape, target), np.empty(array.shape, target)
            move(field, inside, target, Device("cpu")).convert(array, wanted)
            kernel = move(field, inside, target, Device("cuda", 0)).on_device
            constants = 0 if kernel.constants is None else kernel.constants.ctypes.data
            pointers = got.ctypes.data, array.ctypes.data, constants
            compiled[kernel.code](*pointers, array.size, kernel.inner, kernel.channels)
            for at in wrong_places(got, wanted)[:1]:
                mismatches.append(
                    f"{array.flat[at]!r} through {inside} to {target}: "
                    f"{got.flat[at]!r}, not {wanted.flat[at]!r}"
                )
    assert mismatches == []
