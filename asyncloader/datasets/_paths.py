"""The `paths` argument: a path, a glob, or a list of them."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Set
from typing import Any

from asyncloader._errors import MissingFileError, OptionError, OptionTypeError

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Paths = PathLike | Iterable[PathLike]

_DIGITS = re.compile(r"([0-9]+)")
_WILDCARD = re.compile(r"[*?[]")


def natural(path: str) -> tuple[list[Any], str]:
    """A sort key that puts `part2` before `part10`."""
    pieces: list[Any] = _DIGITS.split(path)
    pieces[1::2] = map(int, pieces[1::2])
    return pieces, path


def text(path: Any) -> str:
    """A path as text, with `~` expanded."""
    try:
        return os.path.expanduser(os.fsdecode(path))
    except TypeError:
        raise OptionTypeError(f"A path must be a str or a Path, not {path!r}.") from None


def missing(path: str) -> MissingFileError:
    return MissingFileError(f"There is no file {path!r}.")


def not_a_file(path: str) -> OptionError:
    if os.path.isdir(path):
        pattern = os.path.join(path, "*")
        return OptionError(f"{path!r} is a folder. Name its files, or give a glob: {pattern!r}.")
    return OptionError(f"{path!r} is a pipe or a device, not a regular file.")


def expand(paths: Any) -> Iterator[str]:
    """At least one path. A list keeps its order; globs and sets come in natural order.

    The plain entries of a list are not looked up, since there may be millions.
    """
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        path = text(paths)
        if not _is_glob(path) and not os.path.isfile(path):
            raise not_a_file(path) if os.path.exists(path) else missing(os.path.abspath(path))
        paths = [path]
    elif isinstance(paths, Set):
        paths = sorted(map(text, paths), key=natural)
    is_empty = True
    for path in map(text, paths):
        is_empty = False
        if not _is_glob(path):
            yield path
            continue
        matches = set(filter(os.path.isfile, glob.iglob(path, recursive=True)))
        if not matches:
            raise MissingFileError(f"No file matches {os.path.abspath(path)!r}.")
        yield from sorted(matches, key=natural)
    if is_empty:
        raise OptionError("paths is empty. Give at least one file.")


def _is_glob(path: str) -> bool:
    return _WILDCARD.search(path) is not None and not os.path.exists(path)
