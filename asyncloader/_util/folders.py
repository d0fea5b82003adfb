"""Searching a folder for data."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator

from asyncloader._util import filenames
from asyncloader.errors import OptionError

_SYSTEM_FILES = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
    | {"lost+found", "thumbs.db", "desktop.ini", "icon\r"}
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")


class Found(list[str]):
    """The paths that a search found, which remember the `paths` argument that asked for them."""

    def __init__(self, paths: Iterable[str], given: list[str]) -> None:
        super().__init__(paths)
        self.given = given


def composed(name: str) -> str:
    """macOS stores é as two characters, which would sort elsewhere and change the labels."""
    return unicodedata.normalize("NFC", name)


def is_visible(name: str) -> bool:
    """Whether a name is neither hidden nor one of the system's own."""
    return name[:1] != "." and name.lower() not in _SYSTEM_FILES


def visible_entries(folder: str) -> list[os.DirEntry[str]]:
    """All but hidden files, the system's own, and leftovers."""
    with os.scandir(folder) as listed:
        entries = {entry.name: entry for entry in listed}
    names = sorted(filter(is_visible, entries))
    together = "/".join(names)  # One look at all names mostly saves two for each.
    if filenames.may_have_leftover(together):
        names = [name for name in names if not filenames.is_leftover(name)]
    if not together.isascii():
        names.sort(key=composed)
    return [entries[name] for name in names]


def is_folder(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir raises for a link that leads to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def files_below(root: str) -> Iterator[str]:
    """The visible files at any depth."""
    pending, seen = [root], set[str]()
    while pending:
        folder = pending.pop()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        for entry in visible_entries(folder):
            if is_folder(entry):
                pending.append(entry.path)
            else:
                yield entry.path


def is_set_aside(root: str, path: str) -> bool:
    """Whether a name below `root` starts with an underscore, which hides it in a table's folder."""
    return any(name[:1] == "_" and "=" not in name for name in path[len(root) :].split("/"))


def refuse_splits(root: str, paths: list[str], *, classes: str = "") -> None:
    """Joining a training set and a test set would go unnoticed, and spoil every score.

    `classes` names the dataset, if it takes the folders in `root` as classes.
    """
    names = {path[len(root) :].lstrip(os.sep) for path in paths}
    if classes:  # A class may well be called "test tube".
        names = {name.partition(os.sep)[0] for name in names}
    find = _SPLIT.fullmatch if classes else _SPLIT.search
    splits = {match[1]: name for name in sorted(names) if (match := find(name.lower()))}
    if len(splits) > 1:
        raise OptionError(
            f"{root!r} seems to hold several splits, such as {sorted(splits.values())}. Open one "
            "of them, by its folder or a glob. To read them as one, give "
            f"{'the folder to ' + classes if classes else 'a glob of them all'}."
        )
