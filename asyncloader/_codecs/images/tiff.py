"""TIFF through Pillow, steered past the layouts that it misreads."""

import io
import re
import zlib
from typing import Any

import numpy as np
from PIL import ExifTags, ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from asyncloader._codecs.images import pillow, tags
from asyncloader._codecs.images.formats import ImageHeader
from asyncloader._util.dtypes import Array

_Tag = ExifTags.Base
_RAW, _LZW, _DEFLATE = 1, 5, (8, 32946)  # values of Compression
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _YCBCR = 0, 1, 6  # of PhotometricInterpretation
_UNSIGNED, _SIGNED = 1, 2  # of SampleFormat
_INTERLEAVED, _PLANAR = 1, 2  # of PlanarConfiguration
_EXTENTS = ((_Tag.StripOffsets, _Tag.StripByteCounts), (_Tag.TileOffsets, _Tag.TileByteCounts))


class _StoredTiff(TiffImageFile):
    """Gives the pixels as they are stored: not turned, and not inverted where white is zero.

    The changes to the tags steer only Pillow. libtiff reads its own from the file.
    """

    def _setup(self) -> None:
        found = self.tag_v2
        self.compression = found.get(_Tag.Compression, _RAW)
        self.bits = found.get(_Tag.BitsPerSample, (1,))[0]
        self.sample_format = found.get(_Tag.SampleFormat, (_UNSIGNED,))[0]
        usual = _WHITE_IS_ZERO if self.bits <= 8 else _BLACK_IS_ZERO  # as in Pillow
        photometric = found.get(_Tag.PhotometricInterpretation, usual)
        found.pop(_Tag.Orientation, None)
        if photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO):
            found[_Tag.PhotometricInterpretation] = _BLACK_IS_ZERO
        if (self.bits, self.sample_format) == (32, _UNSIGNED):  # Pillow has only int32
            found[_Tag.SampleFormat] = (_SIGNED,)
        if found.get(_Tag.SamplesPerPixel, 1) == 1:
            found[_Tag.PlanarConfiguration] = _INTERLEAVED
        is_planar = found.get(_Tag.PlanarConfiguration) == _PLANAR
        if self.compression == _RAW and (is_planar or photometric == _YCBCR):
            found[_Tag.Compression] = _LZW  # Pillow leaves only compressed files to libtiff
        super()._setup()
        self.is_inverted = photometric == _WHITE_IS_ZERO and self.mode != "RGB"
        if is_planar and self.mode in ("LA", "La", "PA", "LAB"):
            raise ValueError(f"Pillow misreads {self.mode} pixels in separate planes")
        if self.use_load_libtiff:  # which gives numbers in the machine's byte order
            rawmode: Any = self.tile[0].args
            pillow.set_rawmode(self, re.sub(r"B(?=[SF]$)", "N", rawmode[0]))

    def load_prepare(self) -> None:
        ImageFile.ImageFile.load_prepare(self)  # without Pillow's global pixel limit

    def load_end(self) -> None:
        """Pillow would turn the image here."""


def read(data: bytes, *, mask: bool) -> ImageHeader:
    """The first page."""
    if not tags.is_whole(data):
        raise ValueError("it ends before its directory does")
    image = _StoredTiff(io.BytesIO(data))
    # A cut is found before libtiff prints it, or LOAD_TRUNCATED_IMAGES hides it.
    if any(end > len(data) for _, end in _extents(image)):
        raise ValueError("it ends before its pixels do")

    def pixels(shrink: float) -> Array:
        if image.compression in _DEFLATE:
            _check_deflate(image, data)
        return _numbers(image) if mask else _colours(image)

    profile = None if image.mode == "LAB" else image.info.get("icc_profile")
    turn = image.getexif().get(_Tag.Orientation, 1)  # from the file's own tag, or its XMP
    return ImageHeader(image.height, image.width, turn if turn in range(9) else 1, profile, pixels)


def _extents(image: _StoredTiff) -> list[tuple[int, int]]:
    pairs = (zip(*(image.tag_v2.get(tag, ()) for tag in pair), strict=False) for pair in _EXTENTS)
    return [(start, start + size) for extents in pairs for start, size in extents]


def _check_deflate(image: _StoredTiff, data: bytes) -> None:
    """libtiff stops once it has enough bytes, before the checksum that would show damage."""
    room = 16 * (image.height + 1024) * (image.width + 1024)  # the last strips and tiles are padded
    for start, end in _extents(image):
        inflater = zlib.decompressobj()
        room -= len(inflater.decompress(memoryview(data)[start:end], room))
        if not inflater.eof or room == 0:
            raise ValueError("its compressed pixels do not end where they should")


def _numbers(image: _StoredTiff) -> Array:
    array = pillow.numbers(image, image.bits)
    dtypes = {(8, _SIGNED): np.int8, (32, _UNSIGNED): np.uint32}
    return array.view(dtypes.get((image.bits, image.sample_format), array.dtype))


def _colours(image: _StoredTiff) -> Array:
    if image.sample_format != _UNSIGNED or image.bits == 32:
        raise ValueError("its pixels are signed, 32-bit or floating-point, with no set white")
    if image.is_inverted and len(image.getbands()) > 1:
        raise ValueError("it has transparency, and white is zero")
    array = pillow.colours(image, image.bits)
    return ~array if image.is_inverted else array
