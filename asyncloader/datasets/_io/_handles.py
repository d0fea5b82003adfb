"""Data files that are opened when needed, a bounded number at a time, and must not change."""

import io
import mmap
import os
import resource
import stat
import weakref
from collections import OrderedDict
from contextlib import suppress

from asyncloader.datasets._io import _paths
from asyncloader.errors import DataError, MissingFileError


def _most_open() -> int:
    """A mapped file takes two descriptors, and we leave three quarters to the program."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if limit == resource.RLIM_INFINITY else max(2, min(limit // 8, 1024))


class Handle:
    """An open file. It closes when the last reference dies, so a read in flight keeps it."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.inode = os.fstat(self.fd).st_ino
        self.map: mmap.mmap | None = None
        self.reads_in_bulk = False


# The files that are open, oldest first. Each step on it is atomic under the GIL; a lock could
# deadlock, because `release` may be called from a finalizer.
_open: "OrderedDict[int, weakref.ref[DataFile]]" = OrderedDict()
_alive: "dict[int, tuple[str, int]]" = {}


def bytes_in_use() -> int:
    """The size of all files that this process's datasets stand on, open or not."""
    return sum(dict(list(_alive.values())).values())


class DataFile:
    """A file as it was when the dataset was made. It pickles as its path."""

    def __init__(self, path: str) -> None:
        self.path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            raise _paths.missing(self.path) from None
        if not stat.S_ISREG(status.st_mode):
            raise _paths.not_a_file(self.path)
        if status.st_size == 0:
            raise DataError(f"{self.path!r} is empty (0 bytes).")
        self.size, self._modified = status.st_size, status.st_mtime_ns
        self._handle: Handle | None = None
        self._register()

    def _register(self) -> None:
        _alive[id(self)] = self.path, self.size
        weakref.finalize(self, _alive.pop, id(self), None).atexit = False

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._register()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_handle": None}

    def stream(self) -> io.BufferedReader:
        """A file object of the caller's own, for headers."""
        return open(self.path, "rb")

    def handle(self) -> Handle:
        """The open file. Call `verify` before trusting what it holds."""
        if (handle := self._handle) is not None:
            return handle
        try:
            handle = self._handle = Handle(self.path)
        except FileNotFoundError:
            raise self._gone() from None
        _open.pop(id(self), None)
        _open[id(self)] = weakref.ref(self)
        with suppress(KeyError):
            for _ in range(len(_open) - _most_open()):
                if (oldest := _open.popitem(last=False)[1]()) is not None:
                    oldest._handle = None
        return handle

    def mapped(self, handle: Handle) -> mmap.mmap:
        """The whole file, mapped for as long as the handle or a view lives."""
        if handle.map is None:
            handle.map = mmap.mmap(handle.fd, self.size, access=mmap.ACCESS_READ)
        return handle.map

    def verify(self, handle: Handle) -> None:
        """Raise if the file is no longer the one whose header was read."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            raise self._gone() from None
        if status.st_size != self.size:
            change = f"went from {self.size} to {status.st_size} bytes"
        elif status.st_mtime_ns != self._modified or status.st_ino != handle.inode:
            change = "was rewritten or replaced"
        else:
            return
        raise DataError(f"{self.path!r} {change} after the dataset was made. Make it again.")

    def release(self) -> None:
        _open.pop(id(self), None)
        self._handle = None

    def _gone(self) -> MissingFileError:
        return MissingFileError(f"{self.path!r} was removed after the dataset was made.")
