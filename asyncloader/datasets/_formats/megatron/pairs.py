"""Finding the `.idx` and `.bin` pairs that a `paths` argument names."""

import contextlib
import os
import re
from typing import Any, NamedTuple

from asyncloader._util import braces, filenames, folders
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.opening import empty_error, find_files
from asyncloader.errors import LoaderError, MissingFileError

INDEX, DATA = SUFFIXES = ".idx", ".bin"
_WEB = re.compile(r"(https?://[^?#]*)(.*)", re.IGNORECASE | re.DOTALL)


class Pair(NamedTuple):
    idx: File
    bin: File | None  # It is None if it has no bytes.


def find_pairs(paths: filenames.Paths, **storage: Any) -> list[Pair]:
    given = filenames.entries(paths)
    try:
        files, empty = find_files(_patterns(given), **storage)
    except MissingFileError:
        # A folder in a bucket may be named without the final slash.
        if len(given) == 1 and filenames.is_url(url := given[0]) and url[-1] != "/":
            with contextlib.suppress(LoaderError):
                if not _WEB.match(url):
                    return find_pairs(f"{url}/", **storage)
        raise
    by_path = dict.fromkeys(empty) | {file.path: file for file in files}
    for path in by_path:
        if path.endswith(SUFFIXES) and (other := _other(path)) not in by_path:
            raise MissingFileError(f"There is no file {other!r}, which {path!r} needs.")
        if path.endswith(INDEX) and by_path[path] is None:
            raise empty_error(path)
    pairs = [Pair(f, by_path[_other(f.path)]) for f in files if f.path.endswith(INDEX)]
    if not pairs:
        raise MissingFileError(f"{filenames.shown(given[0])!r} has no .idx and .bin files.")
    return pairs


def _other(path: str) -> str:
    return path[:-4] + (DATA if path.endswith(INDEX) else INDEX)


def _patterns(given: list[str]) -> list[str]:
    """Paths and globs for both files of each pair. Naming both files gives the pair once."""
    shards: list[dict[str, str]] = []  # Each holds a pattern for each suffix.
    implied: dict[str, dict[str, str]] = {}  # Only the other file of these has been named.
    for entry in (name for each in given for name in _listed(each)):
        # On the web, each file may have a signature of its own.
        path, query = web.groups() if (web := _WEB.match(entry)) else (entry, "")
        if path in implied:
            implied.pop(path)[path[-4:]] = entry
        elif path.endswith(("*", "/")):
            shards.append({"": entry})
        else:
            is_file = path.endswith(SUFFIXES) and not os.path.isfile(path + INDEX)
            prefix = path[:-4] if is_file else path
            shards.append({suffix: prefix + suffix + query for suffix in SUFFIXES})
            if is_file:
                implied[_other(path)] = shards[-1]
    return [pattern for shard in shards for pattern in shard.values()]


def _listed(entry: str) -> list[str]:
    """The entry, or the files in it if it is a local folder."""
    if entry.endswith("}") and not os.path.exists(entry):  # The suffixes may be in the braces.
        return list(braces.expand(entry, filenames.shown(entry)))
    if not os.path.isdir(entry) or os.path.isfile(entry + INDEX):
        return [entry]
    root = os.path.abspath(entry)
    paths = [path for path in folders.files_below(root) if path.endswith(SUFFIXES)]
    if not paths:
        raise MissingFileError(f"{root!r} has no .idx and .bin files.")
    folders.refuse_splits(root, paths)
    return sorted(paths, key=filenames.natural)
