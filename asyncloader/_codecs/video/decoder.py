"""A video file to a clip of the wanted length and size."""

from collections.abc import Sequence
from typing import Any, BinaryIO, Literal

import numpy as np

from asyncloader._codecs.images import geometry
from asyncloader._codecs.images.decoder import Crop
from asyncloader._codecs.undecodable import Undecodable
from asyncloader._util import checks
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import require
from asyncloader._util.rng import rng
from asyncloader.errors import OptionError

Clip = Literal["center", "random", "uniform"]

EXTENSIONS = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts"})
MAX_PIXELS = 40_000_000  # a little more than 8K


def _av() -> Any:
    return require("av", purpose="Decoding video", install="av")


class Decoder:
    """Checked options, and the decoding that they describe. Any thread may call it."""

    def __init__(
        self, frames: int, stride: int, size: Any, crop: Crop, clip: Clip, max_pixels: int
    ) -> None:
        self.frames = checks.integer("frames", frames, minimum=1)
        self.stride = checks.integer("stride", stride, minimum=1)
        self.size, self.crop = checks.size_and_crop(size, crop), crop
        if clip not in ("center", "random", "uniform"):
            raise OptionError(f'clip must be "center", "random" or "uniform", not {clip!r}.')
        if clip == "uniform" and self.stride != 1:
            raise OptionError('clip="uniform" spaces the frames itself, so leave out stride.')
        self.clip = clip
        self.max_pixels = checks.integer("max_pixels", max_pixels, minimum=1)
        _av()

    def draw(self) -> list[float]:
        """Draw the random numbers that choose the current sample's start, and then its crop."""
        is_random = "random" in (self.clip, self.crop)
        return rng().random(1 + geometry.DRAWS).tolist() if is_random else []

    def decode(self, file: BinaryIO, randoms: Sequence[float], out: Array | None = None) -> Array:
        """Decode to uint8 RGB of the shape (T, 3, H, W), into `out` if it is given."""
        av = _av()
        from asyncloader._codecs.video import containers, frames

        data = file.read()
        try:
            with containers.open_container(data) as container:
                stream = containers.video_stream(container)
                packets = containers.read_packets(data, container, stream)
                is_avi = container.format.name == "avi"
                track = frames.Track(stream.codec_context, packets, self.max_pixels, is_avi=is_avi)
                return self._clip(track, randoms, out)
        except av.FFmpegError as error:
            reason = f"FFmpeg: {error.strerror}"
            raise Undecodable(f"it is cut short, damaged or unsupported ({reason})") from error

    def _clip(self, track: Any, randoms: Sequence[float], out: Array | None) -> Array:
        from asyncloader._codecs.video import pixels

        converter = None
        for index, frame in track.frames(self._numbers(len(track), randoms)):
            if converter is None:
                orientation = pixels.orientation_of(frame)
                shape = frame.height, frame.width
                shape = shape[::-1] if geometry.is_sideways(orientation) else shape
                size = self.size or shape
                box = geometry.crop(shape, self.size, self.crop, randoms[1:])
                converter = pixels.Converter(box, size, orientation)
                out = np.empty((self.frames, 3, *size), np.uint8) if out is None else out
            assert out is not None
            converter.write(frame, out[index])
        assert out is not None
        return out

    def _numbers(self, count: int, randoms: Sequence[float]) -> Sequence[int]:
        """Which of the video's `count` frames are in the clip."""
        span = (self.frames - 1) * self.stride + 1
        if count < span:
            raise Undecodable(
                f"it has {count} frames, and frames={self.frames} with stride={self.stride} "
                f"needs {span}"
            )
        if self.clip == "uniform" and self.frames > 1:
            return [round(n * (count - 1) / (self.frames - 1)) for n in range(self.frames)]
        spare = count - span
        start = int(randoms[0] * (spare + 1)) if self.clip == "random" else spare // 2
        return range(start, start + span, self.stride)

    def details(self) -> list[str]:
        names = "frames", "stride", "size", "crop", "clip"
        return [f"{name}={getattr(self, name)!r}" for name in names]
