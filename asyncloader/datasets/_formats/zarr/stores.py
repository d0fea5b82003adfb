"""Reading the objects of a store by name, from a folder or a zip file, and finding its arrays."""

import functools
import io
import json
import os
import posixpath
import struct
import zipfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from asyncloader._util import filenames
from asyncloader.datasets._io.file import Bytes, File
from asyncloader.datasets._io.folder import Folder
from asyncloader.datasets._io.opening import open_one
from asyncloader.errors import DataError, LoaderError

MAX_BYTES = 1 << 32  # No chunk, row or zip member may be larger once decoded.
METADATA_FILES = ("zarr.json", ".zarray", ".zgroup", ".zmetadata")


class Ranged(NamedTuple):
    """An object that is read in parts, by a function of a start and a length."""

    size: int
    read: Callable[[int, int], Bytes]


class FolderStore(Folder):
    def ranged(self, name: str) -> Ranged | None:
        if (file := self.open(name)) is None:
            return None
        return Ranged(file.size, lambda start, n: file.read_ranges([start], [n])[0])


class ZipStore:
    """It has the methods of `FolderStore`. The store may lie in a folder of the archive."""

    def __init__(self, file: File) -> None:
        self._file, self.path = file, file.path
        try:
            with file.open() as stream, zipfile.ZipFile(stream) as archive:
                members = {info.filename: info for info in archive.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
            raise DataError(
                f"{file.path!r} is not a Zarr store, which is a folder or a zip file: {error}."
            ) from None
        nodes = [posixpath.dirname(n) for n in members if posixpath.basename(n) in METADATA_FILES]
        root = posixpath.join(posixpath.commonpath([n for n in nodes if n[:1] != "/"] or [""]), "")
        self._members = {n[len(root) :]: i for n, i in members.items() if n.startswith(root)}

    def shown(self, name: str) -> str:
        return f"{self.path}/{name}".rstrip("/")

    def read(self, name: str) -> bytes | None:
        if (info := self._members.get(name)) is None:
            return None
        try:
            if info.file_size > MAX_BYTES:
                raise ValueError(f"it claims to hold {info.file_size} bytes")
            (data,) = self._file.read_ranges([self._start(info)], [info.compress_size])
            return zipfile.ZipExtFile(io.BytesIO(data), "r", info).read(info.file_size + 1)
        except LoaderError:
            raise
        except Exception as error:  # Each method of compression has errors of its own.
            raise DataError(f"{self.shown(name)!r} is damaged: {error}.") from None

    def ranged(self, name: str) -> Ranged | None:
        if (info := self._members.get(name)) is None:
            return None
        if info.compress_type != zipfile.ZIP_STORED:
            return Ranged(info.file_size, lambda at, n: (self.read(name) or b"")[at : at + n])
        first = self._start(info)
        return Ranged(info.file_size, lambda at, n: self._file.read_ranges([first + at], [n])[0])

    def _start(self, info: zipfile.ZipInfo) -> int:
        """A member's header has 30 bytes, then its name and its extra field."""
        (lengths,) = self._file.read_ranges([info.header_offset + 26], [4])
        return info.header_offset + 30 + int(sum(struct.unpack("<HH", lengths)))

    def holding(self, name: str) -> list[str]:
        return [posixpath.dirname(n) for n in self._members if posixpath.basename(n) == name]

    def each(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return list(map(function, items))

    def release(self) -> None:
        self._file.release()


Store = FolderStore | ZipStore


def open_store(path: filenames.PathLike, **storage: Any) -> Store:
    name = filenames.text(path)
    is_url = filenames.is_url(name)
    if posixpath.basename(name) in METADATA_FILES:
        name = posixpath.dirname(name) or "."
    if filenames.shown(name).lower().endswith(".zip") if is_url else not os.path.isdir(name):
        return ZipStore(open_one("ZarrDataset", name, **storage))
    return FolderStore(name, **storage)


class Node(NamedTuple):
    """An array's metadata, with its attributes, and the name of the object that it came from."""

    metadata: dict[str, Any]
    source: str


class Hierarchy:
    """The arrays of a store. An array's own metadata comes before a consolidated copy of it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._document = functools.cache(self._parse)

    def _parse(self, name: str) -> dict[str, Any] | None:
        if (data := self._store.read(name)) is None:
            return None
        try:
            return self._mapping(json.loads(data), name)
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise DataError(f"{self._store.shown(name)!r} is not valid JSON: {error}.") from None

    def _mapping(self, value: Any, source: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise DataError(f"{self._store.shown(source)!r} has {value!r:.50} in place of a dict.")
        return value

    def array(self, key: str) -> Node | None:
        if found := self._document(source := posixpath.join(key, "zarr.json")):
            return None if found.get("node_type") == "group" else Node(found, source)
        if found := self._document(source := posixpath.join(key, ".zarray")):
            attributes = self._document(posixpath.join(key, ".zattrs"))
            return Node({**found, "attributes": attributes}, source)
        return self._consolidated().get(key)

    def _consolidated(self) -> dict[str, Node]:
        if root := self._document(source := "zarr.json"):
            listed = self._mapping(root.get("consolidated_metadata") or {}, source)
        else:
            listed = self._document(source := ".zmetadata") or {}
        documents, nodes = self._mapping(listed.get("metadata", {}), source), {}
        for name, found in documents.items():
            if root and self._mapping(found, source).get("node_type") == "array":
                nodes[name] = Node(found, source)
            elif not root and posixpath.basename(name) == ".zarray":
                key = posixpath.dirname(name)
                attributes = documents.get(posixpath.join(key, ".zattrs"))
                nodes[key] = Node(
                    {**self._mapping(found, source), "attributes": attributes}, source
                )
        return nodes

    def arrays(self) -> dict[str, Node]:
        """Every array, by its key. That of a store which is itself an array is empty."""
        keys: Iterable[str] = [""] if self.array("") else self._consolidated()
        if not keys:
            keys = self._store.holding("zarr.json" if self._document("zarr.json") else ".zarray")
        keys = sorted(keys or self._store.holding("zarr.json"))
        nodes = zip(keys, self._store.each(self.array, keys), strict=True)
        return {key: node for key, node in nodes if node}
