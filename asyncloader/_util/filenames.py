"""The `paths` argument: a path, a URL, a glob, a brace pattern, or a list of them."""

import errno
import fnmatch
import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

from asyncloader._util import braces
from asyncloader.errors import MissingFileError, OptionError, OptionTypeError

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Paths = PathLike | Iterable[PathLike]

_DIGITS = re.compile(r"([0-9]+)")
COMPRESSED = re.compile(r"\.(gz|zstd?|bz2|xz)\Z", re.IGNORECASE)
WILDCARD = re.compile(r"[*?[]")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# Spark, Hadoop, Dask and Delta Lake write these beside the data.
_LEFTOVER = re.compile(
    r"_(SUCCESS|temporary|(common_|spark_)?metadata|delta_log|(started|committed)_(vacuum)?\d+)"
    r"|.*(_\$folder\$|\._COPYING_)"
)
_USER = re.compile(r"(?<=://)[^/]*@")
_BAD_PATH = frozenset({errno.ELOOP, errno.ENAMETOOLONG})
NO_FILE = _BAD_PATH | {errno.ENOENT, errno.ENOTDIR}  # With these errors, a path leads to no file.


def natural(path: str) -> str:
    """A sort key that puts `part2` before `part10`. Text sorts far faster than a list does."""
    pieces = _DIGITS.split(path)
    pieces[1::2] = map(_sortable, pieces[1::2])
    return f"{''.join(pieces)}\0\0{path}"


@functools.lru_cache(4096)
def _sortable(digits: str) -> str:
    """A number's length comes before its digits, and both come before any text."""
    digits = digits.lstrip("0")
    return f"\0{chr(1 + len(digits))}{digits}"


def text(path: Any) -> str:
    """A path as text, with `~` expanded."""
    if _is_open_file(path):
        raise OptionTypeError(
            f"This {type(path).__name__} is a file object, but a dataset opens its files itself, "
            "in each process. Pass the path, after saving the data if it is only in memory."
        )
    try:
        name = os.fsdecode(path)
    except TypeError:
        raise OptionTypeError(f"A path must be a str or a Path, not {path!r:.200}.") from None
    if "\0" in name:
        raise OptionError(
            f"{shown(name)[:40]!r} holds a NUL, which no path can. If it is a file's content, "
            "save it and pass the path."
        )
    return os.path.expanduser(name)


def _is_open_file(thing: Any) -> bool:
    """Whether it is a stream, or an open archive such as `np.load` and `h5py.File` return."""
    if isinstance(thing, str | bytes | os.PathLike):
        return False
    return hasattr(thing, "close") and (hasattr(thing, "read") or isinstance(thing, Mapping))


def is_several(paths: Any) -> bool:
    """Whether the argument is a collection of paths. An open file is not, though it has lines."""
    is_one = isinstance(paths, str | bytes | os.PathLike) or _is_open_file(paths)
    return isinstance(paths, Iterable) and not is_one and getattr(paths, "ndim", 1) != 0


def missing(path: str, error: OSError | None = None) -> MissingFileError:
    reason = f": {error.strerror}" if error and error.errno in _BAD_PATH else ""
    return MissingFileError(f"There is no file {path!r}{reason}.")


def not_a_file(path: str) -> OptionError:
    if os.path.isdir(path):
        pattern = os.path.join(path, "*")
        return OptionError(f"{path!r} is a folder. Name its files, or give a glob: {pattern!r}.")
    return OptionError(f"{path!r} is a pipe or a device, not a regular file.")


def is_leftover(name: str) -> bool:
    """Whether a file or a folder is a job's marker, summary or unfinished output, and no data."""
    return "_" in name and _LEFTOVER.fullmatch(name) is not None


def may_have_leftover(path: str) -> bool:
    """A quick test of names with slashes between them. If it is false, none is a leftover."""
    names = f"/{path}/"
    return "/_" in names or "_/" in names or "$/" in names


def is_url(path: str) -> bool:
    return ":" in path and _URL.match(path) is not None


