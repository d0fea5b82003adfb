"""The first directory of a TIFF file or of EXIF data.

Pillow reports a damaged one through `warnings`, which no thread can silence for itself alone.
"""

import struct
from collections.abc import Iterator

_ORIENTATION = 274
_WIDTHS = (0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8, 8, 8)  # bytes, by a tag's type


def _entries(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each tag, with the start and the end of its value."""
    order = "<" if data.startswith(b"II") else ">"
    count, word = "QQ" if b"+" in data[2:4] else "HI"  # BigTIFF has wider numbers
    inline, entry = struct.calcsize(order + word), struct.Struct(f"{order}HH2{word}")
    (at,) = struct.unpack_from(order + word, data, inline)
    (entries,) = struct.unpack_from(order + count, data, at)
    at += struct.calcsize(order + count)
    for _ in range(entries):
        tag, kind, values, start = entry.unpack_from(data, at)
        at += entry.size
        size = values * _WIDTHS[kind] if kind < len(_WIDTHS) else 0
        if size <= inline:
            start = at - inline
        yield tag, start, start + size
    yield 0, at, at + inline  # the link to the next directory


def orientation(exif: bytes) -> int:
    """The orientation, or 1 where it is missing or damaged: a viewer still shows the image."""
    exif = exif.removeprefix(b"Exif\0\0")
    try:
        for tag, start, end in _entries(exif):
            if tag == _ORIENTATION:
                value = int.from_bytes(exif[start:end], "little" if exif[:2] == b"II" else "big")
                return value if 1 <= value <= 8 else 1
    except (struct.error, OverflowError):
        pass
    return 1


def is_whole(data: bytes) -> bool:
    """Whether the directory and all of its values lie inside `data`."""
    try:
        return all(end <= len(data) for _, _, end in _entries(data))
    except (struct.error, OverflowError):
        return False
