"""Whole files as samples."""

import array
import functools
import os
import stat

from asyncloader.datasets import _combine, _paths
from asyncloader.datasets._access import Access
from asyncloader.datasets._dataset import Builtin
from asyncloader.datasets._offload import Offload

_THREADS = 16
_FILES_PER_TRIP = 32  # a trip to a thread costs as much as reading several cached files


class _PackedPaths:
    """Paths in two arrays. A list of strings is larger, and reading it dirties shared pages."""

    def __init__(self, paths: _paths.Paths) -> None:
        self._folder = os.getcwd()
        self._text = bytearray()
        self._bounds = array.array("q", [0])
        for path in _paths.expand(paths):
            self._text += os.fsencode(path)
            self._bounds.append(len(self._text))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def path(self, index: int) -> str:
        name = self._text[self._bounds[index] : self._bounds[index + 1]]
        return os.path.join(self._folder, os.fsdecode(bytes(name)))

    def read(self, index: int) -> bytes:
        path = self.path(index)
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe would wait for ever
        except (FileNotFoundError, NotADirectoryError):
            raise _paths.missing(path) from None
        try:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                raise _paths.not_a_file(path)
            data = os.read(fd, status.st_size + 1)
            if len(data) != status.st_size:  # it is changing, or is more than one read returns
                data += b"".join(iter(functools.partial(os.read, fd, 1 << 24), b""))
            return data
        except OSError as error:
            error.filename = path
            raise
        finally:
            os.close(fd)

    def read_many(self, indices: list[int]) -> list[bytes]:
        return [self.read(index) for index in indices]


class FileDataset(Builtin):
    """Each file's bytes. A loader reads them with aiofiles, several threads at a time.

    A file that is named in a list is first looked for when it is read.
    """

    def __init__(self, paths: _paths.Paths) -> None:
        self._paths = _PackedPaths(paths)
        self._length = len(self._paths)

    def _al_access(self, plain: bool) -> Access:
        paths = self._paths
        if plain:
            return Access(
                get_batch=lambda indices: paths.read_many(indices.tolist()),
                get_items=paths.read_many,
                get_item=paths.read,
                locate=paths.path,
            )
        offload = Offload("files", _THREADS)
        read_many = offload.wrap(paths.read_many)

        async def get_items(indices: list[int]) -> list[bytes]:
            starts = range(0, len(indices), _FILES_PER_TRIP)
            trips = (read_many(indices[start : start + _FILES_PER_TRIP]) for start in starts)
            return [data for trip in await _combine.gather(trips) for data in trip]

        return Access(
            get_items=get_items,
            get_item=offload.wrap(paths.read),
            is_async=True,
            locate=paths.path,
            release=offload.release,
        )
