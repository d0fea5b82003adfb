"""The files that a `paths` argument names, on disk or in an object store."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from asyncloader._errors import DataError
from asyncloader.datasets import _paths
from asyncloader.datasets._file import Bytes, File
from asyncloader.datasets._handles import DataFile

__all__ = ["Bytes", "File", "LocalFile", "open_files"]


def open_files(
    paths: _paths.Paths,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: _paths.PathLike | None = None,
    cache_bytes: int | None = None,
) -> list[File]:
    """At least one file, for a path, a URL, a glob, a brace pattern or a list of them.

    FileDataset, NpyDataset, ParquetDataset and TarDataset take these keyword-only arguments, each
    `None` by default, and pass them on unchecked. They have no effect on local files.

    - `storage_options`: a dict of obstore's settings, such as the endpoint and the keys.
    - `cache`: a folder that keeps what was fetched, and `cache_bytes`, the cap on its size.
    """
    return [LocalFile(path) for path in _paths.expand(paths)]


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
