"""A seekable stream over ranged reads."""

import errno
import io
import os
from typing import Any

from asyncloader.datasets._io.file import Bytes, File

_LEAST = 1 << 17
_MOST = 1 << 24


class RangeStream(io.RawIOBase):
    """It fetches further ahead for as long as its reader moves on without skipping much."""

    def __init__(self, file: File, most: int = _MOST) -> None:
        self._file = file
        self._most = most
        self._position = self._start = 0
        self._held: Bytes = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self._file.path)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        left = self._file.size - self._position
        if left <= 0:
            return 0
        if not 0 <= self._position - self._start < len(self._held):
            skipped = self._position - self._start - len(self._held)
            ahead = min(2 * len(self._held), self._most) if 0 <= skipped < 4 * _LEAST else 0
            length = min(max(len(out), ahead, _LEAST), left)
            (self._held,) = self._file.read_ranges([self._position], [length])
            self._start = self._position
        piece = memoryview(self._held)[self._position - self._start :][: len(out)]
        out[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._held = b""
        super().close()
