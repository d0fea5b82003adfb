"""A `File` on disk. It is opened when needed, and only a bounded number are open at a time."""

import errno
import fcntl
import io
import itertools
import mmap
import os
import resource
import struct
import sys
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np

from asyncloader._kernels import gather
from asyncloader._util import filenames
from asyncloader._util.dtypes import Array
from asyncloader.datasets._io import readahead, whole
from asyncloader.datasets._io.file import Bytes, File, Ranges
from asyncloader.errors import DataError, MissingFileError, OptionError

_MAP_ABOVE = 2  # For this many rows or fewer, mapping the file costs more than it saves.
_CLOCK_TICK_NS = 2 * 10**9  # No common file system keeps coarser times.
_GET_GENERATION = 0x80007601 | struct.calcsize("l") << 16  # This is Linux's FS_IOC_GETVERSION.

# The open files, oldest first. Each step on this is atomic under the GIL. A lock could deadlock,
# because a finalizer may call `release`.
_open: "OrderedDict[int, weakref.ref[LocalFile]]" = OrderedDict()
# The path and size of each `LocalFile` in this process, open or not.
_alive: "dict[int, tuple[str, int]]" = {}


def most_open() -> int:
    """A mapped file takes two descriptors, and three quarters of them are left to the program."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if limit == resource.RLIM_INFINITY else max(2, min(limit // 8, 1024))


def _bytes_in_use() -> int:
    return sum(dict(list(_alive.values())).values())


def _generation(fd: int) -> bytes | None:
    """What tells a file from a removed one whose inode it got, if the file system says."""
    with suppress(OSError):
        if sys.platform == "linux":
            return fcntl.ioctl(fd, _GET_GENERATION, bytes(8))
    return None


class Handle:
    """An open file. It closes when its last reference dies, so a read in flight keeps it open."""

    def __init__(self, fd: int, inode: int) -> None:
        self.fd, self.inode = fd, inode
        weakref.finalize(self, os.close, fd).atexit = False
        self.map: mmap.mmap | None = None
        self.reads_in_bulk = False


class LocalFile(File):
    """Every read ends by checking that the path still leads to the same, unchanged file."""

    remote = False

    def __init__(self, path: str) -> None:
        self.path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        fd, status = whole.open_regular(self.path)
        self._generation = _generation(fd)
        os.close(fd)
        self.size, self.version = status.st_size, str(status.st_mtime_ns)
        self._mtime, self._inode, self._host = status.st_mtime_ns, status.st_ino, os.uname()[1]
        # A replacement could share a ctime that is this recent.
        is_recent = time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS
        self._ctime = None if is_recent else status.st_ctime_ns
        self._start()

    def _start(self) -> None:
        """Set up what belongs to this process."""
        self._shared: Handle | None = None
        self._ahead = readahead.ReadAhead()
        _alive[id(self)] = self.path, self.size
        weakref.finalize(self, _alive.pop, id(self), None).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shared": None, "_ahead": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def release(self) -> None:
        _open.pop(id(self), None)
        self._shared = None

    def _open_fd(self) -> tuple[int, int]:
        """Open the file, and return its descriptor and inode."""
        try:
            fd, status = whole.open_regular(self.path)
        except (MissingFileError, OptionError):
            raise self._removed() from None
        # Another inode alone does not prove a replacement. Some FUSE mounts renumber a closed
        # file, which leaves its ctime as it was, and another machine has numbers of its own.
        is_other = status.st_ctime_ns != self._ctime and (
            status.st_ino != self._inode or _generation(fd) != self._generation
        )
        if is_other and os.uname()[1] == self._host:
            os.close(fd)
            raise self._changed(status.st_size)
        return fd, status.st_ino

    def _handle(self) -> Handle:
        """The descriptor that all threads share. Call `_verify` before trusting what it gave."""
        if (handle := self._shared) is not None:
            return handle
        handle = self._shared = Handle(*self._open_fd())
        _open.pop(id(self), None)
        _open[id(self)] = weakref.ref(self)
        with suppress(KeyError):
            for _ in range(len(_open) - most_open()):
                if (oldest := _open.popitem(last=False)[1]()) is not None:
                    oldest._shared = None
        return handle

    def _mapped(self, handle: Handle) -> mmap.mmap:
        """The whole file, mapped for as long as the handle or a view of it lives."""
        if handle.map is None:
            gather.catch_bus_errors()
            try:
                handle.map = mmap.mmap(handle.fd, self.size, access=mmap.ACCESS_READ)
            except ValueError:
                raise self._changed(None) from None
        return handle.map

    def _verify(self, inode: int) -> None:
        """Raise if the file has changed, or if its path leads elsewhere than to the open inode."""
        try:
            status = os.stat(self.path)
        except OSError as error:
            if error.errno not in filenames.NO_FILE:
                raise
            raise self._removed() from None
        size = status.st_size
        if size != self.size or status.st_mtime_ns != self._mtime or status.st_ino != inode:
            raise self._changed(size)

    def _open_stored(self) -> io.BufferedReader:
        return io.BufferedReader(_VerifiedStream(self))

    @contextmanager
    def _scan(self) -> Iterator[BinaryIO]:
        fd, inode = self._open_fd()
        with open(fd, "rb") as stream:
            try:
                yield stream
            finally:
                self._verify(inode)

    def _read_ranges(self, ranges: list[tuple[int, int]]) -> list[Bytes]:
        handle = self._handle()
        pieces: list[Bytes] = []
        for start, end in ranges:
            data = os.pread(handle.fd, end - start, start)
            if len(data) < end - start:  # One call returns at most 2 GiB.
                self._fill(handle, rest := bytearray(end - start - len(data)), start + len(data))
                data += rest
            pieces.append(data)
        self._verify(handle.inode)
        return pieces

    def _read_together(self, requests: Sequence[Ranges]) -> list[Bytes]:
        """One native call gives up the GIL once, where `_read_ranges` does at each system call."""
        if not gather.native:
            return super()._read_together(requests)
        pieces, most = list[Bytes](), max(1, most_open() // 4)
        for first in range(0, len(requests), most):
            group, handles, reads = requests[first : first + most], [], list[tuple[Any, ...]]()
            for file, starts, lengths in group:
                assert isinstance(file, LocalFile)
                handles.append(handle := file._handle())  # This keeps it open.
                reads += zip(itertools.repeat(handle.fd), starts, lengths)
                reads[-1] += (os.fsencode(file.path), file.size, file._mtime, handle.inode)
            # After a failure, the slow way finds out what went wrong.
            pieces += gather.native.read(tuple(reads)) or super()._read_together(group)
        return pieces

    def _read_into(self, ranges: Array, out: Array) -> None:
        handle = self._handle()
        if not (gather.native and gather.native.read_into(handle.fd, ranges, out)):
            super()._read_into(ranges, out)  # After a failure, it finds out what went wrong.
        self._verify(handle.inode)

    def _fill(self, handle: Handle, buffer: Bytes, start: int) -> None:
        left = memoryview(buffer)
        while left:
            count = os.preadv(handle.fd, [left], start)
            if count == 0:
                self._verify(handle.inode)
                raise DataError(f"{self.path!r} ends before byte {start + len(left)}.")
            left, start = left[count:], start + count

    def _is_cold(self, position: int) -> bool:
        handle = self._handle()
        return self._ahead.is_cold(handle.fd, position)

    def _advise(self, indices: Array, offset: int, stride: int, width: int) -> None:
        handle = self._handle()
        if len(indices) > _MAP_ABOVE:
            if not handle.reads_in_bulk and self._ahead.wants_bulk(offset, _bytes_in_use):
                handle.reads_in_bulk = self._ahead.start_bulk(self._mapped(handle))
            if handle.reads_in_bulk:
                return
        readahead.advise(handle.fd, indices * stride + offset, width)

    def _copy_rows(
        self,
        indices: Array,
        out: Array,
        offset: int,
        length: int,
        stride: int,
        inner: tuple[int, ...] | None = None,
    ) -> None:
        handle = self._handle()
        as_bytes = out.reshape(len(out), -1).view(np.uint8)
        if inner is None and len(indices) <= _MAP_ABOVE:
            for index, row in zip(indices.tolist(), as_bytes, strict=True):
                self._fill(handle, row.data, offset + index * stride)
        else:
            if inner is not None or not gather.native:  # Only the kernel survives a SIGBUS.
                self._verify(handle.inode)
            memory, faults = self._mapped(handle), readahead.major_faults()
            shape: tuple[int, ...]
            strides: tuple[int, ...]
            if inner is None:  # As bytes, rows need no alignment.
                shape, into, strides = (length, as_bytes.shape[1]), as_bytes, (stride, 1)
            else:
                shape, into, strides = (length, *out.shape[1:]), out, (stride, *inner)
            try:
                gather.take(np.ndarray(shape, into.dtype, memory, offset, strides), indices, into)
            except EOFError:
                self._verify(handle.inode)
                raise OSError(errno.EIO, os.strerror(errno.EIO), self.path) from None
            if readahead.major_faults() > faults:
                self._ahead.missed()
        self._verify(handle.inode)


class _VerifiedStream(io.FileIO):
    """A descriptor of the caller's own, which checks the file after each read."""

    def __init__(self, file: LocalFile) -> None:
        fd, self._inode = file._open_fd()
        super().__init__(fd)
        self._file, self.name = file, file.path

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer)
        self._file._verify(self._inode)
        return count or 0

    def readall(self) -> bytes:
        data = super().readall()
        self._file._verify(self._inode)
        return data
