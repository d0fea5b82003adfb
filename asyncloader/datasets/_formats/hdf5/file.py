"""HDF5 files, opened when needed by each process, a bounded number at a time.

HDF5 itself is never let into another file: its search path is wide, and it reads a missing source
as zeros.

Every h5py call waits for one process-wide lock, so none may run on the event loop, and no h5py
object may be left for the garbage collector, which runs on any thread.
"""

import atexit
import gc
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from asyncloader._util import forks
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import require
from asyncloader._util.layout import Field
from asyncloader.datasets._formats import headers
from asyncloader.datasets._formats.spool import DecompressedFile, Spool, check_unchanged, is_on_disk
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.local import LocalFile, most_open
from asyncloader.errors import DataError, LoaderError

MAX_LINKS = 16  # This is HDF5's own limit.
_MAX_OPEN = 32  # Each open file has a cache of metadata.
_EXIT_SECONDS = 2.0  # Exit waits this long for a read in flight.
# h5py turns the library's errors into these.
_H5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, SystemError)


def library() -> Any:
    return require("h5py", purpose="Reading an HDF5 file", install="h5py deflate")


class _Stream:
    """A `File` as h5py reads it. It keeps a read's error, which h5py may swallow or disguise."""

    def __init__(self, file: File) -> None:
        self._stream: Any = file.open()
        self.read, self.seek, self.tell = self._stream.read, self._stream.seek, self._stream.tell
        self.errors: list[Exception] = []  # It holds the latest, if any.

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto(buffer))
        except Exception as error:
            self.errors[:] = [error]
            raise


