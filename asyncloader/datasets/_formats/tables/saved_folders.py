"""The folders that Hugging Face's `save_to_disk` writes."""

import json
import os
import re
from typing import Any

from asyncloader._util import filenames, folders
from asyncloader.datasets._formats.tables import search
from asyncloader.datasets._io.opening import STORAGE, open_files, pinned
from asyncloader.errors import DataError, MissingFileError, OptionError, OptionTypeError

STATE, SPLITS = "state.json", "dataset_dict.json"
_MAX_BYTES = 64 << 20
_FILE_OR_PATTERN = re.compile(r"[*?]|\.(arrows?|feather|ipc)(\.\w+)?\Z", re.IGNORECASE)
_MAP_CACHE = re.compile(r"/cache-[0-9a-f]{16}[^/]*\.arrow\Z")


def is_saved(entry: str, **storage: Any) -> bool:
    """Whether it is a folder with the notes that `load_from_disk` looks for."""
    if not _may_be_folder(entry):
        return False
    notes = (_read(entry.rstrip("/"), name, storage) or {} for name in (STATE, SPLITS))
    return any("_data_files" in note or "splits" in note for note in notes)


def _may_be_folder(entry: str) -> bool:
    return not _FILE_OR_PATTERN.search(entry) if filenames.is_url(entry) else os.path.isdir(entry)


def find(paths: filenames.Paths, split: str | None, **storage: Any) -> search.TableFiles:
    """The Arrow files that `paths` names. A saved folder stands for the files that it lists."""
    if not isinstance(split, str | None):
        raise OptionTypeError(f"split must be the name of one, such as 'train', not {split!r}.")
    given = paths.given if isinstance(paths, folders.Found) else filenames.entries(paths)
    storage = pinned(storage)
    saved = [_data_files(entry, split, storage) for entry in given]
    if split is not None and None in saved:
        raise OptionError(
            f"split is {split!r}, but {filenames.shown(given[saved.index(None)])!r} is not a "
            "folder from save_to_disk. Name the files of that split instead."
        )
    if any(saved):
        paths = [name for entry, own in zip(given, saved, strict=True) for name in own or [entry]]
    elif not isinstance(paths, folders.Found):
        paths = given
    found = search.find(paths, search.ARROW, *map(storage.get, STORAGE))
    names = [file.path for file in found.files]
    named = set(map(os.path.basename, found.given))
    caches = {n for n in names if _MAP_CACHE.search(n) and os.path.basename(n) not in named}
    root = filenames.shown(given[0])
    kept = set(search.without(root, names, caches, "The caches of Hugging Face's map"))
    return found._replace(files=[file for file in found.files if file.path in kept])


def _data_files(entry: str, split: str | None, storage: dict[str, Any]) -> list[str] | None:
    """None if it is no saved folder."""
    if not _may_be_folder(entry):
        return None
    folder = entry.rstrip("/")
    if (state := _read(folder, STATE, storage)) is None:
        if (listed := _read(folder, SPLITS, storage)) is None:
            return None
        splits = _names(listed.get("splits"), f"{folder}/{SPLITS}", "splits")
        if split not in splits and (split is not None or len(splits) != 1):
            raise OptionError(
                f"{filenames.shown(folder)!r} has the splits {splits}"
                f"{'' if split is None else f', and not {split!r}'}. Choose one with split=."
            )
        folder = f"{folder}/{split or splits[0]}"
        if (state := _read(folder, STATE, storage)) is None:
            raise filenames.missing(filenames.shown(f"{folder}/{STATE}"))
    elif split not in (None, state.get("_split")):
        raise OptionError(
            f"split is {split!r}, but {filenames.shown(folder)!r} holds one dataset. Leave it out."
        )
    files = state.get("_data_files")
    if isinstance(files, list):
        files = [file.get("filename") if isinstance(file, dict) else None for file in files]
    names = _names(files, f"{folder}/{STATE}", "_data_files")
    if state.get("_indices_data_files"):
        raise DataError(
            f"{filenames.shown(folder)!r} was saved by an early release of datasets, "
            "with the order of its rows in another file. Load it and save it again."
        )
    if not names:
        raise DataError(f"{filenames.shown(folder)!r} was saved without any rows or files.")
    return [f"{folder}/{name}" for name in names]


def _names(names: Any, path: str, key: str) -> list[str]:
    """They must not lead out of the folder."""
    if isinstance(names, list) and all(
        isinstance(name, str) and re.fullmatch(r"(?!\.\.?\Z)[^/*?\0]+", name) for name in names
    ):
        return names
    raise DataError(
        f"{filenames.shown(path)!r} is not as save_to_disk writes it: {key} must list names "
        f"within its folder, and is {names!r:.200}."
    )


def _read(folder: str, name: str, storage: dict[str, Any]) -> dict[str, Any] | None:
    try:
        (file,) = open_files(f"{folder}/{name}", **storage)
    except MissingFileError:
        return None
    try:
        if file.size > _MAX_BYTES:
            raise DataError(f"{file.path!r} has more than {_MAX_BYTES >> 20} MiB.")
        data = file._head(file.size)
    finally:
        file.release()
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.path!r} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise DataError(f"{file.path!r} must hold a JSON object, as save_to_disk writes it.")
    return content
