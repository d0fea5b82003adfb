"""Opening a video's container, and finding out whether it is whole.

FFmpeg takes a cut for the end of the file and passes over parts that it cannot parse. Either
would silently change which frames a clip holds, so its packets are compared with the container.
"""

import io
import struct
from collections import Counter
from typing import Any

import av

from asyncloader._codecs.undecodable import Undecodable

_OPTIONS = {
    # Playlists and concat lists are other formats, and without a protocol nothing can be opened.
    "format_whitelist": "mov,matroska,avi,mpegts",
    "protocol_whitelist": "none",
    # Otherwise, opening decodes some frames, of whatever size the file claims.
    "codec_whitelist": "none",
}
_SEGMENT, _CLUSTER, _BLOCK_GROUP, _BLOCK, _SIMPLE_BLOCK = 0x18538067, 0x1F43B675, 0xA0, 0xA1, 0xA3
_CUT = "it is cut short"


def open_container(data: bytes) -> Any:
    if not data:
        raise Undecodable("it is empty")
    try:
        return av.open(io.BytesIO(data), container_options=_OPTIONS, metadata_errors="replace")
    except (av.FFmpegError, ValueError) as error:  # BytesIO refuses a negative position
        raise Undecodable(
            f"it is not a whole MP4, MOV, MKV, WebM, AVI or MPEG-TS file (it starts {data[:16]!r})"
        ) from error


def video_stream(container: Any) -> Any:
    """The first one that is not a cover picture."""
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:
            if stream.codec_context is None:
                raise Undecodable("PyAV has no decoder for its codec")
            return stream
    raise Undecodable("it has no video stream")


def read_packets(data: bytes, container: Any, stream: Any) -> list[Any]:
    """All of the stream's packets, in stored order."""
    packets = [packet for packet in container.demux(stream) if packet.size]
    kind, stored = container.format.name.split(",")[0], 0
    if kind == "matroska":
        blocks = _count_blocks(data)
        stored = blocks[data[packets[0].pos]] if packets else 0
    elif kind == "mpegts":
        # Packets of 192 and 204 bytes add a time code or a checksum to the usual 188.
        if all(data[-size : 1 - size] != b"G" for size in (188, 204) if len(data) > size):
            raise Undecodable(_CUT)
    else:
        (_check_chunks if kind == "avi" else _check_boxes)(data)
        stored = sum(entry.size > 0 for entry in stream.index_entries)
    if len(packets) < stored:
        raise Undecodable(
            f"{_CUT} or damaged, since only {len(packets)} of its {stored} frames can be read"
        )
    if any(packet.is_corrupt for packet in packets):
        raise Undecodable(f"{_CUT} or damaged, since part of a frame is missing")
    return packets


def _check_chunks(data: bytes) -> None:
    """An AVI file is a series of RIFF chunks. A writer that cannot seek leaves their sizes out."""
    at = 0
    while data.startswith(b"RIFF", at):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        if size != 0xFFFFFFFF and at + 8 + size > len(data):
            raise Undecodable(_CUT)
        at += 8 + size + size % 2


def _check_boxes(data: bytes) -> None:
    """An MP4 file is a series of boxes, which some cameras follow with data of their own."""
    at = 0
    while at + 8 <= len(data):
        size, name = struct.unpack_from(">I4s", data, at)
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16])
        if size < 8:
            return
        at += size
        if at > len(data) and name in (b"moov", b"moof", b"mdat"):
            raise Undecodable(_CUT)


def _count_blocks(data: bytes) -> Counter[int]:
    """The number of blocks in each track of a Matroska file."""
    counts: Counter[int] = Counter()
    at, end = 0, len(data)
    while at < end:
        name, after_name = _variable_integer(data, at)
        size, at = _variable_integer(data, after_name)
        marker = 1 << 7 * (at - after_name)
        size = 0 if size == 2 * marker - 1 else size - marker  # all ones: the size is unknown
        if at + size > end:
            raise Undecodable(f"{_CUT} or damaged at byte {after_name:,}")
        if name == _SEGMENT and size:
            end = at + size
        elif name in (_BLOCK, _SIMPLE_BLOCK) and size:
            counts[data[at]] += 1
        if name not in (_SEGMENT, _CLUSTER, _BLOCK_GROUP):
            at += size
    return counts


def _variable_integer(data: bytes, at: int) -> tuple[int, int]:
    """An EBML integer with the bit that marks its length, and the position after it."""
    if at >= len(data) or not data[at]:
        raise Undecodable(f"{_CUT} or damaged at byte {at:,}")
    after = at + 9 - data[at].bit_length()
    return int.from_bytes(data[at:after]), after
