"""HDF5 files, opened when needed by each process, and never followed into other files.

Every h5py call waits for one process-wide lock, so none may run on the event loop, and no h5py
object may be left for the garbage collector, which runs on any thread.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from asyncloader._dtypes import Array
from asyncloader._errors import DataError, LoaderError, require
from asyncloader._layout import Field
from asyncloader.datasets import _formats
from asyncloader.datasets._handles import DataFile

_MAX_SOFT_LINKS = 16  # HDF5's own limit
# What h5py turns the library's errors into.
_H5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


def _h5py() -> Any:
    return require("h5py", purpose="Reading an HDF5 file", install="'asyncloader[hdf5]'")


class _Slot:
    """One process's open file, if any, and the turn to use it."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.root: Any = None

    def close(self) -> None:
        with self.turn:
            root, self.root = self.root, None
            if root is not None:
                root.close()


class H5File:
    """An HDF5 file as it was when the dataset was made. It pickles as its path."""

    def __init__(self, path: str) -> None:
        self._file = DataFile(path)
        self._slots: dict[int, _Slot] = {}  # by process id, since a fork copies locks as they are
        self.path = self._file.path

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_slots": {}}

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """The root group, for one thread at a time. Keep no h5py object beyond the block.

        h5py's errors leave it as `DataError`.
        """
        h5py, slot = _h5py(), self._slot()
        with slot.turn:
            handle = self._file.handle()
            self._file.verify(handle)
            try:
                if slot.root is None:
                    slot.root = self._open(h5py)
                yield slot.root
            except LoaderError:
                raise
            except _H5_ERRORS as error:
                self._file.verify(handle)
                raise DataError(
                    f"{self.path!r} cannot be read. It may be truncated, damaged or still open "
                    f"for writing: {str(error)[:300]!r}."
                ) from error
            self._file.verify(handle)  # past the end of a file that shrank, HDF5 reads zeros

    def close(self) -> None:
        """Wait for the read in flight, and close. A later read opens the file again."""
        self._slot().close()
        self._file.release()

    def release(self) -> list[threading.Thread]:
        """`close` on a thread of its own, which is returned for joining."""
        slot = self._slot()
        if slot.root is None and not slot.turn.locked():
            self._file.release()
            return []
        thread = threading.Thread(target=self.close, name="asyncloader-hdf5-close", daemon=True)
        thread.start()
        return [thread]

    def place(self, node: Any) -> str:
        """A group or a dataset, as a message names it."""
        return f"{node.name!r} in {self.path!r}"

    def find(self, group: Any, path: str) -> Any:
        """The object at `path` from `group`, or None. Use it instead of `group[path]`.

        It follows soft links itself, because HDF5 would let one lead through an external link.
        """
        h5py, node, followed = _h5py(), group, 0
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
                raise _elsewhere(f"{name!r} of {self.place(node)}", "is a link to another file")
            if isinstance(link, h5py.SoftLink):
                followed += 1
                if followed > _MAX_SOFT_LINKS:
                    raise DataError(
                        f"{path!r} of {self.place(group)} leads through a loop of soft links, "
                        f"or more than {_MAX_SOFT_LINKS} of them."
                    )
                steps += _steps(link.path)
            else:
                node = node[name]
        if is_dataset(node) and node.is_virtual:
            raise _elsewhere(self.place(node), "is a virtual dataset")
        if is_dataset(node) and node.external:
            raise _elsewhere(self.place(node), "has external storage")
        return node

    def numeric_field(self, dataset: Any) -> Field:
        """The shape and the native dtype of a dataset, which must hold numbers."""
        if dataset.shape is None:
            raise DataError(f"{self.place(dataset)} has a null dataspace: it holds no value.")
        if dataset.dtype.kind not in "biufc":
            raise DataError(f"{self.place(dataset)} holds {str(dataset.dtype)!r}, not numbers.")
        return Field(dataset.shape, np.dtype(dataset.dtype.str).newbyteorder("="))

    def _slot(self) -> _Slot:
        return self._slots.setdefault(os.getpid(), _Slot())

    def _open(self, h5py: Any) -> Any:
        if not h5py.is_hdf5(self.path):
            with self._file.stream() as stream:
                start = stream.read(64)
            if not start.startswith(b"\x89HDF"):
                raise _formats.wrong_format(repr(self.path), "an HDF5 file", start)
        return h5py.File(self.path, "r")


def is_group(node: Any) -> bool:
    return isinstance(node, _h5py().Group)


def is_dataset(node: Any) -> bool:
    return isinstance(node, _h5py().Dataset)


def read_whole(dataset: Any, out: Array) -> None:
    """Fill a C-contiguous array of the dataset's shape. HDF5 converts the byte order."""
    if out.size:
        dataset.read_direct(out)


def _steps(path: str) -> list[str]:
    """The names along a path, last first, with "/" for the root."""
    names = [name for name in reversed(path.split("/")) if name not in ("", ".")]
    return [*names, "/"] if path.startswith("/") else names


def _elsewhere(place: str, fault: str) -> DataError:
    return DataError(
        f"{place} {fault}. That is refused, because it could read any file on this machine. "
        "Copy the data into the file itself."
    )
