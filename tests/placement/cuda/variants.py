"""Every conversion that a loader can ask of a GPU."""

import functools
import itertools

from asyncloader._placement.batch_plan import FieldPlan
from asyncloader._placement.cuda import kernels
from asyncloader._util import dtypes
from asyncloader._util.layout import Field
from asyncloader.memory import Device
from asyncloader.transforms import Normalize

DTYPES = [dtypes.parse(name) for name in (*kernels._PLAIN, *kernels._SMALL)]
FLOATS = [dtype for dtype in DTYPES if dtypes.category(dtype) == "floating"]


def move(field, inside, target, device):
    """Normalised to `inside`, unless that is None, and then cast to `target`."""
    affines = []
    if inside is not None:
        normalize = Normalize([0.4, 0.0, -3.0], [0.2, 1.0, 700.0], dtype=inside)
        affines.append(normalize._affine(field, "x"))
    return FieldPlan(0, "x", field, affines, target, device, "cupy", channels_last=False)


@functools.cache
def variants():
    """`(source, inside, target)` and the kernel's source, for those that run on the GPU."""
    found = []
    for source, inside, target in itertools.product(DTYPES, [None, *FLOATS], DTYPES):
        if conversion := move(
            Field((1, 3, 2), source), inside, target, Device("cuda", 0)
        ).on_device:
            found.append(((source, inside, target), conversion.code))
    return found
