"""Whole files as samples."""

import array
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

from asyncloader._util import filenames
from asyncloader._util.offload import Offload
from asyncloader._util.progress import Progress
from asyncloader.datasets import _combine
from asyncloader.datasets._dataset import CheckedDataset
from asyncloader.datasets._io import whole
from asyncloader.datasets._io.opening import open_store
from asyncloader.datasets._io.remote import objects, pacing
from asyncloader.datasets._io.remote.file import RemoteFile, read_whole
from asyncloader.datasets._io.remote.objects import ObjectVersion
from asyncloader.datasets._io.remote.store import Store
from asyncloader.datasets._readers import Readers, release_all

_THREADS = 16
_FILES_PER_CALL = 32  # A call on a thread costs as much as reading several cached files.


class _PackedPaths(Sequence[str]):
    """Paths in two arrays. A list of strings is larger, and reading it dirties shared pages.

    An object that a listing found is kept with its size and version, each after a NUL.
    """

    def __init__(self, found: Iterable[tuple[str, ObjectVersion | None]]) -> None:
        self._any_remote = False
        self._folder = os.getcwd()
        self._text = bytearray()
        self._bounds = array.array("q", [0])
        encoding = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
        for path, listed in found:
            if ":" in path and filenames.is_url(path):
                self._any_remote = True
            self._text += (f"{path}\0{listed[0]}\0{listed[1]}" if listed else path).encode(
                *encoding
            )
            self._bounds.append(len(self._text))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        name = self._entry(at)[0]
        return filenames.shown(name) if filenames.is_url(name) else name

    def __repr__(self) -> str:
        return f"<{len(self)} paths>"

    def _entry(self, index: int) -> tuple[str, ObjectVersion | None]:
        """The absolute path or the whole URL, and the version that a listing gave."""
        entry = self._text[self._bounds[index] : self._bounds[index + 1]]
        name, *listed = os.fsdecode(bytes(entry)).split("\0")
        if self._any_remote and filenames.is_url(name):
            return name, ObjectVersion(int(listed[0]), listed[1]) if listed else None
        return name if name.startswith("/") else os.path.join(self._folder, name), None


class FileDataset(CheckedDataset):
    """Each file's bytes as they are stored, without decompressing them.

    A file that is named in a list is first looked for when it is read. A loader reads on the
    dataset's own threads. It uses aiofiles for single samples, and reads up to 32 files in each
    call for batches. The other options are for URLs, as in `open_files`.
    """

    def __init__(
        self,
        paths: filenames.Paths,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self._store = open_store(storage_options, cache, cache_bytes)
        try:
            with Progress("Finding files"):
                self._paths = _PackedPaths(objects.find(self._store, filenames.expand(paths)))
        finally:
            self._store.release()
        self._al_length = len(self._paths)

    @classmethod
    def _from_found(
        cls, store: Store, found: Iterable[tuple[str, ObjectVersion | None]]
    ) -> "FileDataset":
        """The dataset of these very paths. None is taken for a pattern, and there may be none."""
        dataset = cls.__new__(cls)
        dataset._store, dataset._paths = store, _PackedPaths(found)
        dataset._al_length = len(dataset._paths)
        return dataset

    def _read(self, index: int) -> bytes:
        name, listed = self._paths._entry(index)
        if self._paths._any_remote and filenames.is_url(name):
            return read_whole(self._store, name, listed)
        return whole.read(name)

    def _open(self, index: int) -> BinaryIO:
        """A seekable stream, for a reader that needs only a part of the file."""
        name, listed = self._paths._entry(index)
        if filenames.is_url(name):
            return RemoteFile(self._store, name, listed).open()
        return open(whole.open_regular(name)[0], "rb")

    def _al_readers(self, plain: bool) -> Readers:
        paths, store, any_remote = self._paths, self._store, self._paths._any_remote
        read = self._read

        def read_many(indices: list[int]) -> list[bytes]:
            return store.each_file(read, indices) if any_remote else list(map(read, indices))

        if plain:
            return Readers(
                get_batch=lambda indices: read_many(indices.tolist()),
                get_items=read_many,
                get_item=read,
                locate=paths.__getitem__,
                release=store.release,
            )
        offload = Offload("files", _THREADS)
        read_on_thread, read_many_on_thread = offload.wrap(read), offload.wrap(read_many)

        async def get_local(index: int) -> bytes:
            return await whole.read_async(paths._entry(index)[0], offload.threads)

        async def get_remote(index: int) -> Any:
            with pacing.wanted():
                return await read_on_thread(index)

        async def get_items(indices: list[int]) -> list[bytes]:
            if any_remote:  # A request takes far longer than a call on a thread.
                return await _combine.gather(map(get_remote, indices))
            starts = range(0, len(indices), _FILES_PER_CALL)
            calls = (read_many_on_thread(indices[at : at + _FILES_PER_CALL]) for at in starts)
            return [data for group in await _combine.gather(calls) for data in group]

        return Readers(
            get_items=get_items,
            get_item=get_remote if any_remote else get_local,
            is_async=True,
            locate=paths.__getitem__,
            release=release_all([offload.release, store.release]),
        )
