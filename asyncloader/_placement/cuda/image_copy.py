"""One field of encoded images that is decoded into a batch on a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncloader._codecs.images.encoded import EncodedImage
from asyncloader._codecs.undecodable import Undecodable
from asyncloader._placement.cuda import jpeg_decoder, resize_kernel
from asyncloader._placement.cuda.kernels import Conversion
from asyncloader._placement.cuda.markers import Markers
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field, aligned, pack
from asyncloader.memory import Buffer
from asyncloader.memory._driver import Driver

SCRATCH_BYTES = 256 << 20  # for whole images. A batch that needs more is decoded in groups.
_REFUSED, _UNWRITTEN = "refused by nvJPEG", "left unwritten by nvJPEG"


class EncodedField(Field):
    """The field that encoded images will make."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EncodedField) and super().__eq__(other)

    def __hash__(self) -> int:
        return ~super().__hash__()


class ImageCopy:
    """Like a `SlabCopy`, but for one batch only. Its last device buffer is scratch.

    The scratch holds the conversion's constants, a group's crops, and then the group's pixels.
    While a group is being decoded, its `Markers` use the place of the crops.
    """

    def __init__(
        self,
        leaf: int,
        images: Sequence[EncodedImage],
        shape: tuple[int, ...],
        conversion: Conversion,
        device: int,
        backend: str,
    ) -> None:
        self.device = device
        self.backend = backend
        self.codes = {leaf: resize_kernel.code(conversion)}
        self.outputs = pack([(leaf, Field(shape, conversion.target))])
        self.errors: dict[int, Undecodable] = {}  # by row, of the files that nothing could decode
        self.reasons: list[str] = []  # why the CPU decoded each row; "" where the GPU did
        self._leaf, self._images, self._conversion = leaf, images, conversion
        self._count = math.prod(shape)
        self._sources: list[Array] = []  # of copies, which may not have ended
        constants = conversion.constants
        self._crops_at = aligned(0 if constants is None else constants.nbytes)
        pixels_at = self._crops_at + aligned(len(images) * resize_kernel.CROP.size)
        self._groups: list[dict[int, int]] = [{}]  # each row's offset in the scratch
        at = needed = pixels_at
        for row, image in enumerate(images):
            nbytes = aligned(3 * max(math.prod(image.stored), math.prod(image.size)))
            if at + nbytes > SCRATCH_BYTES and self._groups[-1]:
                self._groups.append({})
                at = pixels_at
            self._groups[-1][row] = at
            needed = max(needed, at := at + nbytes)
        # A pool can serve a few sizes again and again, but not a new one for each batch.
        scratch = max(needed, min(1 << (needed - 1).bit_length(), SCRATCH_BYTES))
        self.device_sizes = [self.outputs[0].nbytes, scratch]

    def enqueue(
        self, driver: Driver, buffers: list[Buffer], kernels: dict[int, Any], stream: Any
    ) -> None:
        out, scratch = buffers[0].ptr, buffers[1].ptr
        conversion, size = self._conversion, self._images[0].size

        def upload(array: Array, offset: int) -> None:
            self._sources.append(array)
            driver.copy(scratch + offset, array.ctypes.data, array.nbytes, stream)

        if conversion.constants is not None:
            upload(conversion.constants, 0)
        for group in self._groups:
            crops = []
            for row, image in self._decode(driver, group, scratch, stream).items():
                if image.pixels is not None:
                    upload(image.pixels, group[row])
                start, *axes = image.crop
                crop = (row, group[row] + start, *axes, *image.switches())
                crops.append(resize_kernel.CROP.pack(*crop))
                self.reasons.append(image.reason)
            if crops:
                upload(np.frombuffer(b"".join(crops), np.uint8), self._crops_at)
                arguments = (out, scratch, scratch, self._count, conversion.inner)
                others = (conversion.channels, scratch + self._crops_at, len(crops), *size)
                threads = len(crops) * math.prod(size)
                driver.launch(kernels[self._leaf], arguments + others, threads, stream)

    def name(self, row: int) -> str:
        return self._images[row].name or f"image {row} of the batch"

    def _decode(
        self, driver: Driver, group: dict[int, int], scratch: int, stream: Any
    ) -> dict[int, EncodedImage]:
        """The images by row. Each has its pixels in the scratch or on the host, or is left out."""
        images = {row: self._images[row] for row in group}
        rows = [row for row, image in images.items() if image.pixels is None]
        if not rows:
            return images
        files = [images[row].data for row in rows]
        targets = [jpeg_decoder.Target(scratch + group[row], *images[row].stored) for row in rows]
        markers = Markers(driver, self.device, scratch, scratch + self._crops_at, targets)
        markers.write(stream)
        # Kernels may still be using the scratch, and only a wait on the host holds the JPEG
        # engine back.
        driver.wait(driver.record(stream.ptr))
        decoded = jpeg_decoder.on(self.device).decode(files, targets, stream)
        if not all(decoded):
            driver.synchronize()  # nothing orders what it wrote before it gave up
        remaining = markers.remaining(stream)
        if any(remaining):
            driver.synchronize()  # a late write must not land on the CPU's pixels
        for row, done, unwritten in zip(rows, decoded, remaining, strict=True):
            if done and not unwritten:
                continue
            try:
                images[row] = images[row].decoded_on_cpu(_UNWRITTEN if done else _REFUSED)
            except Undecodable as error:
                self.errors[row] = error
                del images[row]
        return images
