"""What the folders of images, audio and video share: files, labelled by their folders."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, ClassVar

import numpy as np

from asyncloader._codecs.undecodable import Undecodable
from asyncloader._util import filenames, rng
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader._util.progress import Progress
from asyncloader.datasets import _class_search
from asyncloader.datasets._class_search import FileKind
from asyncloader.datasets._dataset import CheckedDataset
from asyncloader.datasets._files import FileDataset
from asyncloader.datasets._io.opening import open_store
from asyncloader.datasets._io.remote import objects
from asyncloader.datasets._io.remote.store import Store
from asyncloader.datasets._io.remote.urls import Location
from asyncloader.datasets._readers import Readers
from asyncloader.errors import DataError, OptionError


def _extensions(given: Any) -> frozenset[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not names or not all(isinstance(name, str) for name in names):
        raise OptionError(f'extensions must be like ".png" or [".jpg", ".png"], not {given!r}.')
    return frozenset("." + name.lower().removeprefix(".") for name in names)


def _find(
    root: str, kind: FileKind, store: Store
) -> tuple[dict[str, list[str]], dict[str, objects.ObjectVersion | None]]:
    """The files of each class, and the versions of those that are remote."""
    if not filenames.is_url(root):
        return _class_search.scan(os.path.join(os.getcwd(), root), kind), {}
    location = Location(root)
    if location.on_web:
        raise OptionError(
            f"{location.path!r} is on a web server, whose folders cannot be listed. "
            "Give the files' URLs to FileDataset, and decode them in a transform."
        )
    if "*" in location.key:
        raise OptionError(f"{location.path!r} is a glob. Give the folder that holds the classes.")
    prefix = root.rstrip("/") + "/"
    try:
        with Progress(f"Finding {kind.noun}s"):
            listed = dict(objects.find(store, [prefix]))
    finally:
        store.release()
    return _class_search.group(prefix, listed, kind), listed


class MediaFolder(CheckedDataset):
    """`(decoded file, label)`. A subclass sets `_kind`, and defines `_decode` and `_field`."""

    _kind: ClassVar[FileKind]
    _reads_whole_files = False  # Then a batch's remote files are fetched together.

    classes: tuple[str, ...]
    """The sorted names of the classes. A label is a position in them."""
    paths: Sequence[str]
    """The file of each sample."""

    def __init__(
        self,
        root: filenames.PathLike,
        extensions: str | Iterable[str] | None,
        storage_options: Mapping[str, Any] | None,
        cache: filenames.PathLike | None,
        cache_bytes: int | None,
    ) -> None:
        kind = self._kind
        if extensions is not None:
            kind = FileKind(kind.noun, _extensions(extensions))
        store = open_store(storage_options, cache, cache_bytes)
        found, versions = _find(filenames.text(root), kind, store)
        self.classes = tuple(found)
        self._set_files(store, ((p, versions.get(p)) for paths in found.values() for p in paths))
        counts = np.array([len(paths) for paths in found.values()], np.intp)
        self._labels = np.arange(len(found), dtype=np.int64).repeat(counts)

    def _set_files(
        self, store: Store, found: Iterable[tuple[str, objects.ObjectVersion | None]]
    ) -> None:
        self._files = FileDataset._from_found(store, found)
        self.paths = self._files._paths
        self._al_length = len(self.paths)

    @property
    def targets(self) -> Array:
        """The label of each sample, as a read-only int64 array."""
        labels = self._labels.view()
        labels.flags.writeable = False
        return labels

    def _decode(self, file: BinaryIO, out: Array | None) -> Array:
        """Decode a file, into `out` if it is given, or raise `Undecodable`."""
        raise NotImplementedError

    def _field(self) -> Field | None:
        """What `_decode` gives, if that is the same for all files."""
        raise NotImplementedError

    def _open_each(self, indices: list[int]) -> Iterator[BinaryIO]:
        files = self._files
        if not self._reads_whole_files:
            return map(files._open, indices)
        if files._paths._any_remote:
            return map(io.BytesIO, files._store.each_file(files._read, indices))
        return map(io.BytesIO, map(files._read, indices))

    def _decode_sample(self, index: int, file: BinaryIO, out: Array | None = None) -> Array:
        try:
            with file:
                return self._decode(file, out)
        except Undecodable as error:
            message = f"Cannot decode {self._kind.noun} {index} ({self.paths[index]!r}): {error}."
            raise DataError(message) from error.__cause__

    def _al_readers(self, plain: bool) -> Readers:
        labels, field = self._labels, self._field()

        def get_item(index: int) -> tuple[Array, Any]:
            return self._decode_sample(index, next(self._open_each([index]))), labels[index]

        def read_into(indices: Array, out: Any) -> None:
            out[1][:] = labels[indices]
            numbers = indices.tolist()
            for row, file in enumerate(self._open_each(numbers)):
                with rng.at_rows([row]):
                    self._decode_sample(numbers[row], file, out[0][row])

        return Readers(
            read_into=None if field is None else read_into,
            schema=None if field is None else (field, Field((), np.int64)),
            get_item=get_item,
            locate=self.paths.__getitem__,
            release=self._files._store.release,
        )

    def _al_details(self) -> list[str]:
        return [f"{len(self.classes)} classes"]
