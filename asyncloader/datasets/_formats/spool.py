"""Temporary copies of compressed files, for the formats that must read at any offset."""

import contextlib
import errno
import functools
import io
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from asyncloader._util import forks
from asyncloader.datasets._io.file import Bytes, File
from asyncloader.datasets._io.remote.stream import RangeStream
from asyncloader.errors import DownloadError

_PIECE = 1 << 20


class Spool:
    """One nameless file in `TMPDIR` that holds a copy for each file. It pickles empty."""

    def __init__(self) -> None:
        self._lock = forks.lock()
        self._copies: dict[File, tuple[int, int]] = {}  # Each has a descriptor and an offset.
        # A child may read its parent's copies, but must not append to the same file.
        forks.renew_in_child(self, lambda spool: vars(spool).pop("_file", None))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @forks.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def write(self, file: File, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """Store the pieces and pass each on. Only one thread at a time may do this."""
        with _explained(file):
            start = self._file.seek(0, os.SEEK_END)
        for piece in pieces:
            with _explained(file):
                rest = memoryview(piece)
                while rest:
                    rest = rest[self._file.write(rest) :]
            yield piece
        self._copies[file] = self._file.fileno(), start

    def read(
        self, file: File, start: int, length: int, pieces: Callable[[], Iterable[bytes]]
    ) -> bytes:
        """Read from a copy, which is first made from `pieces()` if this process lacks it."""
        with self._lock:
            if file not in self._copies:
                for _ in self.write(file, pieces()):
                    pass
        (fd, offset), data = self._copies[file], b""
        while len(data) < length:  # One call returns at most 2 GiB.
            if not (more := os.pread(fd, length - len(data), offset + start + len(data))):
                raise OSError(errno.EIO, "A temporary copy is shorter than the file's content")
            data += more
        return data


@contextlib.contextmanager
def _explained(file: File) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DownloadError(
            error.errno,
            f"Cannot unpack {file.path!r} into the temporary folder {tempfile.tempdir!r}: "
            f"{error.strerror}. Set TMPDIR to a folder with room for all its content.",
        ) from None


class DecompressedFile(File):
    """The content of a compressed file. Each process decompresses it once, into `spool`."""

    remote = False

    def __init__(self, stored: File, spool: Spool) -> None:
        self._stored, self._spool = stored, spool
        self.path, self.version = stored.path, stored.version
        self.size = sum(map(len, spool.write(stored, self._pieces())))

    def release(self) -> None:
        self._stored.release()

    def _pieces(self) -> Iterator[bytes]:
        with self._stored.open(decompress=True) as stream:
            yield from iter(lambda: stream.read(_PIECE), b"")

    def _open_stored(self) -> io.BufferedReader:
        return io.BufferedReader(RangeStream(self))

    def _read_ranges(self, ranges: list[tuple[int, int]]) -> list[Bytes]:
        check_unchanged(self._stored)
        read = functools.partial(self._spool.read, self._stored)
        return [read(start, end - start, self._pieces) for start, end in ranges]


def check_unchanged(file: File) -> None:
    """Raise if a local file has changed. A remote one is checked by each request instead."""
    file.read_ranges([], [])


def is_on_disk(file: File) -> bool:
    """Whether another library finds the same bytes at the file's path."""
    return not (file.remote or isinstance(file, DecompressedFile))
