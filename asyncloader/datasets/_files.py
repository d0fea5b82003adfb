"""Whole files as samples."""

import array
import functools
import os
import stat
from collections.abc import Mapping
from typing import Any

from asyncloader._util import filenames
from asyncloader.datasets import _combine
from asyncloader.datasets._dataset import CheckedDataset
from asyncloader.datasets._io.offload import Offload
from asyncloader.datasets._io.opening import open_store
from asyncloader.datasets._io.remote import objects, pacing
from asyncloader.datasets._io.remote.file import read_whole
from asyncloader.datasets._io.remote.store import Store
from asyncloader.datasets._readers import Readers, release_all
from asyncloader.errors import OptionError

_THREADS = 16
_FILES_PER_TRIP = 32  # a trip to a thread costs as much as reading several cached files


class _PackedPaths:
    """Paths in two arrays. A list of strings is larger, and reading it dirties shared pages.

    An object that a listing found is kept with its size and version, after a NUL each.
    """

    def __init__(self, paths: filenames.Paths, store: Store) -> None:
        self.store = store
        self.any_remote = False
        self._folder = os.getcwd()
        self._text = bytearray()
        self._bounds = array.array("q", [0])
        for path, stamp in objects.find(store, filenames.expand(paths, urls=True)):
            if "\0" in path:
                raise OptionError(f"{filenames.shown(path)!r} holds a NUL, which no path can.")
            self.any_remote = self.any_remote or filenames.is_url(path)
            self._text += os.fsencode(f"{path}\0{stamp.size}\0{stamp.version}" if stamp else path)
            self._bounds.append(len(self._text))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _entry(self, index: int) -> list[str]:
        entry = self._text[self._bounds[index] : self._bounds[index + 1]]
        return os.fsdecode(bytes(entry)).split("\0")

    def path(self, index: int) -> str:
        name = self._entry(index)[0]
        return filenames.shown(name) if filenames.is_url(name) else os.path.join(self._folder, name)

    def read(self, index: int) -> bytes:
        name, *listed = self._entry(index)
        if self.any_remote and filenames.is_url(name):
            stamp = objects.ObjectVersion(int(listed[0]), listed[1]) if listed else None
            return read_whole(self.store, name, stamp)
        path = os.path.join(self._folder, name)
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe would wait for ever
        except (FileNotFoundError, NotADirectoryError):
            raise filenames.missing(path) from None
        try:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                raise filenames.not_a_file(path)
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
        if self.any_remote:
            return self.store.each_file(self.read, indices)
        return [self.read(index) for index in indices]


class FileDataset(CheckedDataset):
    """Each file's bytes. A loader reads them with aiofiles, several threads at a time.

    A file that is named in a list is first looked for when it is read. Files may be URLs, with
    `storage_options` for obstore. `cache` is then a folder that keeps up to `cache_bytes` of them.
    """

    def __init__(
        self,
        paths: filenames.Paths,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        store = open_store(storage_options, cache, cache_bytes)
        try:
            self._paths = _PackedPaths(paths, store)
        finally:
            store.release()
        self._al_length = len(self._paths)

    def _al_readers(self, plain: bool) -> Readers:
        paths = self._paths
        if plain:
            return Readers(
                get_batch=lambda indices: paths.read_many(indices.tolist()),
                get_items=paths.read_many,
                get_item=paths.read,
                locate=paths.path,
                release=paths.store.release,
            )
        offload = Offload("files", _THREADS)
        read, read_many = offload.wrap(paths.read), offload.wrap(paths.read_many)

        async def get_item(index: int) -> Any:
            with pacing.wanted():
                return await read(index)

        async def get_items(indices: list[int]) -> list[bytes]:
            if paths.any_remote:  # a request takes far longer than a trip
                return await _combine.gather(map(get_item, indices))
            starts = range(0, len(indices), _FILES_PER_TRIP)
            trips = (read_many(indices[start : start + _FILES_PER_TRIP]) for start in starts)
            return [data for trip in await _combine.gather(trips) for data in trip]

        return Readers(
            get_items=get_items,
            get_item=get_item if paths.any_remote else read,
            is_async=True,
            locate=paths.path,
            release=release_all([offload.release, paths.store.release]),
        )
