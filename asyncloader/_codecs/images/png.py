"""PNG through Pillow, with its checksums checked and its text left out."""

import contextlib
import io
import zlib
from collections.abc import Iterator

from PIL.PngImagePlugin import PngImageFile

from asyncloader._codecs.images import pillow, tags
from asyncloader._codecs.images.formats import ImageHeader

_SIGNATURE = 8  # bytes
_DEPTH = 24  # where the header has the bits of each sample
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_END = b"\0\0\0\0IEND\xaeB`\x82"
_MAX_PROFILE = 1 << 24  # bytes, about the most that a JPEG can hold


def read(data: bytes, *, mask: bool) -> ImageHeader:
    """Pillow's global limits refuse a file over a large text or profile, so it sees neither."""
    kept, profile = [memoryview(data)[:_SIGNATURE]], None
    for name, chunk in _chunks(data):
        if name in _TEXT and bytes(chunk[4:13]) != b"tEXtexif\0":  # an early place for EXIF
            continue
        if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise ValueError(f"its chunk {name!r} has a wrong checksum")
        if name == b"iCCP":
            with contextlib.suppress(zlib.error):
                packed = bytes(chunk[8:-4]).partition(b"\0\0")[2]
                profile = zlib.decompressobj().decompress(packed, _MAX_PROFILE)
        else:
            kept.append(chunk)
    image, bits = PngImageFile(io.BytesIO(b"".join([*kept, _END]))), data[_DEPTH]
    # Pillow brings the pixels to 8 bits, but not the colour that stands for transparency.
    if (clear := image.info.get("transparency")) is not None:
        if image.mode == "L" and clear < 2**bits:
            image.info["transparency"] = clear * 255 // (2**bits - 1)
        elif image.mode == "RGB" and bits == 16:
            image.info["transparency"] = tuple(value >> 8 for value in clear)
    return ImageHeader(
        image.height,
        image.width,
        tags.orientation(image.info.get("exif") or b""),
        profile,
        lambda shrink: pillow.numbers(image, bits) if mask else pillow.colours(image),
    )


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The name and the whole of each chunk before the closing one."""
    at = _SIGNATURE
    while (name := data[at + 4 : at + 8]) != b"IEND":
        start, at = at, at + 12 + int.from_bytes(data[at : at + 4])
        if at > len(data):
            raise ValueError("it ends before its last chunk")
        yield name, memoryview(data)[start:at]
