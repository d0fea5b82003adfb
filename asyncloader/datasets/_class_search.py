"""Finding the classes in a folder, and the files of each."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from asyncloader._util import folders
from asyncloader._util.exceptions import warn
from asyncloader._util.progress import Progress
from asyncloader.errors import MissingFileError, OptionError

_EXTENSION = re.compile(r"\.[a-z][a-z0-9]*\Z")
_HEAD = 64  # bytes given to `FileKind.recognise`

_Identity = tuple[int, int]


class FileKind(NamedTuple):
    """Which files are samples."""

    noun: str  # for messages, which add an "s" to it
    extensions: frozenset[str]
    unsupported: frozenset[str] = frozenset()  # extensions that are left out with a warning
    recognise: Callable[[bytes], object] | None = None  # judges a file without an extension


def _identity(path: str | Path) -> _Identity:
    status = os.stat(path)
    return status.st_dev, status.st_ino


class _Search:
    def __init__(self, root: str, kind: FileKind) -> None:
        self._root, self._kind, self._skipped = root, kind, Counter[str]()
        self.classes = dict[str, list[str]]()
        self.loose = list[str]()
        self.left_out = list[str]()

    def is_sample(self, name: str, local: os.DirEntry[str] | None = None) -> bool:
        match, found = _EXTENSION.search(name.lower()), False
        if match:
            found = match[0] in self._kind.extensions
        elif self._kind.recognise and local and os.path.isfile(local):
            with open(local, "rb") as file:
                found = bool(self._kind.recognise(file.read(_HEAD)))
        if not found:
            self._skipped[match[0] if match else ""] += 1
        return found

    def below(self, top: str, seen: set[_Identity], bar: Progress) -> Iterator[str]:
        """The samples at any depth. A folder in `seen` is not entered again."""
        pending = [top]
        while pending:
            folder = pending.pop()
            if (identity := _identity(folder)) in seen:
                continue
            seen.add(identity)
            inner = []
            entries = folders.visible_entries(folder)
            bar.advance(folder, len(entries))
            for entry in entries:
                if folders.is_folder(entry):
                    inner.append(entry.path)
                elif self.is_sample(entry.name, entry):
                    yield entry.path
            pending += reversed(inner)

    def result(self, own_name: str) -> dict[str, list[str]]:
        """The classes, after a warning of what was left out."""
        kind, skipped, loose, left_out = self._kind, self._skipped, self.loose, self.left_out
        if not self.classes and not loose:
            seen = ", ".join(f"{n} with extension {e!r}" for e, n in skipped.most_common(8))
            raise MissingFileError(
                f"There are no {kind.noun}s in {self._root!r}. Looked for "
                f"{' '.join(sorted(kind.extensions))} in any case; "
                f"files skipped: {seen or 'none, apart from any hidden ones'}."
            )
        if loose and self.classes:
            left_out.append(f"{len(loose)} outside any class folder, such as {loose[0]!r}")
        unread = sorted(kind.unsupported & skipped.keys())
        left_out += [f"{skipped[e]} in the unsupported format {e}" for e in unread]
        if left_out:
            warn(f"{kind.noun.capitalize()}s left out of {self._root!r}: {'; '.join(left_out)}.")
        return self.classes or {folders.composed(own_name): loose}


def scan(root: str, kind: FileKind) -> dict[str, list[str]]:
    """The paths of each class, both in an order that does not depend on the file system."""
    if not os.path.exists(root):
        raise MissingFileError(f"There is no folder {root!r}.")
    if not os.path.isdir(root):
        raise OptionError(f"{root!r} is a file. Give a folder that has a folder for each class.")
    real = Path(root).resolve()
    above = {_identity(folder) for folder in (real, *real.parents)}
    with Progress(f"Finding {kind.noun}s") as bar:
        search, entries = _Search(root, kind), folders.visible_entries(root)
        for entry in entries:
            if folders.is_folder(entry):
                if paths := list(search.below(entry.path, set(above), bar)):
                    search.classes.setdefault(folders.composed(entry.name), []).extend(paths)
            elif search.is_sample(entry.name, entry):
                search.loose.append(entry.path)
            elif entry.is_symlink() and not os.path.exists(entry):
                search.left_out.append(f"the broken link {entry.name!r}")
    return search.result(real.name) if entries else {}


def group(root: str, urls: Iterable[str], kind: FileKind) -> dict[str, list[str]]:
    """Like `scan`, and in its order, for the URLs listed below a `root` that ends in a slash."""

    def order(names: list[str]) -> tuple[list[str], str]:
        return list(map(folders.composed, names[:-1])), folders.composed(names[-1])

    search, depth = _Search(root, kind), root.count("/")
    by_names = [(url.split("/")[depth:], url) for url in urls]
    for names, url in sorted(by_names, key=lambda pair: order(pair[0])):
        if not all(map(folders.is_visible, names)) or not search.is_sample(names[-1]):
            continue
        if len(names) > 1:
            search.classes.setdefault(folders.composed(names[0]), []).append(url)
        else:
            search.loose.append(url)
    return search.result(root.split("/")[-2])
