"""A folder or a URL whose files are opened by name when they are needed, and may be missing."""

import os
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote, urlsplit

from asyncloader._util import filenames
from asyncloader.datasets._io import whole
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.local import LocalFile
from asyncloader.datasets._io.opening import open_store
from asyncloader.datasets._io.remote import objects
from asyncloader.datasets._io.remote.file import RemoteFile, read_whole
from asyncloader.datasets._io.remote.urls import Location
from asyncloader.errors import MissingFileError


class Folder:
    """Its files share connections, as those of one `open_files` call do. It can be pickled."""

    def __init__(
        self, path: str, storage_options: Any = None, cache: Any = None, cache_bytes: Any = None
    ) -> None:
        self._store = open_store(storage_options, cache, cache_bytes)
        self._location = Location(path) if filenames.is_url(path) else None
        self._root = path.rstrip("/") if self._location else os.path.join(os.getcwd(), path)
        self.path = self.shown("")
        if self._location and self._location.on_hub:
            self._store.pin(self._location)

    def _join(self, name: str) -> str:
        if self._location and self._location.on_web:
            url = urlsplit(self._root)
            return url._replace(path=f"{url.path.rstrip('/')}/{quote(name)}").geturl()
        return f"{self._root.rstrip('/')}/{name}"

    def shown(self, name: str) -> str:
        """A file's path for messages."""
        path = self._join(name)
        return (filenames.shown(path) if self._location else path).rstrip("/")

    def read(self, name: str) -> bytes | None:
        """A whole file as it is now, or None if it is missing."""
        path = self._join(name)
        try:
            return read_whole(self._store, path, None) if self._location else whole.read(path)
        except MissingFileError:
            return None

    def open(self, name: str) -> File | None:
        path = self._join(name)
        try:
            return RemoteFile(self._store, path, None) if self._location else LocalFile(path)
        except MissingFileError:
            return None

    def holding(self, name: str) -> list[str]:
        """The folders at any depth that hold a file of this name. A web server shows none."""
        if self._location is None:
            walk = os.walk(self._root, followlinks=True)
            found = [os.path.relpath(top, self._root) for top, _, files in walk if name in files]
            return ["" if folder == "." else folder for folder in found]
        if self._location.on_web:
            return []
        try:
            urls = [url for url, _ in objects.find(self._store, [self._join(f"**/{name}")])]
        except MissingFileError:
            return []
        return [url[len(self._root) : -len(name)].strip("/") for url in urls]

    def each(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Call a function that reads files on each item, concurrently if they are remote."""
        if self._location and len(items) > 1:
            return self._store.each_file(function, items)
        return list(map(function, items))

    def release(self) -> None:
        self._store.release()
