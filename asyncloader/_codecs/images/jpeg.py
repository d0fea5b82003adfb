"""JPEG through libjpeg-turbo, which reports damage that Pillow and OpenCV hide."""

import io
import re
import struct

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from PIL.JpegImagePlugin import JpegImageFile

from asyncloader._codecs.images import tags
from asyncloader._codecs.images.formats import ImageHeader
from asyncloader._util.dtypes import Array

_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL = (0xC0, 0xC1)
_SCAN, _JFIF, _EXIF, _ICC, _ADOBE = 0xDA, 0xE0, 0xE1, 0xE2, 0xEE
_COLOURS = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
_END = b"\xff\xd9"


def read(data: bytes, *, mask: bool) -> ImageHeader:
    """Parse the header, and keep only the segments that decoding needs.

    libjpeg stops at its first warning, so the harmless causes are removed: stray bytes between
    segments, an unknown JFIF version, and the wrong scan parameters that some phones write.
    """
    kept, profile, exif, frame, sequential, at = [data[:2]], [], b"", b"", False, 2
    while True:
        match = _SEGMENT.search(data, at)
        if match is None or (at := match.start(2) + int.from_bytes(match[2])) > len(data):
            raise ValueError("it ends inside its header")
        marker, body = match[1][0], data[match.end() : at]
        if marker == _SCAN:
            kept += [match[0], body[:-3] + b"\0\x3f\0" if sequential else body]
            break
        if marker == _EXIF and body.startswith(b"Exif\0\0"):
            exif = exif or body
        elif marker == _ICC and body.startswith(b"ICC_PROFILE\0"):
            profile.append(body[12:])  # its number, the count of pieces, and a piece
        elif marker == _JFIF and body.startswith(b"JFIF\0"):
            kept += [match[0], body[:5] + b"\1" + body[6:]]
        elif marker < _JFIF or marker == _ADOBE:
            kept += [match[0], body]
            if marker in _FRAMES:
                frame, sequential = body, marker in _SEQUENTIAL
    if len(frame) < 6:
        raise ValueError("it has no frame header")
    bits, height, width, channels = struct.unpack_from(">BHHB", frame)
    if bits != 8 or channels not in _COLOURS:
        raise ValueError(f"it has {channels} channels of {bits} bits, not 1, 3 or 4 of 8")

    def pixels(shrink: float) -> Array:
        shrink = 1 if mask else shrink  # a smaller scale blends the pixels
        # Only these scales have SIMD code: 5/8 is slower than the full size.
        factor = next((factor for factor in (8, 4, 2) if factor <= shrink), 1)
        stream = b"".join([*kept, memoryview(data)[at:]])
        array = _decode(
            stream,
            _COLOURS[channels],
            min_height=-(-height // factor),
            min_width=-(-width // factor),
            fastupsample=shrink >= 1.5,  # shrinking smooths the chroma anyway
        )
        return array[..., 0] if channels == 1 and array.ndim == 3 else array

    icc = b"".join(piece[2:] for piece in sorted(profile))
    return ImageHeader(height, width, tags.orientation(exif) if exif else 1, icc or None, pixels)


def _decode(stream: bytes, colours: str, **options: int) -> Array:
    array: Array
    try:
        array = simplejpeg.decode_jpeg(stream, colours, **options)
    except ValueError as error:
        if "subsampling" in str(error) and _END in stream:  # TurboJPEG knows only the usual kinds
            return np.asarray(JpegImageFile(io.BytesIO(stream)))
        if not _is_padded(stream, str(error)):
            raise
        array = simplejpeg.decode_jpeg(stream, colours, strict=False, **options)
    return ~array if colours == "CMYK" else array  # stored inverted, as Photoshop does


def _is_padded(stream: bytes, message: str) -> bool:
    """Whether all that is wrong is zeros after the last pixel. Other left-overs mean damage."""
    match = _LEFT_OVER.search(message)
    return match is not None and bytes(int(match[1])) + _END in stream
