"""Finding a video's frames by number, and decoding no more than they need."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import av
import numpy as np

from asyncloader._codecs.undecodable import Undecodable

_REORDERING_CODECS = {"h264", "hevc", "vvc", "vc1", "wmv3", "mpeg1video", "mpeg2video", "mpeg4"}
_MAX_MOVE = 64  # frames between the places where one is stored and shown
_MAX_DELAY = 16  # frames that an H.264 decoder may hold back
_PLACEHOLDER_BYTES = 24  # an MPEG-4 packet that codes no picture is no longer than this
_INTERLACED = range(2, 6)  # of FFmpeg's field orders
_UNREFERENCED_SLICE, _SIDE_UNITS = 1, {6, 9, 12}  # H.264's NAL headers: SEI, delimiter and filler


class Track:
    """The frames of one stream, numbered in the order in which a full decode gives them.

    Each packet's timestamp is replaced by its position in the file. The decoder copies that to the
    frame, so every frame says which packet it came from, and nothing rests on seeking.
    """

    def __init__(self, codec: Any, packets: list[Any], max_pixels: int, *, is_avi: bool) -> None:
        self._codec, self._max_pixels = codec, max_pixels
        self._check_size(codec)
        codec.thread_count = 1
        # FFmpeg counts the padding of rows as pixels.
        padded = min(2 * max_pixels + 2**16, 2**31 - 1)
        # H.264 marks each frame that it repairs, and "explode" would refuse whole open GOPs.
        detect = "crccheck" if codec.name == "h264" else "crccheck+explode"
        codec.options = {"err_detect": detect, "max_pixels": str(padded)}
        # A recording may begin between two keyframes.
        self._packets = list(itertools.dropwhile(lambda packet: not packet.is_keyframe, packets))
        self._keyframes = [n for n, packet in enumerate(self._packets) if packet.is_keyframe]
        self._times = [packet.pts for packet in self._packets]
        # An edit list hides frames, which others may still depend on.
        shown = [n for n, packet in enumerate(self._packets) if not packet.is_discard]
        for position, packet in enumerate(self._packets):
            if packet.is_discard:
                packet = self._packets[position] = _visible(packet)
            packet.pts = packet.dts = position
        if not shown:
            raise Undecodable("it has no frames" if self._packets else "it has no keyframe")
        self._is_timed = self._has_true_times(shown, is_avi)
        if self._is_timed:
            self._order = sorted(shown, key=self._times.__getitem__)
            if codec.name == "h264":  # which may not state this, and drops frames while it learns
                delay = max(at - shown[number] for number, at in enumerate(self._order))
                codec.reorder_depth = min(delay, _MAX_DELAY)
        else:
            decoded = (frame.pts for frame in self._decode(range(len(self._packets))))
            self._order = list(filter(set(shown).__contains__, decoded))

    def __len__(self) -> int:
        return len(self._order)

    def _has_true_times(self, shown: list[int], is_avi: bool) -> bool:
        """Whether each packet is one frame, whose timestamp gives its place."""
        times = [self._times[position] for position in shown]
        if None in self._times or len(set(times)) < len(times) or min(times) < self._times[0]:
            return False
        name = self._codec.name
        if name == "mpeg4" and any(packet.size <= _PLACEHOLDER_BYTES for packet in self._packets):
            return False
        if name == "vp8" and not all(memoryview(packet)[0] & 0x10 for packet in self._packets):
            return False  # that bit is clear in a frame that is never shown
        if name == "h264" and self._codec.field_order in _INTERLACED:
            return False  # a packet may be half of a frame
        moves = np.abs(np.argsort(times) - np.arange(len(times))).max()
        if moves > (_MAX_MOVE if name in _REORDERING_CODECS else 0):
            return False  # the clock jumps back, as where two recordings were joined
        if name in _REORDERING_CODECS and (is_avi or not moves):
            # AVI stores no times of display, and a stream that was copied from it has none either.
            list(self._decode([0]))
            return not self._codec.has_b_frames
        return True

    def frames(self, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Yield `(index in numbers, frame)` for these ascending frame numbers."""
        if not self._is_timed:  # Only decoding from the start is then sure to give the same frames.
            decoded, shown = self._decode(range(len(self._packets))), set(self._order)
            frames = enumerate(frame for frame in decoded if frame.pts in shown)
            chosen = (frame for number, frame in frames if number in numbers)
            for index in range(len(numbers)):
                if (frame := next(chosen, None)) is None:
                    raise Undecodable(f"it is damaged, since frame {numbers[index]} is missing")
                yield index, frame
            return
        wanted = {self._order[number]: index for index, number in enumerate(numbers)}
        runs: list[range] = []
        for position in wanted:
            start, stop = self._keyframe_for(position), position + 1
            while runs and start < runs[-1].stop:
                joined = runs.pop()
                start, stop = min(start, joined.start), max(stop, joined.stop)
            runs.append(range(start, stop))
        try:
            for run in runs:
                yield from self._pick(run, wanted)
        except (av.FFmpegError, Undecodable):
            # A container may mark a keyframe at which decoding cannot start. Damage fails again.
            if wanted:
                yield from self._pick(range(max(wanted) + 1), wanted)

    def _keyframe_for(self, position: int) -> int:
        """In an open GOP, a frame that is shown before its keyframe needs the previous one."""
        index = bisect.bisect_right(self._keyframes, position) - 1
        if index and self._times[position] < self._times[self._keyframes[index]]:
            index -= 1
        return self._keyframes[index]

    def _pick(self, run: range, wanted: dict[int, int]) -> Iterator[tuple[int, Any]]:
        """Decode a run of packets, and take each frame that is yielded out of `wanted`."""
        times, latest = self._times, None
        # Frames that are shown before the first keyframe depend on earlier ones.
        first = run.start
        rest = itertools.dropwhile(lambda n: first and times[n] < times[first], run[1:])
        needed = [first, *(n for n in rest if n in wanted or self._is_reference(n))]
        for frame in self._decode(needed):
            if frame.pts in wanted:
                if latest is not None and times[frame.pts] < latest:
                    raise Undecodable("it is damaged, since its frames and times disagree in order")
                latest = times[frame.pts]
                yield wanted.pop(frame.pts), frame
        for position in wanted:
            if position in run:
                number = self._order.index(position)
                raise Undecodable(f"it is damaged, since frame {number} cannot be decoded")

    def _is_reference(self, position: int) -> bool:
        """Whether other frames may depend on a packet. Only H.264 says so in a simple way."""
        if self._codec.name != "h264":
            return True
        data, settings = bytes(self._packets[position]), self._codec.extradata or b""
        if len(settings) > 4 and settings[0] == 1:  # each unit follows its length, not a start code
            headers, at, width = set(), 0, settings[4] % 4 + 1
            while at + width < len(data):
                headers.add(data[at + width])
                at += width + int.from_bytes(data[at : at + width])
        else:
            headers = {unit[0] for unit in data.split(b"\0\0\1")[1:] if unit}
        return headers - _SIDE_UNITS != {_UNREFERENCED_SLICE}

    def _decode(self, positions: Sequence[int]) -> Iterator[Any]:
        self._codec.flush_buffers()
        for packet in [*map(self._packets.__getitem__, positions), None]:
            for frame in self._codec.decode(packet):
                self._check_size(frame)
                if frame.is_corrupt or frame.pts is None:
                    raise Undecodable("it is damaged, since a frame cannot be decoded in full")
                yield frame

    def _check_size(self, picture: Any) -> None:
        if picture.height * picture.width > self._max_pixels:
            raise Undecodable(
                f"its frames have {picture.height} by {picture.width} pixels, and max_pixels is "
                f"{self._max_pixels:,}. Raise that if you trust the file"
            )


def _visible(packet: Any) -> Any:
    """A copy whose frame the decoder hands over, so that damage in it can be seen."""
    copy = av.Packet(packet.size)
    copy.update(packet)
    copy.is_keyframe = packet.is_keyframe
    for side_data in packet.iter_sidedata():
        copy.set_sidedata(side_data)
    return copy
