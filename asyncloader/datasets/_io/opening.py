"""Turning a `paths` argument into files, on disk or in an object store."""

import os
from collections.abc import Mapping
from typing import Any

from asyncloader._util import filenames
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.local import LocalFile
from asyncloader.datasets._io.remote import objects
from asyncloader.datasets._io.remote.cache import Cache
from asyncloader.datasets._io.remote.file import RemoteFile
from asyncloader.datasets._io.remote.store import Store
from asyncloader.errors import DataError, OptionError


def open_files(
    paths: filenames.Paths,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: filenames.PathLike | None = None,
    cache_bytes: int | None = None,
) -> list[File]:
    """Find the files that `paths` names, and return a `File` for each. Nothing is left open.

    A missing or empty file is an error, and so is a glob that matches nothing. The last three
    arguments apply only to URLs.

    Args:
        paths: A path, a URL, a glob, a brace pattern, or a list of them.
        storage_options: A dict of obstore's settings, such as the endpoint and the keys.
        cache: A local folder that keeps what was fetched.
        cache_bytes: The cap on the size of that folder.
    """
    files, empty = find_files(paths, storage_options, cache, cache_bytes)
    if empty:
        raise empty_error(empty[0])
    return files


def find_files(
    paths: filenames.Paths,
    storage_options: Mapping[str, Any] | None = None,
    cache: filenames.PathLike | None = None,
    cache_bytes: int | None = None,
) -> tuple[list[File], list[str]]:
    """The files with content, of which there must be one, and the paths of the empty ones."""
    store = open_store(storage_options, cache, cache_bytes)
    try:
        found = list(objects.find(store, filenames.expand(paths)))
        urls = [entry for entry in found if filenames.is_url(entry[0])]
        remote = iter(store.each_file(lambda entry: RemoteFile(store, *entry), urls))
    finally:
        store.release()
    files, empty = list[File](), []
    for name, _ in found:
        if not filenames.is_url(name) and os.path.isfile(name) and not os.path.getsize(name):
            empty.append(os.path.abspath(name))
        elif (file := next(remote) if filenames.is_url(name) else LocalFile(name)).size:
            files.append(file)
        else:
            empty.append(file.path)
    if not files:
        raise empty_error(empty[0])
    return files, empty


def empty_error(path: str) -> DataError:
    return DataError(f"{path!r} is empty (0 bytes).")


def open_store(
    storage_options: Mapping[str, Any] | None,
    cache: filenames.PathLike | None,
    cache_bytes: int | None,
) -> Store:
    """Check the arguments, and make what the remote files of one dataset share."""
    if cache is None and cache_bytes is not None:
        raise OptionError("cache_bytes caps a disk cache. Give its folder as well, with cache=.")
    return Store(storage_options, None if cache is None else Cache(cache, cache_bytes))
