"""Finding the images that a decoder did not write, although it reported success.

nvImageCodec takes one status of the JPEG engine for a whole batch, and the engine is known to pass
over images (https://github.com/MrNeRF/LichtFeld-Studio/pull/1924). Reused scratch would then give
the pixels of an earlier file. So the end of each image gets a marker, which decoding must replace.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncloader._placement.cuda.jpeg_decoder import Target
from asyncloader.memory._driver import Driver

_LENGTH = 8
# The colours of these pixels are too far apart for neighbours in a photograph. An image that does
# end in them is only decoded again on the CPU.
CODE = """
extern "C" __global__ void convert(
    unsigned char* __restrict__ found, unsigned char* __restrict__ scratch,
    const long long* constants, unsigned long long count, unsigned long long writes
) {
    const unsigned long long stride = (unsigned long long)gridDim.x * blockDim.x;
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
        unsigned char* end = scratch + constants[i];
        unsigned long long seen = 0;
        for (int k = 0; k < 8; ++k) {
            if (writes) end[k] = (unsigned char)(0x0bf213e905fa11edull >> 8 * k);
            seen |= (unsigned long long)end[k] << 8 * k;
        }
        found[i] = seen == 0x0bf213e905fa11edull;
    }
}
"""


class Markers:
    """The markers of some targets in the scratch. `table` has nine free bytes for each of them."""

    def __init__(
        self, driver: Driver, device: int, scratch: int, table: int, targets: Sequence[Target]
    ) -> None:
        self._driver, self._kernel = driver, driver.load(CODE, device)
        self._scratch, self._table = scratch, table
        ends = [t.ptr - scratch + max(0, 3 * t.height * t.width - _LENGTH) for t in targets]
        self._offsets = np.array(ends, np.int64)
        self._found = np.empty(len(targets), np.bool_)
        self._found_at = table + self._offsets.nbytes

    def write(self, stream: Any) -> None:
        self._driver.copy(self._table, self._offsets.ctypes.data, self._offsets.nbytes, stream)
        self._launch(stream, writes=True)

    def remaining(self, stream: Any) -> list[bool]:
        """Which targets still have their marker, once the stream's work has ended."""
        driver, found = self._driver, self._found
        self._launch(stream, writes=False)
        driver.wait(driver.record(stream.ptr))  # or the copy to pageable memory would spin
        driver.copy(found.ctypes.data, self._found_at, found.nbytes, stream)
        driver.wait(driver.record(stream.ptr))
        return list(map(bool, found))

    def _launch(self, stream: Any, *, writes: bool) -> None:
        count = len(self._found)
        arguments = (self._found_at, self._scratch, self._table, count, int(writes))
        self._driver.launch(self._kernel, arguments, count, stream)
