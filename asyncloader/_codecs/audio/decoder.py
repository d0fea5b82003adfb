"""An encoded file to samples of the wanted rate, length and channels."""

import contextlib
import errno
import functools
import io
import math
from types import SimpleNamespace
from typing import Any, BinaryIO, Literal

import numpy as np

from asyncloader._codecs.audio import formats
from asyncloader._codecs.audio.limits import MAX_RATE, MAX_SAMPLES, check_size
from asyncloader._codecs.undecodable import Undecodable
from asyncloader._util import checks
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import require
from asyncloader._util.rng import rng
from asyncloader.errors import OptionError

Crop = Literal["center", "random"] | None

# libsndfile guesses the length of some MP3s, and reads only the first of several Ogg streams.
# After a seek in Opus speech, its samples never come back to those of a full decode.
_FFMPEG_ONLY = ("mp3", "aac", "mp4", "matroska", formats.OPUS, formats.SEVERAL_STREAMS)
_FILTER_REACH = 160  # samples of the lower rate, on each side, that soxr's filter takes in


@functools.cache
def _codecs() -> SimpleNamespace:
    """Import the modules that need the `audio` extra."""
    for module in ("soundfile", "soxr", "av"):
        require(module, purpose="Decoding audio", install="soundfile soxr av")
    import soxr

    from asyncloader._codecs.audio import ffmpeg, sndfile

    return SimpleNamespace(ffmpeg=ffmpeg, sndfile=sndfile, resample=soxr.resample)


class Decoder:
    """Checked options, and the decoding that they describe. Any thread may call it."""

    def __init__(
        self, sample_rate: int | None, seconds: float | None, crop: Crop, mono: bool
    ) -> None:
        if sample_rate is not None:
            sample_rate = checks.integer("sample_rate", sample_rate, minimum=1, maximum=MAX_RATE)
        if seconds is not None:
            seconds = checks.seconds("seconds", seconds)
            if not seconds * (sample_rate or MAX_RATE) > 0.5 or (
                seconds * (sample_rate or 1) > MAX_SAMPLES
            ):
                raise OptionError(
                    f"seconds must make from 1 to {MAX_SAMPLES:,} samples, and {seconds} does not."
                )
        if crop not in (None, "center", "random"):
            raise OptionError(f'crop must be None, "center" or "random", not {crop!r}.')
        if crop and seconds is None:
            raise OptionError(f"crop={crop!r} needs seconds= as well.")
        self.sample_rate, self.seconds, self.crop = sample_rate, seconds, crop
        self.mono = checks.flag("mono", mono)
        _codecs()

    @property
    def shape(self) -> tuple[int, int] | None:
        """The shape of every result, if the options settle it."""
        if self.mono and self.sample_rate and self.seconds:
            return 1, round(self.seconds * self.sample_rate)
        return None

    def draw(self) -> float:
        """Where the current sample's window lies, from 0 at the start to 1 at the end."""
        return rng().random() if self.crop == "random" else 0.5 if self.crop else 0.0

    def audio(self, file: BinaryIO, place: float, out: Array | None = None) -> Array:
        """Decode to float32 `(channels, samples)`, into `out` if it is given."""
        if isinstance(file, io.BufferedReader) and isinstance(file.raw, io.FileIO):
            file = file.raw  # libsndfile will move its descriptor.
        kind = formats.examine(file)
        try:
            with contextlib.closing(self._open(file, kind)) as track:
                return self._window(track, place, out)
        except Undecodable:
            raise
        except Exception as error:
            # The disk's faults are not the file's, but a seek to an absurd offset is.
            is_disk = type(error) is OSError and error.errno != errno.EINVAL
            if is_disk or type(error) is MemoryError:
                raise
            reason = getattr(error, "error_string", None) or getattr(error, "strerror", error)
            raise Undecodable(
                f"it is cut short, damaged or unsupported ({kind}: {str(reason).rstrip('.')})"
            ) from error

    def _open(self, file: BinaryIO, kind: str) -> Any:
        codecs = _codecs()
        if kind not in _FFMPEG_ONLY:
            with contextlib.suppress(codecs.sndfile.Error):  # FFmpeg knows more codecs.
                if (track := codecs.sndfile.Track(file, kind)).frames:
                    return track
                track.close()
        whole = self.seconds is None or kind == formats.SEVERAL_STREAMS
        return codecs.ffmpeg.Track(file, kind, whole)

    def _window(self, track: Any, place: float, out: Array | None) -> Array:
        if not 0 < track.rate <= MAX_RATE:
            raise Undecodable(f"its sample rate is {track.rate:,}, and the limit is {MAX_RATE:,}")
        if track.frames <= 0:
            raise Undecodable("it has no samples")
        rate = self.sample_rate or track.rate
        total = (2 * track.frames * rate + track.rate) // (2 * track.rate)  # as soxr rounds
        length = total if self.seconds is None else round(self.seconds * rate)
        channels = 1 if self.mono else track.channels
        check_size(length, channels)
        spare = max(0, total - length)
        start = spare // 2 if self.crop == "center" else int(place * (spare + 1))
        samples = self._resampled(track, rate, start, min(start + length, total))
        if out is None:
            out = np.empty((channels, length), np.float32)
        out[:, : len(samples)] = samples.T
        out[:, len(samples) :] = 0
        return out

    def _resampled(self, track: Any, rate: int, start: int, stop: int) -> Array:
        """That part of the whole track at `rate`, as `(frames, channels)`."""
        if rate == track.rate:
            return self._read(track, start, stop)
        # The part that is read must begin where a sample of each rate falls on the same instant.
        common = math.gcd(rate, track.rate)
        reach = _FILTER_REACH * -(-rate // track.rate)
        periods = max(0, start - reach) // (rate // common)
        end = min(track.frames, (stop + reach) * track.rate // rate + 1)
        samples = self._read(track, periods * (track.rate // common), end)
        skipped = periods * (rate // common)
        resampled: Array = _codecs().resample(samples, track.rate, rate)
        return resampled[start - skipped : stop - skipped]

    def _read(self, track: Any, start: int, stop: int) -> Array:
        samples: Array = track.read(start, stop)
        if not self.mono or track.channels == 1:
            return samples
        with np.errstate(all="ignore"):  # A file of floats may hold infinities.
            # This is many times faster than `mean` along so short an axis.
            mixed: Array = functools.reduce(np.add, samples.T) / np.float32(track.channels)
        return mixed[:, None]

    def details(self) -> list[str]:
        return [f"{name}={value!r}" for name, value in vars(self).items()]
