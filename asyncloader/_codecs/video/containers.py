"""Opening a video's container, and finding out whether it is whole.

FFmpeg takes a cut for the end of the file and passes over parts that it cannot parse. Either
would silently change which frames a clip holds, so its packets are compared with the container.
"""

import io
import itertools
from collections import Counter
from typing import Any

import av
import numpy as np

from asyncloader._codecs import mp4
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
    mp4.check(io.BytesIO(data))  # The other containers have none of its boxes.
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
    # The last packet is PyAV's own. Going past it fails if a stream has appeared on the way.
    read = itertools.takewhile(lambda p: p.size or p.pos is not None, container.demux(stream))
    packets = [packet for packet in read if packet.size]
    kind, stored = container.format.name.split(",")[0], 0
    if kind == "matroska":
        blocks = _count_blocks(data)
        stored = blocks[data[packets[0].pos]] if packets else 0
    elif kind == "mpegts":
        _check_transport(data, stream.id)
    else:
        if kind == "avi":
            _check_chunks(data)
        stored = sum(entry.size > 0 for entry in stream.index_entries)
    if len(packets) < stored:
        raise Undecodable(
            f"{_CUT} or damaged, since only {len(packets)} of its {stored} frames can be read"
        )
    for position, packet in enumerate(packets):
        # FFmpeg also sets this mark just before the place where two MPEG-TS files were joined.
        following = packets[position + 1 : position + 3] if kind == "mpegts" else ()
        if packet.is_corrupt and not any(each.is_keyframe for each in following):
            raise Undecodable(f"{_CUT} or damaged, since part of a frame is missing")
    if kind != "mpegts" and packets and not packets[0].is_keyframe:
        for entry in stream.index_entries[:1]:
            if entry.is_keyframe and entry.timestamp <= (packets[0].pts or 0):
                raise Undecodable("it is damaged, since its first keyframe cannot be read")
    return packets


def _check_transport(data: bytes, identifier: int) -> None:
    """MPEG-TS is a series of small cells, which start with "G" and count from 0 to 15."""
    # 188 bytes may follow a time code or precede a checksum. A recording may begin within a cell.
    for size, start in ((188, 0), (192, 4), (204, 0)):
        cells = np.frombuffer(data, np.uint8)[len(data) % size :].reshape(-1, size)[:, start:]
        if (cells[:, 0] == ord("G")).all():
            break
    else:
        raise Undecodable(f"{_CUT} or damaged, since its packets are not all whole")
    _, high, low, control, extra, flags = cells[:, :6].T.astype(np.int16, order="C")
    own = ((high & 0x1F) << 8 | low == identifier) & (control & 0x10 > 0)
    counter, flags = control[own] & 15, np.where((control & 0x20 > 0) & (extra > 0), flags, 0)[own]
    # The count may start again at a declared break, or at the keyframe of a file that was appended.
    restarts = (flags & 0x80 > 0) | ((flags & 0x40 > 0) & (counter == 0))
    if ((np.diff(counter) % 16 > 1) & ~restarts[1:]).any():
        raise Undecodable("it is damaged, since some of its packets are missing")


def _check_chunks(data: bytes) -> None:
    """An AVI file is a series of RIFF chunks. A writer that cannot seek leaves their sizes out."""
    at = 0
    while data.startswith(b"RIFF", at):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        if size != 0xFFFFFFFF and at + 8 + size > len(data):
            raise Undecodable(_CUT)
        at += 8 + size + size % 2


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
    length = 9 - int.from_bytes(data[at : at + 1]).bit_length()
    if length > 8 or (after := at + length) > len(data):
        raise Undecodable(f"{_CUT} or damaged at byte {at:,}")
    return int.from_bytes(data[at:after]), after