class _OpenFile:
    """One process's open file, if any, and the lock that guards it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.root: Any = None
        self.stream: _Stream | None = None  # It is None if h5py opened the file by its path.
        self.closers: list[threading.Thread] = []

    def close(self, *, timeout: float = -1) -> bool:
        """Wait up to `timeout` for a read in flight, and return whether the file is closed."""
        if not self.lock.acquire(timeout=timeout):
            return False
        try:
            self.drop()
        finally:
            self.lock.release()
        return True

    def drop(self) -> None:
        """Close the file. The caller holds the lock."""
        _open.pop(id(self), None)
        root, self.root, self.stream = self.root, None, None
        if root is not None:
            root.close()

    def hold(self, root: Any) -> None:
        """Keep `root` open, and close the oldest other files that nobody is reading."""
        self.root = root
        _open.pop(id(self), None)
        _open[id(self)] = weakref.ref(self)
        most = min(_MAX_OPEN, most_open() // 2)
        with suppress(KeyError):
            for _ in range(len(_open) - most):
                key, reference = _open.popitem(last=False)
                if (oldest := reference()) is not None and not oldest.close(timeout=0):
                    _open[key] = reference


# These are the open files, oldest first. Each step on this is atomic under the GIL.
_open: "OrderedDict[int, weakref.ref[_OpenFile]]" = OrderedDict()


@atexit.register
def _close_streams() -> None:
    """HDF5 closes what is still open after Python has ended, and would crash on a `_Stream`."""
    for reference in list(_open.values()):
        if (opened := reference()) is not None and opened.stream is not None:
            opened.close(timeout=_EXIT_SECONDS)


class ExternalLink(NamedTuple):
    """Where an external link leads."""

    link: str  # This names the link in messages.
    filename: str
    path: str


class H5File:
    """An HDF5 file as it was when the dataset was made. It pickles without what is open."""

    def __init__(self, file: File, spool: Spool) -> None:
        is_compressed = file._codec is not None and not _has_user_block(file)
        self.data = DecompressedFile(file, spool) if is_compressed else _flushed(file)
        self._by_process: dict[int, _OpenFile] = {}  # A forked child must not use copied locks.
        self.path = file.path

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_by_process": {}}

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """The root group, for one thread at a time. Keep no h5py object beyond the block.

        h5py's errors leave it as `DataError`.
        """
        h5py, opened = library(), self._current()
        with opened.lock, _collector.paused() if self.data.remote else nullcontext():
            check_unchanged(self.data)
            try:
                if opened.root is None:
                    opened.hold(self._open(h5py, opened))
                yield opened.root
            except _H5_ERRORS as error:
                self._check(opened)
                if isinstance(error, LoaderError):
                    raise
                raise DataError(
                    f"{self.path!r} cannot be read. It may be truncated, damaged or still open "
                    f"for writing: {str(error)[:300]!r}."
                ) from error
            self._check(opened)  # Past the end of a file that shrank, HDF5 reads zeros.

    def _check(self, opened: _OpenFile) -> None:
        """Raise the real cause if a read failed or the file changed, whatever h5py made of it."""
        if opened.stream is not None and (errors := opened.stream.errors):
            opened.drop()
            raise errors.pop()  # A variable would tie it, and h5py's objects, into a cycle.
        check_unchanged(self.data)

    def close(self) -> None:
        """Wait for the read in flight, and close. A later read opens the file again."""
        self._current().close()
        self.data.release()

    def release(self) -> list[threading.Thread]:
        """Close without blocking, which takes a thread if h5py has the file open."""
        opened = self._current()
        if opened.root is None and not opened.lock.locked():
            self.data.release()
            return self.closing()
        thread = threading.Thread(target=self.close, name="asyncloader-hdf5-close", daemon=True)
        opened.closers = [*self.closing(), thread]
        thread.start()
        return opened.closers

    def closing(self) -> list[threading.Thread]:
        """The threads that `release` started and that have not ended."""
        return [thread for thread in self._current().closers if thread.is_alive()]

    def place(self, node: Any) -> str:
        """A group or a dataset, as a message names it."""
        return f"{node.name!r} in {self.path!r}"

    def find(self, group: Any, path: str) -> Any:
        """`trace`, refusing whatever lies in another file. Use it instead of `group[path]`."""
        node = self.trace(group, path)
        if isinstance(node, ExternalLink):
            raise _external_error(node.link, "is a link to another file")
        if is_dataset(node) and node.is_virtual:
            raise _external_error(self.place(node), "is a virtual dataset")
        return node

    def trace(self, group: Any, path: str) -> Any:
        """The object at `path` from `group`, `ExternalLink` at an external link, or None.

        It follows soft links itself, because HDF5 would let one lead through an external link.
        """
        h5py, node, followed = library(), group, 0
        steps = _steps(path)
        while steps:
            name = steps.pop()
            if name == "/":
                node = node["/"]
                continue
            link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
            if link is None:
                return None
            if isinstance(link, h5py.ExternalLink):
                rest = "/".join([link.path, *reversed(steps)])
                return ExternalLink(f"{name!r} of {self.place(node)}", link.filename, rest)
            if isinstance(link, h5py.SoftLink):
                followed += 1
                if followed > MAX_LINKS:
                    raise DataError(
                        f"{path!r} of {self.place(group)} leads through a loop of soft links, "
                        f"or more than {MAX_LINKS} of them."
                    )
                steps += _steps(link.path)
            else:
                node = node[name]
        if is_dataset(node) and node.external:
            raise _external_error(self.place(node), "has external storage")
        return node

    def numeric_field(self, dataset: Any) -> Field:
        """The shape and the native dtype of a dataset, which must hold numbers."""
        if dataset.shape is None:
            raise DataError(f"{self.place(dataset)} has a null dataspace: it holds no value.")
        if dataset.dtype.kind not in "biufc":
            raise DataError(f"{self.place(dataset)} holds {str(dataset.dtype)!r}, not numbers.")
        return Field(dataset.shape, np.dtype(dataset.dtype.str).newbyteorder("="))

    def _current(self) -> _OpenFile:
        return self._by_process.setdefault(os.getpid(), _OpenFile())

    def _open(self, h5py: Any, opened: _OpenFile) -> Any:
        opened.stream = None if is_on_disk(self.data) else _Stream(self.data)
        try:
            return h5py.File(opened.stream or self.path, "r")
        except _H5_ERRORS:
            start = self.data._head(64)
            if start.startswith(headers.HDF5[:4]) or _has_user_block(self.data):
                raise
        raise headers.wrong_format(repr(self.path), "an HDF5 file", start)


def _flushed(file: File) -> File:
    """The file, once it has the rows that a writer in this process still holds in buffers.

    Only datasets are flushed. Flushing the file always changes its time, which would fail the
    readers that were made from it earlier.
    """
    h5py = library()
    if is_on_disk(file) and h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_DATASET):
        with suppress(*_H5_ERRORS), h5py.File(file.path, "r") as root:  # `reading` reports errors.
            if root.mode == "r+":  # HDF5 shares one open file among all its handles.
                for dataset in h5py.h5f.get_obj_ids(root.id, h5py.h5f.OBJ_DATASET):
                    dataset.flush()
                return LocalFile(file.path)
    return file


def _has_user_block(file: File) -> bool:
    """Whether HDF5 data follows a user block, which may begin with any bytes."""
    starts = [512 << n for n in range(file.size.bit_length()) if 512 << n <= file.size - 8]
    return headers.HDF5 in file.read_ranges(starts, [8] * len(starts))


class _CollectorPause:
    """Keeps the garbage collector from running while h5py waits for the network.

    h5py holds its lock during that wait. If a thread that serves the request collected any h5py
    object, even one of the user's, it would wait for that lock for ever.
    """

    def __init__(self) -> None:
        self._lock, self._was_enabled = forks.lock(), False
        forks.renew_in_child(self, _CollectorPause._resume)

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            try:
                self._was_enabled = gc.isenabled()
                gc.disable()
                yield
            finally:
                self._resume()

    def _resume(self) -> None:
        if self._was_enabled:
            gc.enable()
        self._was_enabled = False


_collector = _CollectorPause()


@contextmanager
def small_cache(root: Any) -> Iterator[None]:
    """For one pass over much metadata, of which HDF5 would keep megabytes to no purpose."""
    usual, small = root.id.get_mdc_config(), root.id.get_mdc_config()
    small.set_initial_size = True
    small.initial_size = small.min_size = small.max_size = 1 << 16
    root.id.set_mdc_config(small)
    try:
        yield
    finally:
        usual.set_initial_size = True
        root.id.set_mdc_config(usual)


def is_group(node: Any) -> bool:
    return isinstance(node, library().Group)


def is_dataset(node: Any) -> bool:
    return isinstance(node, library().Dataset)


def read_whole(dataset: Any, out: Array) -> None:
    """Fill a C-contiguous array of the dataset's shape. HDF5 converts the byte order."""
    if out.size:
        dataset.read_direct(out)


def _steps(path: str) -> list[str]:
    """The names along a path, last first, with "/" for the root."""
    names = [name for name in reversed(path.split("/")) if name not in ("", ".")]
    return [*names, "/"] if path.startswith("/") else names


def _external_error(place: str, fault: str) -> DataError:
    return DataError(
        f"{place} {fault}. That is refused, because it could read any file on this machine. "
        "Copy the data into the file itself."
    )
