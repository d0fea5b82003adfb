"""One host slab that goes to a GPU in one copy."""

import numpy as np

from asyncloader._placement.cuda.kernels import Conversion
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field, SlabLayout, pack

_CONSTANTS = -1  # in place of a leaf's number


class SlabCopy:
    """If each member has a conversion, kernels write the results into the `outputs` slabs."""

    def __init__(
        self, layout: SlabLayout, device: int, backend: str, conversions: dict[int, Conversion]
    ) -> None:
        self.device = device
        self.backend = backend
        self.conversions = conversions
        self.codes = {leaf: conversion.code for leaf, conversion in conversions.items()}
        self.members = list(layout.members)
        self.offsets = {leaf: offset for leaf, _, offset in self.members}
        # A kernel's constants are copied in the same slab, so they need no allocation.
        self.constant_offsets: dict[int, int] = {}
        for leaf, conversion in conversions.items():
            if (constants := conversion.constants) is not None:
                layout.add(_CONSTANTS, Field(constants.shape, constants.dtype))
                self.constant_offsets[leaf] = layout.members[-1][2]
        self.nbytes = layout.nbytes
        self.outputs = [layout]
        if conversions:
            self.outputs = pack(
                [(leaf, Field(f.shape, conversions[leaf].target)) for leaf, f, _ in self.members]
            )
        # What a copy allocates on the GPU. The last is its destination.
        layouts = [*self.outputs, layout] if conversions else self.outputs
        self.device_sizes = [max(1, each.nbytes) for each in layouts]

    def write_constants(self, slab: Array) -> None:
        for leaf, offset in self.constant_offsets.items():
            constants = self.conversions[leaf].constants
            assert constants is not None
            slab[offset : offset + constants.nbytes] = constants.view(np.uint8)
