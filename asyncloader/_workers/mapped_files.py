"""Finding the file that an array's memory maps, so that a worker can map the same file.

Linux lists all such memory, which includes torch's shared tensors. Elsewhere, and for workers on
other machines, only an `np.memmap` counts.
"""

import bisect
import contextlib
import functools
import mmap
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader.errors import WorkerError

_DELETED = " (deleted)"
_OUR_BATCHES = "/memfd:asyncloader"  # Their memory is used again once they are dropped.


@dataclass(frozen=True)
class MappedFile:
    """It is unpickled as an `mmap` of the whole file."""

    paths: tuple[str, ...]  # The first that still leads to the file is used.
    inode: int  # It also makes the pickle differ when another file has taken the name.
    size: int
    access: int
    local: bool  # Another machine may have its own copy of the file.

    def __reduce__(self) -> Any:
        return _map, (self.paths, self.inode, self.size, self.access, self.local)


class _Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    inode: int
    path: str
    writable: bool


class MappedFiles:
    """Use one for each pickle. `local` says that the workers are on this machine."""

    def __init__(self, *, local: bool) -> None:
        self._local = local
        self._real_path = functools.cache(os.path.realpath)
        self._files: dict[tuple[str, int, int], MappedFile | None] = {}

    def find(self, array: Array) -> tuple[MappedFile, int] | None:
        """The file that holds the array, and the offset of its first element in it."""
        if array.base is None:
            return None
        address, is_readonly = array.__array_interface__["data"]
        if self._mappings is None:
            mapping = _of_memmap(array)
        elif (mapping := self._mapping_at(address)) and not self._local:
            # Other machines know the file by the name that the user gave, if it still has it.
            named = _of_memmap(array)
            mapping = named if named and self._real_path(named.path) == mapping.path else None
        if mapping is None:
            return None
        if mapping.writable:
            access = mmap.ACCESS_WRITE
        else:  # torch lets a tensor write to a read-only map, which would end the worker.
            access = mmap.ACCESS_READ if is_readonly else mmap.ACCESS_COPY
        if (key := (mapping.path, mapping.inode, access)) not in self._files:
            self._files[key] = self._file(mapping, access)
        file = self._files[key]
        return (file, mapping.offset + address - mapping.start) if file else None

    def is_private(self, array: Array) -> bool:
        """Whether it is known that no other process shares the array's memory."""
        return self._mappings is not None and not self._mapping_at(array.ctypes.data)

    def _mapping_at(self, address: int) -> _Mapping | None:
        mappings = self._mappings or []
        at = bisect.bisect(mappings, (address + 1,))
        return mappings[at - 1] if at and address < mappings[at - 1].end else None

    def _file(self, mapping: _Mapping, access: int) -> MappedFile | None:
        paths = [] if mapping.path.endswith(_DELETED) else [mapping.path]
        if self._local and (link := self._descriptors.get((mapping.path, mapping.inode))):
            paths.append(link)
        try:
            status = os.stat(paths[0])
        except (IndexError, OSError):
            return None
        if not stat.S_ISREG(status.st_mode) or mapping.path.startswith(_OUR_BATCHES):
            return None
        return MappedFile((*paths,), status.st_ino, status.st_size, access, self._local)

    @functools.cached_property
    def _mappings(self) -> list[_Mapping] | None:
        """This process's shared mappings by address, with the names that their files have now."""
        try:
            lines = Path("/proc/self/maps").read_bytes().splitlines()
        except OSError:
            return None
        found = []
        for line in lines:
            span, flags, offset, _, inode, *name = line.split(maxsplit=5)
            if flags.endswith(b"s") and name:
                start, end = (int(address, 16) for address in span.split(b"-"))
                path = os.fsdecode(name[0])
                found.append(_Mapping(start, end, int(offset, 16), int(inode), path, b"w" in flags))
        return found

    @functools.cached_property
    def _descriptors(self) -> dict[tuple[str, int], str]:
        """Links through which a worker can open this process's files, even deleted ones."""
        links: dict[tuple[str, int], str] = {}
        with contextlib.suppress(OSError):
            folder = Path("/proc/self/fd").resolve()
            if folder.stat().st_uid == os.geteuid():  # It is root's after a change of user.
                for link in folder.iterdir():
                    with contextlib.suppress(OSError):
                        links.setdefault((os.readlink(link), link.stat().st_ino), str(link))
        return links


def _of_memmap(array: Any) -> _Mapping | None:
    while array is not None and not isinstance(base := getattr(array, "base", None), mmap.mmap):
        array = base
    if not isinstance(array, np.memmap) or array.mode == "c" or not array.filename:
        return None
    start, path = array.ctypes.data, os.fspath(array.filename)
    return _Mapping(start, start + array.nbytes, array.offset, 0, path, array.mode != "r")


def _map(paths: tuple[str, ...], inode: int, size: int, access: int, local: bool) -> mmap.mmap:
    mode = "r+b" if access == mmap.ACCESS_WRITE else "rb"
    for path in paths:
        with contextlib.suppress(FileNotFoundError), open(path, mode) as file:
            status = os.fstat(file.fileno())
            if status.st_size >= size and (status.st_ino == inode or not local):
                return mmap.mmap(file.fileno(), 0, access=access)
    raise WorkerError(
        f"The dataset maps {paths[0]!r}, but for this worker that file is missing, shorter or "
        "another one. Leave it in place while the loader runs, on each machine that has workers."
    )
