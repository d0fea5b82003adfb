"""PBM, PGM and PPM. Pillow would rescale a mask, and loop in Python over 16-bit pixels."""

import math
import re

import numpy as np

from asyncloader._codecs.images import pillow
from asyncloader._codecs.images.formats import ImageHeader
from asyncloader._util.dtypes import Array

_COMMENT = rb"#[^\r\n]*+"
_NUMBER = rb"(?:\s|%b)++(\d{1,10})" % _COMMENT
_BITMAP_HEADER, _HEADER = (re.compile(rb"P.%b(?:%b)?\s" % (_NUMBER * n, _COMMENT)) for n in (2, 3))


def read(data: bytes, *, mask: bool) -> ImageHeader:
    """P1 and P4 are bitmaps, P2 and P5 grey, P3 and P6 colour. The first three are in text."""
    kind = data[1] - ord("0")
    is_bitmap = kind in (1, 4)
    if (header := (_BITMAP_HEADER if is_bitmap else _HEADER).match(data)) is None:
        raise ValueError("its header is incomplete")
    width, height, white = (*map(int, header.groups()), 1)[:3]
    if not 0 < white < 65536:
        raise ValueError(f"its largest value is {white}, not 1 to 65535")
    shape = (height, width, 3) if kind in (3, 6) else (height, width)
    dtype = np.dtype(np.uint8 if white < 256 else np.uint16)

    def pixels(shrink: float) -> Array:
        body, count = memoryview(data)[header.end() :], math.prod(shape)
        if kind == 4:
            rows = np.frombuffer(body, np.uint8, height * -(-width // 8)).reshape(height, -1)
            stored = np.unpackbits(rows, axis=1, count=width)
        elif kind > 4:
            stored = np.frombuffer(body, dtype.newbyteorder(">"), count)
        else:
            words = re.findall(rb"\S" if is_bitmap else rb"\S+", re.sub(_COMMENT, b"", body))
            stored = np.fromiter(map(int, words), np.uint16, count)
        if white < np.iinfo(stored.dtype).max and stored.max() > white:
            raise ValueError(f"it has a value above its stated largest, {white}")
        stored = stored.astype(dtype, copy=False).reshape(shape)
        if mask or white == 255:
            return stored
        return pillow.to_8_bits(1 - stored if is_bitmap else stored, white)  # a set bit is black

    return ImageHeader(height, width, 1, None, pixels)
