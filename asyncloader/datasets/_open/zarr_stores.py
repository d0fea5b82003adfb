"""Telling a Zarr store by its metadata files, without looking at its chunks."""

import contextlib
import json
import os
import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any

from asyncloader._util import filenames, folders
from asyncloader.datasets._formats.zarr.stores import METADATA_FILES
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.folder import Folder
from asyncloader.errors import LoaderError


def is_folder(root: str) -> bool:
    return any(os.path.isfile(os.path.join(root, name)) for name in METADATA_FILES)


def is_remote_folder(url: str, storage: dict[str, Any]) -> bool:
    with contextlib.suppress(LoaderError):
        folder = Folder(url, **storage)
        try:
            return any(folder.read(name) is not None for name in METADATA_FILES)
        finally:
            folder.release()
    return False


def has_the_name(url: str) -> bool:
    return filenames.shown(url).rstrip("/").lower().endswith(".zarr")


def is_archive(file: File) -> bool:
    if file.remote and not file.path.lower().endswith(".zip"):
        return False
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            return any(posixpath.basename(name) in METADATA_FILES for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
        return False


def other_files(root: str) -> Iterator[str]:
    """The visible files of a local store that lie in none of its arrays, and are no metadata."""
    for top, inner, names in os.walk(root):
        if ".zarray" in names or ("zarr.json" in names and _is_array(top)):
            inner.clear()
            continue
        inner[:] = filter(folders.is_visible, inner)
        wanted = (name for name in names if folders.is_visible(name) and name not in METADATA_FILES)
        yield from (os.path.join(top, name) for name in wanted)


def _is_array(folder: str) -> bool:
    """Metadata that cannot be parsed counts too, so that the dataset says what is wrong."""
    with open(os.path.join(folder, "zarr.json"), "rb") as file:
        try:
            return bool(json.load(file)["node_type"] != "group")
        except (ValueError, LookupError, TypeError, RecursionError):
            return True
