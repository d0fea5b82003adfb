"""Ordinary, pageable memory."""

from typing import Any

import numpy as np

from asyncloader.errors import OutOfMemory
from asyncloader.memory._device import Device
from asyncloader.memory._resource import Buffer, OwnedMemory, check_request

_HUGE_PAGE = 2 << 20
_HUGE_FROM = 4 << 20  # where NumPy starts to ask Linux for huge pages


class HostMemory(OwnedMemory):
    """Pageable memory from NumPy's allocator. Large blocks start on a huge page."""

    device = Device("cpu")
    host_accessible = True
    device_accessible = False

    def __init__(self) -> None:
        self._live = set()

    def allocate(self, nbytes: int, *, alignment: int = 256, stream: Any = None) -> Buffer:
        nbytes, alignment = check_request(nbytes, alignment)
        if nbytes >= _HUGE_FROM:
            alignment = max(alignment, _HUGE_PAGE)
        try:
            block = np.empty(nbytes + alignment, np.uint8)
        except (MemoryError, ValueError) as error:  # ValueError: more than an address can reach
            held = sum(buffer.nbytes for buffer in self._live.copy())
            raise OutOfMemory(
                f"The system refused {nbytes:,} bytes of host memory, with {held:,} in use from "
                "this resource. Use smaller batches, or keep fewer of them."
            ) from error
        start = block.ctypes.data
        buffer = Buffer(start + -start % alignment, nbytes, block)
        self._live.add(buffer)
        return buffer

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
