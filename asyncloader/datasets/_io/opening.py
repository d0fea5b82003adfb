"""Turning a `paths` argument into files, on disk or in an object store."""

import contextlib
from collections.abc import Mapping
from typing import Any

from asyncloader._util import filenames
from asyncloader._util.progress import Progress
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.local import LocalFile
from asyncloader.datasets._io.remote import objects
from asyncloader.datasets._io.remote.cache import Cache
from asyncloader.datasets._io.remote.file import RemoteFile
from asyncloader.datasets._io.remote.store import PinnedOptions, Store
from asyncloader.datasets._io.remote.urls import Location
from asyncloader.errors import DataError, LoaderError, MissingFileError, OptionError

STORAGE = ("storage_options", "cache", "cache_bytes")  # Every format takes these, for URLs.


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

    def opened(entry: tuple[str, objects.ObjectVersion | None]) -> File:
        file = RemoteFile(store, *entry) if filenames.is_url(entry[0]) else LocalFile(entry[0])
        bar.advance(file.path)
        return file

    try:
        with Progress("Finding files") as bar:
            found = list(objects.find(store, filenames.expand(paths)))
            urls = [entry for entry in found if filenames.is_url(entry[0])]
            remote = iter(store.each_file(opened, urls))
            every = [next(remote) if filenames.is_url(e[0]) else opened(e) for e in found]
    except MissingFileError:
        # Spark and pyarrow name a folder in a bucket without the final slash.
        if isinstance(paths, str) and filenames.is_url(paths):
            url = Location(paths)
            if not (url.on_web or url.is_pattern):
                with contextlib.suppress(LoaderError):
                    return find_files(f"{paths}/", storage_options, cache, cache_bytes)
        raise
    finally:
        store.release()
    files = [file for file in every if file.size]
    empty = [file.path for file in every if not file.size]
    if not files:
        raise empty_error(empty[0])
    return files, empty


def open_one(dataset: str, path: filenames.PathLike, **storage: Any) -> File:
    """The file of a dataset that reads only one."""
    files = open_files(filenames.text(path), **storage)
    if len(files) > 1:
        raise OptionError(
            f"{dataset} reads one file, and there are {len(files)}, such as {files[0].path!r} and "
            f"{files[1].path!r}. Name one, or join a dataset for each with Concat."
        )
    return files[0]


def pinned(storage: dict[str, Any]) -> dict[str, Any]:
    """The storage arguments for a dataset that finds its files in several calls, at one commit."""
    options = storage.get("storage_options")
    if isinstance(options, PinnedOptions) or not isinstance(options, Mapping | None):
        return storage
    return {**storage, "storage_options": PinnedOptions(options or {})}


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
