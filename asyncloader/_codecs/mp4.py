"""Checking the boxes of an MP4 or MOV file, before FFmpeg acts on what they claim."""

import os
from collections.abc import Iterator
from typing import BinaryIO

from asyncloader._codecs.undecodable import Undecodable, cut_short

_MAX_BOXES = 1 << 16  # that are looked at in one parent
_MEDIA = (b"moov", b"trak", b"mdia", b"minf")
# QuickTime may count a sound's decoded samples, and FFmpeg then indexes them in groups.
_SOUND_GROUP = 160
_ONE = (1).to_bytes(4)


def check(file: BinaryIO) -> None:
    """Refuse a file that is cut short, or whose index would be out of all proportion to it."""
    size = file.seek(0, os.SEEK_END)
    for name, _, end in _boxes(file, 0, size):
        # Some cameras and taggers append data of their own, which is no box.
        if end > size and name in (b"moov", b"moof", b"mdat"):
            raise cut_short(size, end)
    for start, end in _find(file, 0, size, _MEDIA):
        heads = {
            name: read_at(file, at, 16)
            for table in _find(file, start, end, (b"stbl",))
            for name, at, _ in _boxes(file, *table)
        }
        count, times = int.from_bytes(heads.get(b"stsz", b"")[8:12]), heads.get(b"stts", b"")
        is_sound = any(_find(file, start, end, (b"smhd",)))
        lasts_one_tick = times[4:8] == times[12:16] == _ONE
        if count > size * (_SOUND_GROUP if is_sound and lasts_one_tick else 1):
            raise Undecodable(f"it is damaged: it claims {count:,} samples in {size:,} bytes")


def read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _boxes(file: BinaryIO, at: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """The name of each box, and where its content starts and claims to end."""
    for _ in range(_MAX_BOXES):
        if at + 8 > end:
            return
        head = read_at(file, at, 16)
        length, width = int.from_bytes(head[:4]) or end - at, 8
        if length == 1:
            length, width = int.from_bytes(head[8:]), 16
        if length < width:
            return
        yield head[4:8], at + width, at + length
        at += length


def _find(file: BinaryIO, at: int, end: int, path: tuple[bytes, ...]) -> Iterator[tuple[int, int]]:
    """The content of each box that these names lead to."""
    if not path:
        yield at, end
        return
    for name, start, stop in _boxes(file, at, end):
        if name == path[0]:
            yield from _find(file, start, min(stop, end), path[1:])
