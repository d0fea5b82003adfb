"""The formats other than JPEG, through Pillow."""

import importlib
import io
import zlib
from typing import Any

import numpy as np
from PIL import Image

from asyncloader._codecs.images import tags
from asyncloader._codecs.images.formats import ImageHeader
from asyncloader._util.dtypes import Array

_BITS, _COMPRESSION, _PHOTOMETRIC = 258, 259, 262  # TIFF tags
_DEFLATE = (8, 32946)
_EXTENTS = ((273, 279), (324, 325))  # the offsets and sizes of strips, and of tiles


def read(data: bytes, kind: str, *, mask: bool) -> ImageHeader:
    """The first frame: its stored numbers if it is a `mask`, else its colours over white."""
    # Image.open would apply Pillow's global pixel limit, and try other formats after a failure.
    opener = getattr(importlib.import_module(f"PIL.{kind}ImagePlugin"), f"{kind}ImageFile")
    if kind == "Tiff" and not tags.is_whole(data):
        raise ValueError("it ends before its directory does")
    if kind == "Png":
        opener(io.BytesIO(data)).verify()  # loading does not look at the pixels' checksums
    image = opener(io.BytesIO(data))
    if _end_of_pixels(image, kind) > len(data):
        raise ValueError("it ends before its pixels do")
    # Pillow turns a TIFF upright by itself.
    orientation = 1 if kind == "Tiff" else tags.orientation(image.info.get("exif") or b"")
    profile = None if mask or image.mode == "LAB" else image.info.get("icc_profile")

    def pixels(shrink: float) -> Array:
        if kind == "Tiff" and image.tag_v2.get(_COMPRESSION) in _DEFLATE:
            _check_deflate(image, data)
        return _numbers(image) if mask else _colours(image)

    return ImageHeader(image.height, image.width, orientation, profile, pixels)


def _extents(tiff: Any) -> list[tuple[int, int]]:
    pairs = (zip(*(tiff.tag_v2.get(tag, ()) for tag in pair), strict=False) for pair in _EXTENTS)
    return [(start, start + size) for extents in pairs for start, size in extents]


def _check_deflate(tiff: Any, data: bytes) -> None:
    """libtiff stops once it has enough bytes, before the checksum that would show damage."""
    room = 16 * (tiff.height + 1024) * (tiff.width + 1024)  # the last strips and tiles are padded
    for start, end in _extents(tiff):
        inflater = zlib.decompressobj()
        room -= len(inflater.decompress(memoryview(data)[start:end], room))
        if not inflater.eof or room == 0:
            raise ValueError("its compressed pixels do not end where they should")


def _end_of_pixels(image: Any, kind: str) -> int:
    """Used to find truncation before libtiff prints it or LOAD_TRUNCATED_IMAGES hides it."""
    if kind == "Bmp" and image.tile[0].codec_name == "raw":
        tile = image.tile[0]
        return int(tile.offset + tile.args[1] * image.height - 3)  # a row has padding
    return max((end for _, end in _extents(image)), default=0) if kind == "Tiff" else 0


def _numbers(image: Any) -> Array:
    if image.mode not in ("1", "L", "P", "I") and not image.mode.startswith("I;16"):
        raise ValueError(f"a mask must be a palette or grey image, and this one is {image.mode}")
    array = np.asarray(image)
    if image.mode == "1":
        return np.minimum(array.view(np.uint8), 1)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _colours(image: Any) -> Array:
    if image.mode in ("I", "F"):
        raise ValueError("its pixels are signed, 32-bit or floating-point, with no set white")
    if image.mode.startswith("I;16"):
        return _from_16_bit_grey(image)
    flat = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return np.asarray(image if image.mode == flat else image.convert(flat))


def _from_16_bit_grey(image: Any) -> Array:
    """Pillow's own conversion clips at 255 instead of scaling."""
    tiff = getattr(image, "tag_v2", {})
    white = 2 ** tiff.get(_BITS, (16,))[0] - 1
    stored = np.asarray(image)
    grey: Array = ((stored.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 255
    return ~grey if tiff.get(_PHOTOMETRIC) == 0 else grey