def shown(url: str) -> str:
    """A URL without the parts that may hold a secret: its user and, on the web, its query."""
    url = _USER.sub("", url, count=1)
    return re.split(r"[?#]", url)[0] if url.lower().startswith("http") else url


def entries(paths: Any) -> list[str]:
    """What the argument lists, as text and before any expansion."""
    if isinstance(paths, Set):
        return sorted(map(text, paths), key=natural)
    return list(map(text, paths if is_several(paths) else [paths]))


def expand(paths: Any) -> Iterator[str]:
    """At least one path. A list and braces keep their order; globs and sets come in natural order.

    The plain entries of a list are not looked up, since there may be millions. A URL passes
    through with its braces expanded and its wildcards as they are.
    """
    if not is_several(paths):
        path = text(paths)
        is_plain = not (is_url(path) or _is_glob(path) or _unbraced(path) != [path])
        if is_plain and not os.path.isfile(path):
            try:
                os.stat(path := path or os.getcwd())
            except OSError as error:
                raise missing(os.path.abspath(path), error) from None
            raise not_a_file(path)
        paths = [path]
    elif isinstance(paths, Set):
        paths = entries(paths)
    is_empty = True
    for path in (name for entry in paths for name in _unbraced(text(entry))):
        is_empty = False
        if is_url(path):
            yield path
        elif _is_glob(path):
            matches = glob_matches(path, _files_matching, os.path.isdir)
            if not matches:
                raise MissingFileError(f"No file matches {os.path.abspath(path)!r}.")
            yield from sorted(matches, key=natural)
        else:
            yield path
    if is_empty:
        raise OptionError("paths is empty. Give at least one file.")


def glob_matches(
    pattern: str, match: Callable[[str], set[str]], is_folder: Callable[[str], bool]
) -> set[str]:
    """What `match` finds for a glob. Brackets are plain text wherever names really have them.

    As with hidden files, only a part of the pattern that starts like a leftover matches one.
    """
    asked = [part for part in pattern.split("/") if part[:1] == "_" or is_leftover(part)]

    def is_wanted(path: str) -> bool:
        if not may_have_leftover(path):
            return True
        leftovers = filter(is_leftover, path.split("/"))
        return all(any(fnmatch.fnmatchcase(name, part) for part in asked) for name in leftovers)

    for bracketed in reversed(list(re.finditer(r"\[[^/]*", pattern))):
        start, rest = pattern[: bracketed.end()], pattern[bracketed.end() :]
        if (found := match(start.replace("[", "[[]") + rest)) or is_folder(start):
            return set(filter(is_wanted, found))
    return set(filter(is_wanted, match(pattern)))


def _files_matching(pattern: str) -> set[str]:
    """The files that `glob` finds. A folder's listing says which are files, without a `stat`."""
    folder, name = (pattern, "*") if os.path.basename(pattern) == "**" else os.path.split(pattern)
    if not WILDCARD.search(name):
        return set(filter(os.path.isfile, glob.iglob(pattern, recursive=True)))
    matches, files = re.compile(fnmatch.translate(name)).match, set()
    for found in glob.iglob(os.path.join(folder, "."), recursive=True):
        with suppress(OSError), os.scandir(found) as listed:
            files |= {
                found[:-1] + entry.name
                for entry in listed
                if matches(entry.name)
                and (entry.name[0] != "." or name[0] == ".")
                and (os.path.isfile(entry) if entry.is_symlink() else entry.is_file())
            }
    return files


def _unbraced(path: str) -> list[str]:
    """Braces are plain text in the name of a file or a folder that exists."""
    if "{" not in path:
        return [path]
    ends = [braced.end() for braced in re.finditer(r"\{[^/]*", path)]
    plain = max((end for end in ends if os.path.exists(path[:end])), default=0)
    names = braces.expand(path[plain:], shown(path))
    return [path[:plain] + name for name in names]


def _is_glob(path: str) -> bool:
    return WILDCARD.search(path) is not None and not os.path.exists(path)
