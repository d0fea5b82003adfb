"""Reading any part of a file with libsndfile."""

import io
import os
from typing import BinaryIO

import numpy as np
import soundfile

from asyncloader._codecs.audio import formats, limits
from asyncloader._codecs.undecodable import Undecodable
from asyncloader._util import forks
from asyncloader._util.dtypes import Array

Error = soundfile.SoundFileError

_UNKNOWN_LENGTH = 2**63 - 1
_VORBIS_BLOCK = 8192  # the largest


class _File(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Keeps soundfile from seeking after each read, which decodes a FLAC frame again."""
        return False


class _Memory(io.BytesIO):
    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Fails as a real file does. An error could not pass through libsndfile."""
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return -1


# soundfile opens files under one lock, which another thread may hold at a fork.
if opening := getattr(_File, "_sf_error_lock", None):
    forks.renew_in_child(opening, type(opening)._at_fork_reinit)


class Track:
    """An open file. `frames` is 0 if libsndfile cannot tell its length."""

    def __init__(self, file: BinaryIO, kind: str) -> None:
        self._last_page = formats.samples_in_last_ogg_page(file) if kind == "ogg" else 0
        file.seek(0)
        is_local = isinstance(file, io.FileIO)
        # With a descriptor, libsndfile reads without calling back into Python.
        self._file = _File(os.dup(file.fileno()) if is_local else _Memory(file.read()))
        self.rate: int = self._file.samplerate
        self.channels: int = self._file.channels
        is_guess = self._file.subtype.startswith("MPEG")  # as for MP3 inside a WAV file
        self.frames: int = 0 if is_guess else self._file.frames % _UNKNOWN_LENGTH

    def read(self, start: int, stop: int) -> Array:
        """These frames, as `(frames, channels)`."""
        file, first = self._file, start
        if file.format == "FLAC" and stop < self.frames:
            self._check_end()
            file.seek(start)
        elif not soundfile.SoundFile.seekable(file):  # as with GSM and some kinds of ADPCM
            first = 0
        elif start:
            if file.subtype == "VORBIS":  # A seek into the last page lands in the wrong place.
                first = max(0, min(start, self.frames - self._last_page - _VORBIS_BLOCK))
            file.seek(first)
        limits.check_size(stop - first, self.channels)
        out = np.empty((stop - first, self.channels), np.float32)
        if (end := first + file.buffer_read_into(out, "float32")) < stop:
            raise Undecodable(
                f"it is cut short or damaged: it ends after {end:,} of its {self.frames:,} samples"
            )
        if file.format == "OGG" and "reports a hole" in file.extra_info:  # It reads on past one.
            raise Undecodable("it is damaged: some of its pages are missing")
        return out[start - first :]

    def _check_end(self) -> None:
        """FLAC states its length in samples only, so the last of them must be looked for."""
        try:
            self._file.seek(self.frames - 1)
        except Error as error:
            raise Undecodable(
                f"it is cut short or damaged: the last of its {self.frames:,} samples is missing"
            ) from error

    def close(self) -> None:
        self._file.close()
