"""Which format some bytes are in, and what every format's reader gives."""

import re
from collections.abc import Callable
from typing import NamedTuple

from asyncloader._util.dtypes import Array

EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".tif", ".tiff", ".gif"}
    | {".avif", ".ppm", ".pgm", ".pbm", ".pnm"}
)
NAMES = "JPEG, PNG, WebP, BMP, TIFF, GIF, AVIF or Netpbm"

_SIGNATURES = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG\r\n\x1a\n)|(?P<WebP>RIFF....WEBP)"
    rb"|(?P<Bmp>BM.{13}\0\0\0)|(?P<Tiff>II[*+]\0|MM\0[*+])|(?P<Gif>GIF8[79]a)"
    rb"|(?P<Avif>\0\0\0.ftyp(?:....){0,9}avi[fs])|(?P<Netpbm>P[1-6]\s+(?:#|\d+\s+\d))",
    re.DOTALL,
)


def format_of(data: bytes) -> str | None:
    """The format, spelled as in the name of Pillow's plugin where that reads it."""
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


class ImageHeader(NamedTuple):
    """An image of which only the header has been read."""

    height: int  # as stored, like the pixels
    width: int
    orientation: int  # EXIF's 1 to 8
    profile: bytes | None  # ICC
    # Gives grey (H, W), RGB or CMYK pixels, which may be smaller by up to the factor given.
    pixels: Callable[[float], Array]
