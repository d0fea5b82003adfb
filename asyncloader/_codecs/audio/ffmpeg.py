"""Reading any part of a file with PyAV.

Timestamps are too coarse in WebM and only estimates in MP3, so places come from counting samples.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import av
import numpy as np

from asyncloader._codecs.audio import formats
from asyncloader._codecs.audio.limits import check_size
from asyncloader._codecs.undecodable import Undecodable
from asyncloader._util.dtypes import Array

_EVEN_PACKETS = ("aac", "mp3", "mp2", "alac")  # All but the last hold as many samples.
# The samples in an Opus frame, by the top five bits of its packet (RFC 6716, section 3.1).
_OPUS_FRAMES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
# A packet depends on those before it, so decoding starts this many packets and seconds early.
_WARM_UP_PACKETS, _WARM_UP_SECONDS = 32, 0.6
_SPEECH_WARM_UP_SECONDS = 4  # for the modes of Opus that predict from the pitch
_EDGE = 8  # packets, which hold an encoder's delay or its padding
_CUT = "it is cut short: its last packet is incomplete"


def _trim_mp3(packets: list[Any]) -> None:
    """Drop the tags or the padding after the last frame, and refuse a frame that is incomplete."""
    while packets and memoryview(packets[-1])[0] != 0xFF:
        packets.pop()
    for last in packets[-1:]:
        header = bytes(last)[:3]  # It settles the frame's size.
        alike = (each for each in packets if bytes(each).startswith(header))
        if last.size < next(alike).size:
            raise Undecodable(_CUT)


def _opus_samples(packet: Any) -> int:
    first, second = bytes(memoryview(packet)[:2]).ljust(2, b"\0")
    return _OPUS_FRAMES[first >> 3] * (1, 2, 2, second & 63)[first & 3]


def _check_no_gap(packets: list[Any]) -> None:
    """FFmpeg passes over a damaged Ogg page, which would move all that follows."""
    counted = sum(map(_opus_samples, packets[:-1]))
    if packets and packets[-1].pts - packets[0].pts > counted + max(_OPUS_FRAMES):
        raise Undecodable("it is damaged: some of its pages are missing")


class Track:
    """A file's first audio stream. With `whole`, all of it is wanted."""

    def __init__(self, file: BinaryIO, kind: str, whole: bool) -> None:
        file.seek(0)
        # With the demuxer named and no protocol allowed, FFmpeg can open nothing else.
        options = {"protocol_whitelist": "none"}
        self._container = av.open(
            file, "r", kind.split()[0], container_options=options, metadata_errors="ignore"
        )
        self.rate = self.channels = 0
        try:
            self._index(kind, whole)
        except BaseException:
            self.close()
            raise

    def _index(self, kind: str, whole: bool) -> None:
        stream = next(iter(self._container.streams.audio), None)
        if stream is None or stream.codec_context is None:
            raise Undecodable("it has no audio stream that FFmpeg can decode")
        self._codec = stream.codec_context
        self._codec.thread_count = 1
        self._packets = [packet for packet in self._container.demux(stream) if packet.size]
        name = self._codec.codec.canonical_name
        self._is_opus = name == "opus"
        if name == "flac":
            self._codec.options = {"err_detect": "crccheck+explode"}
        if kind == formats.OPUS:
            _check_no_gap(self._packets)
        if kind == "mp3":
            _trim_mp3(self._packets)
        if kind in ("mp4", "aac") and any(packet.is_corrupt for packet in self._packets[-1:]):
            raise Undecodable(_CUT)
        self._decoded: Array | None = None
        if whole or name not in (*_EVEN_PACKETS, "opus") or not self._count():
            self._codec.flush_buffers()
            self._decoded = self._joined(self._frames([*self._packets, None]))
            self.frames = len(self._decoded)
        if kind == "mp4" and stream.duration and stream.time_base:  # The rest is padding.
            self.frames = min(self.frames, round(stream.duration * stream.time_base * self.rate))

    def _count(self) -> bool:
        """Find where each packet ends by decoding the first and last few, if that can be done."""
        packets = self._packets
        if len(packets) < 2 * _WARM_UP_PACKETS:
            return False
        self._head = list(self._frames(packets[:_EDGE]))
        first = [frame.samples for frame in self._head]
        if len(first) < 2:
            return False
        sizes = list(map(_opus_samples, packets)) if self._is_opus else [first[-1]] * len(packets)
        self._ends = list(itertools.accumulate(sizes, initial=sum(first) - sum(sizes[:_EDGE])))[1:]
        self._codec.flush_buffers()
        last = [frame.samples for frame in self._frames(packets[-_EDGE:])]
        self.frames = self._end = self._ends[-_EDGE - 1] + sum(last)
        return bool(last)

    def _frames(self, packets: Iterable[Any]) -> Iterator[Any]:
        for packet in packets:
            for frame in self._codec.decode(packet):
                found = frame.sample_rate, frame.layout.nb_channels
                if self.rate and found != (self.rate, self.channels):
                    raise Undecodable("its sample rate or its channels change part of the way in")
                self.rate, self.channels = found
                yield frame

    def _joined(self, frames: Iterable[Any]) -> Array:
        parts, count = [], 0
        for frame in frames:
            check_size(count := count + frame.samples, self.channels)
            part = frame.to_ndarray()
            parts.append(part if frame.format.is_planar else part.reshape(-1, self.channels).T)
        if not parts:
            raise Undecodable("it has no samples")
        stored: Array = np.concatenate(parts, axis=1).T
        samples = stored.astype(np.float32, copy=False)
        if stored.dtype.kind != "f":
            samples /= 2 ** (8 * stored.itemsize - 1)
            samples -= stored.dtype.kind == "u"
        return samples

    def read(self, start: int, stop: int) -> Array:
        """These frames, as `(frames, channels)`."""
        if self._decoded is not None:
            return self._decoded[start:stop]
        ends = self._ends
        early = bisect.bisect(ends, start - _SPEECH_WARM_UP_SECONDS * self.rate)
        near = self._packets[early : bisect.bisect(ends, start) + 1]
        if not (self._is_opus and any(memoryview(packet)[0] < 128 for packet in near)):
            early = bisect.bisect(ends, start - _WARM_UP_SECONDS * self.rate)
        first = max(0, min(early, bisect.bisect(ends, start) - _WARM_UP_PACKETS))
        last = min(bisect.bisect_left(ends, stop), len(ends) - 1)
        self._codec.flush_buffers()
        samples = self._joined(self._frames(self._packets[first : last + 1]))
        # The decoder drops its delay from the start, so the end is the known place.
        offset = min(ends[last], self._end) - len(samples)
        if offset > start or (first >= _EDGE and offset != ends[first - 1]):
            raise Undecodable("it is damaged: its packets do not hold the samples that they should")
        if first == 0:  # A flush leaves some state, which shows in the first packets.
            head = self._joined(self._head)[: len(samples) + offset]
            samples[-offset : len(head) - offset] = head
        return samples[start - offset : stop - offset]

    def close(self) -> None:
        self._container.close()
