"""Which container an audio file has, and whether all of it is there.

Both decoders read most files that were cut short as if they were complete and shorter.
"""

import os
import re
import struct
from typing import BinaryIO

from asyncloader._codecs import mp4
from asyncloader._codecs.mp4 import read_at
from asyncloader._codecs.undecodable import Undecodable, cut_short

NAMES = "WAV, FLAC, MP3, Ogg, AAC, MP4, WebM, AIFF, AU, CAF or SPHERE"
OPUS, SEVERAL_STREAMS = "ogg with Opus", "ogg with several streams"

# Each key is FFmpeg's name of the demuxer. None of these opens another file.
_MAGIC = {
    "wav": rb"(RIFF|RIFX|RF64|BW64)....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp4": rb"....(ftyp|moov|mdat|wide|free|skip)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "aiff": rb"FORM....AIF[FC]",
    "au": rb"\.snd",
    "caf": rb"caff",
    "w64": rb"riff\x2e\x91\xcf\x11",
    "nistsphere": rb"NIST_1A",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "mp3": rb"\0*\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]",
}
_FORMAT = re.compile(b"|".join(b"(?P<%b>%b)" % (k.encode(), v) for k, v in _MAGIC.items()), re.S)
# The first chunk's offset, a chunk's header, how much of that its size counts, and the alignment.
_CHUNKS = {
    b"RIFF": (12, "<4sI", 0, 2),
    b"RIFX": (12, ">4sI", 0, 2),
    b"FORM": (12, ">4sI", 0, 2),
    b"caff": (8, ">4sq", 0, 1),
    b"riff": (40, "<4s12xq", 24, 8),
}
_HEAD = 4096
_MAX_CHANNELS = 0xFFFF  # as in WAV
_MAX_CHUNKS = 1 << 16
_OGG_PAGE = 27 + 255 + 255 * 255  # the largest


def examine(file: BinaryIO) -> str:
    """The format of a complete file: FFmpeg's name for it, or `OPUS` or `SEVERAL_STREAMS`."""
    size, start = file.seek(0, os.SEEK_END), 0
    head = read_at(file, 0, _HEAD)
    for _ in range(16):  # Taggers put ID3 tags before any format, and some leave the old ones.
        if not head.startswith(b"ID3") or len(head) < 10:
            break
        start += 20 if head[5] & 0x10 else 10
        start += sum((byte & 0x7F) << 7 * n for n, byte in enumerate(head[9:5:-1]))
        head = read_at(file, start, _HEAD)
    match = _FORMAT.match(head)
    if not (match or start):
        found = f"it starts with {head[:16]!r}, and no {NAMES} file does"
        raise Undecodable(found if head else "it is empty")
    kind = str(match.lastgroup) if match else "mp3"
    if kind == "mp4":
        mp4.check(file)
    if kind == "caf" and (channels := int.from_bytes(head[44:48])) > _MAX_CHANNELS:
        raise Undecodable(f"it is damaged: it claims {channels:,} channels")
    if kind == "ogg":
        if _last_ogg_pages(file)[1][14:18] != head[14:18]:
            return SEVERAL_STREAMS
        return OPUS if head.startswith(b"OpusHead", 28) else kind
    if size < (end := start + _claimed_size(kind, file, head, size)):
        raise cut_short(size, end)
    return kind


def _claimed_size(kind: str, file: BinaryIO, head: bytes, size: int) -> int:
    """Where the audio should end, or 0 if the file does not say."""
    if head[:4] in _CHUNKS:
        return _end_of_data_chunk(file, size, *_CHUNKS[head[:4]])
    if kind == "wav":  # RF64 keeps the size of the whole file in its first chunk.
        claimed = int.from_bytes(head[20:28], "little", signed=True)
        return claimed + 8 if claimed > 0 else 0
    if kind == "au":
        length = int.from_bytes(head[8:12])
        return 0 if _is_unset(length) else int.from_bytes(head[4:8]) + length
    if kind == "matroska":
        return _end_of_segment(file, size)
    if kind == "mp3" and (xing := re.search(rb"(Xing|Info)\0\0\0[\3\7\13\17]", head[:48])):
        # Some encoders count a final ID3v1 tag, which may since have been removed.
        claimed = int.from_bytes(head[xing.end() + 4 : xing.end() + 8])
        return 0 if claimed - 128 == size else claimed
    if kind == "nistsphere" and b"shorten" not in head[:1024]:
        numbers = re.findall(rb"(?:sample_count|sample_n_bytes|channel_count) -i (\d{1,18})", head)
        if len(numbers) == 3:
            return 1024 + int(numbers[0]) * int(numbers[1]) * int(numbers[2])
    return 0


def _is_unset(length: int) -> bool:
    """A program that writes to a pipe leaves about the largest signed or unsigned length."""
    return 0x7F000000 <= length <= 0x80000100 or 0xFFFFFF00 <= length <= 0xFFFFFFFF


def _end_of_data_chunk(
    file: BinaryIO, size: int, at: int, layout: str, counted: int, alignment: int
) -> int:
    width = struct.calcsize(layout)
    for _ in range(_MAX_CHUNKS):
        if at + width > size:
            break
        name, length = struct.unpack(layout, read_at(file, at, width))
        at += width + max(0, length - counted)
        if name in (b"data", b"SSND"):
            return 0 if _is_unset(length) or length == 2**63 - 1 else at
        at += -at % alignment
    return 0


def _end_of_segment(file: BinaryIO, size: int) -> int:
    """A live recording leaves the size of its Segment unset, and then its parts are added up."""
    at = 0
    for _ in range(_MAX_CHUNKS):
        if at >= size:
            break
        element = read_at(file, at, 18).ljust(18, b"\x80")
        name = element[: 9 - element[0].bit_length()]
        width = 9 - element[len(name)].bit_length()
        unset = (1 << 7 * width) - 1
        length = int.from_bytes(element[len(name) :][:width]) & unset
        at += len(name) + width + (0 if length == unset else length)
        if name == b"\x18\x53\x80\x67" and length != unset:
            break
    return at


def _last_ogg_pages(file: BinaryIO) -> tuple[bytes, bytes]:
    """The headers of the last two pages. Tags may follow them."""
    tail = read_at(file, max(0, file.seek(0, os.SEEK_END) - 2 * _OGG_PAGE), 2 * _OGG_PAGE)
    at = max(0, tail.rfind(b"OggS\0"))
    page = tail[at:]
    if len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27:][: page[26]]):
        raise Undecodable("it is cut short: the page that ends an Ogg stream is missing")
    before = max(0, tail.rfind(b"OggS\0", 0, at))
    return tail[before : before + 27], page[:27]


def samples_in_last_ogg_page(file: BinaryIO) -> int:
    before, last = (int.from_bytes(p[6:14], "little", signed=True) for p in _last_ogg_pages(file))
    return last - before
