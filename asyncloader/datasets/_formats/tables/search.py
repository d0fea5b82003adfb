"""The files of a table, whose `paths` may also name folders that other programs wrote."""

import os
import re
from typing import Any, NamedTuple

from asyncloader._util import filenames, folders
from asyncloader._util.exceptions import warn
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.opening import find_files
from asyncloader.errors import MissingFileError

PARQUET, CSV, JSON = {"parquet", "parq", "pq"}, {"csv", "tsv"}, {"jsonl", "ndjson", "json"}
ARROW = {"arrow", "arrows", "feather", "ipc"}

_FOREIGN = set().union(
    PARQUET | CSV | JSON,
    {"txt", "md", "rst", "pdf", "xml", "html", "yaml", "yml", "toml", "log", "py", "ipynb", "sh"},
    {"crc", "md5", "sha256", "lock", "tmp", "bak", "png", "jpg", "jpeg", "zip", "xlsx", "avro"},
    {"npy", "npz", "h5", "hdf5", "tar", "pkl", "pt", "arrow", "feather"},
)
_NOTES = ("readme", "license", "licence", "notice", "changelog", "makefile")
_LONE_JSON = re.compile(r"\D*\.json")
_PARTITION = re.compile(r"[^/=]+=[^/]*/")


def is_json(path: str) -> bool:
    """Whether the name ends in .json, apart from any compression."""
    return filenames.COMPRESSED.sub("", path.lower()).endswith((".json", ".json.zip"))


class TableFiles(NamedTuple):
    files: list[File]
    empty: list[str]  # These files have no bytes.
    given: list[str]  # These are the entries of the `paths` argument.


def find(paths: filenames.Paths, extensions: set[str], *storage: Any) -> TableFiles:
    """`storage` is the `storage_options`, `cache` and `cache_bytes` of `open_files`."""
    if isinstance(paths, folders.Found):  # `open` has chosen them by their content.
        given = paths.given
        if os.path.isdir(given[0]):
            paths = _checked(given[0], _visible(given[0], paths))
    else:
        given = filenames.entries(paths)
        listed = [name for entry in given for name in _listed(entry, extensions)]
        paths = given[0] if len(given) == 1 and listed == given else listed
    files, empty = find_files(paths, *storage)
    names = dict.fromkeys([*(file.path for file in files), *empty])
    left_out: set[str] = set()
    for url in (entry for entry in given if filenames.is_url(entry) and entry not in names):
        root = filenames.shown(url).removesuffix("/") + "/"
        below = [name for name in names if name.startswith(root)]
        left_out |= set(below) - set(kept := _of_format(root, below, extensions))
        if root.startswith("hf://"):  # A repository usually keeps its splits side by side.
            _checked(root, kept)
    files = [file for file in files if file.path not in left_out] or files
    return TableFiles(files, [name for name in empty if name not in left_out], given)


def _listed(entry: str, extensions: set[str]) -> list[str]:
    if not os.path.isdir(entry):
        return [entry]
    root = os.path.abspath(entry)
    if not (paths := sorted(folders.files_below(root), key=filenames.natural)):
        raise MissingFileError(f"{root!r} holds no files, apart from any hidden ones.")
    return _checked(root, _of_format(root, paths, extensions))


def _of_format(root: str, paths: list[str], extensions: set[str]) -> list[str]:
    """All but the files whose names show that they are something else, unless none would stay."""
    foreign = _FOREIGN - extensions

    def is_data(path: str) -> bool:
        stem, *ends = filenames.COMPRESSED.sub("", os.path.basename(path).lower()).split(".")
        return ends[-1] not in foreign if ends else stem not in _NOTES

    paths = _visible(root, list(filter(is_data, paths)) or paths)
    notes = {path for path in paths if _LONE_JSON.fullmatch(os.path.basename(path))}
    return without(root, paths, notes, "JSON files without a number beside other shards")


def _visible(root: str, paths: list[str]) -> list[str]:
    """pyarrow and Spark pass over names that start with an underscore."""
    aside = {path for path in paths if folders.is_set_aside(root, path)}
    return without(root, paths, aside, "Files and folders that start with an underscore")


def without(root: str, paths: list[str], doubtful: set[str], which: str) -> list[str]:
    if len(doubtful) in (0, len(paths)):
        return paths
    warn(
        f"{which} are left out of {root!r}, such as {min(doubtful)!r}. Give a glob to choose the "
        "files yourself."
    )
    return [path for path in paths if path not in doubtful]


def _checked(root: str, paths: list[str]) -> list[str]:
    """The files of a folder, which must be one table."""
    # A partition such as split=test becomes a column, so it does not go unnoticed.
    folders.refuse_splits(root, [root + _PARTITION.sub("", path[len(root) :]) for path in paths])
    if os.path.isdir(os.path.join(root, "_delta_log")):
        warn(
            f"{root!r} is a Delta table, and its log is not read, so rows that were deleted or "
            "rewritten are loaded too. Pass the list from deltalake.DeltaTable(path).file_uris()."
        )
    return paths
