"""The files that a `paths` argument names, on disk or in an object store."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from asyncloader.datasets._io import _paths
from asyncloader.datasets._io._file import Bytes, File
from asyncloader.datasets._io._handles import DataFile
from asyncloader.datasets._io.remote import objects
from asyncloader.datasets._io.remote.cache import Cache
from asyncloader.datasets._io.remote.file import RemoteFile
from asyncloader.datasets._io.remote.store import Store
from asyncloader.errors import DataError, OptionError

__all__ = ["Bytes", "File", "LocalFile", "open_files", "open_store"]


def open_files(
    paths: _paths.Paths,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: _paths.PathLike | None = None,
    cache_bytes: int | None = None,
) -> list[File]:
    """At least one file, for a path, a URL, a glob, a brace pattern or a list of them.

    Each dataset that reads URLs takes these keyword-only arguments, each `None` by default, and
    passes them on unchecked. They have no effect on local files.

    - `storage_options`: a dict of obstore's settings, such as the endpoint and the keys.
    - `cache`: a folder that keeps what was fetched, and `cache_bytes`, the cap on its size.
    """
    store = open_store(storage_options, cache, cache_bytes)
    found = list(objects.find(store, _paths.expand(paths, urls=True)))
    urls = [entry for entry in found if _paths.is_url(entry[0])]
    try:
        remote = iter(store.each_file(lambda entry: RemoteFile(store, *entry), urls))
    finally:
        store.release()
    files: list[File] = [
        next(remote) if _paths.is_url(name) else LocalFile(name) for name, _ in found
    ]
    for file in files:
        if file.size == 0:
            raise DataError(f"{file.path!r} is empty (0 bytes).")
    return files


def open_store(
    storage_options: Mapping[str, Any] | None,
    cache: _paths.PathLike | None,
    cache_bytes: int | None,
) -> Store:
    """What the remote files of one dataset share. It checks the arguments, and starts nothing."""
    if cache is None and cache_bytes is not None:
        raise OptionError("cache_bytes caps a disk cache. Give its folder as well, with cache=.")
    return Store(storage_options, None if cache is None else Cache(cache, cache_bytes))


class LocalFile(DataFile, File):
    """A file on disk. As a `DataFile` it can also be mapped."""

    remote = False

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.version = str(self._modified)

    def read_ranges(self, starts: Iterable[int], lengths: Iterable[int]) -> list[Bytes]:
        handle = self.handle()
        pieces: list[Bytes] = []
        for start, end in self._ranges(starts, lengths):
            data = os.pread(handle.fd, end - start, start)
            while len(data) < end - start:  # one read returns at most 2 GiB
                more = os.pread(handle.fd, end - start - len(data), start + len(data))
                if not more:
                    self.verify(handle)
                    raise DataError(f"{self.path!r} ends before byte {end}.")
                data += more
            pieces.append(data)
        self.verify(handle)
        return pieces
