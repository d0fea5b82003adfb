"""The `paths` argument: a path, a URL, a glob, a brace pattern, or a list of them."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Set
from typing import Any

from asyncloader._util import braces
from asyncloader.errors import MissingFileError, OptionError, OptionTypeError

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Paths = PathLike | Iterable[PathLike]

_DIGITS = re.compile(r"([0-9]+)")
COMPRESSED = re.compile(r"\.(gz|zstd?|bz2|xz)\Z", re.IGNORECASE)
WILDCARD = re.compile(r"[*?[]")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_USER = re.compile(r"(?<=://)[^/]*@")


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


def is_url(path: str) -> bool:
    return ":" in path and _URL.match(path) is not None


def shown(url: str) -> str:
    """A URL without the parts that may hold a secret: its user and, on the web, its query."""
    url = _USER.sub("", url, count=1)
    return re.split(r"[?#]", url)[0] if url.lower().startswith("http") else url


def expand(paths: Any) -> Iterator[str]:
    """At least one path. A list and braces keep their order; globs and sets come in natural order.

    The plain entries of a list are not looked up, since there may be millions. A URL passes
    through with its braces expanded and its wildcards as they are.
    """
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        path = text(paths)
        is_plain = not (is_url(path) or _is_glob(path) or _unbraced(path) != [path])
        if is_plain and not os.path.isfile(path):
            path = path or os.getcwd()
            raise not_a_file(path) if os.path.exists(path) else missing(os.path.abspath(path))
        paths = [path]
    elif isinstance(paths, Set):
        paths = sorted(map(text, paths), key=natural)
    is_empty = True
    for path in (name for entry in paths for name in _unbraced(text(entry))):
        is_empty = False
        if is_url(path):
            yield path
        elif _is_glob(path):
            matches = set(filter(os.path.isfile, glob.iglob(path, recursive=True)))
            if not matches:
                raise MissingFileError(f"No file matches {os.path.abspath(path)!r}.")
            yield from sorted(matches, key=natural)
        else:
            yield path
    if is_empty:
        raise OptionError("paths is empty. Give at least one file.")


def _unbraced(path: str) -> list[str]:
    if "{" not in path or os.path.exists(path):
        return [path]
    return list(braces.expand(path, shown(path) if is_url(path) else path))


def _is_glob(path: str) -> bool:
    return WILDCARD.search(path) is not None and not os.path.exists(path)
