"""Finding objects, and their sizes and versions."""

import fnmatch
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from asyncloader._util import filenames
from asyncloader.datasets._io.remote.failures import RangeIgnored, RangeOutside
from asyncloader.datasets._io.remote.store import Store
from asyncloader.datasets._io.remote.urls import Location
from asyncloader.errors import MissingFileError


class ObjectVersion(NamedTuple):
    """An object's size and version, which change when its content does."""

    size: int
    version: str  # It is empty if the server gives neither an ETag nor a date.

    @classmethod
    def of(cls, meta: Mapping[str, Any]) -> "ObjectVersion":
        # Azure quotes an ETag in an answer but not in a listing. A missing date comes as 1970.
        tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
        return cls(meta["size"], tag or str(int(meta["last_modified"].timestamp()) or ""))


def current_version(store: Store, location: Location) -> ObjectVersion:
    """Ask for the object's first byte, since a signed URL allows no HEAD request."""

    def first_byte(client: Any) -> ObjectVersion:
        answer = client.get(location.key, options={"range": (0, 1)})
        found = ObjectVersion.of(answer.meta)
        answer.bytes()  # Only then can the connection be used again.
        return found

    try:
        return store.request(location, first_byte)
    except (RangeIgnored, RangeOutside):
        return store.request(
            location, lambda client: ObjectVersion.of(client.get(location.key).meta)
        )


def find(store: Store, names: Iterable[str]) -> Iterator[tuple[str, ObjectVersion | None]]:
    """Replace each remote glob or prefix with its matches, and give their listed versions."""
    listing = functools.lru_cache(1)(functools.partial(_listing, store))
    for name in store.checked(names):
        pattern = Location(name) if filenames.is_url(name) else None
        if pattern and pattern.on_hub:
            store.pin(pattern)
        if not (pattern and pattern.is_pattern):
            yield name, None
            continue
        parts = pattern.key.split("/")
        if not parts[-1]:
            parts[-1] = "**"
        fixed = next(n for n, part in enumerate(parts) if filenames.WILDCARD.search(part))
        folder = "/".join([pattern.root, *parts[:fixed], ""])
        listed = listing(folder, len(parts) > fixed + 1 or parts[-1] == "**")
        keys = _matching_keys(listed, "/".join(parts))
        urls = {f"{pattern.root}/{key}": listed[key] for key in sorted(keys, key=filenames.natural)}
        empty = [url for url, found in urls.items() if found.size == 0]
        for url, is_folder in zip(
            empty, store.each_file(functools.partial(_is_folder, store), empty), strict=True
        ):
            if is_folder:
                del urls[url]
        if not urls:
            raise MissingFileError(f"No file matches {pattern.path!r}.")
        yield from urls.items()


def _matching_keys(keys: Collection[str], pattern: str) -> set[str]:
    def match(glob: str) -> set[str]:
        parts = glob.split("/")
        return {key for key in keys if _matches(key.split("/"), parts)}

    def is_folder(name: str) -> bool:
        return any(key.startswith(f"{name}/") for key in keys)

    if pattern in keys:  # The name only looks like a glob.
        return {pattern}
    return filenames.glob_matches(pattern, match, is_folder)


def _listing(store: Store, folder: str, deep: bool) -> dict[str, ObjectVersion]:
    location = Location(folder)

    def list_all(client: Any) -> dict[str, ObjectVersion]:
        prefix = location.key or None
        pages = client.list(prefix) if deep else [client.list_with_delimiter(prefix)["objects"]]
        return {meta["path"]: ObjectVersion.of(meta) for page in pages for meta in page}

    return store.request(location, list_all, paged=True)


def _is_folder(store: Store, url: str) -> bool:
    """Consoles make a folder as an empty object `name/`, which obstore lists as `name`."""
    location = Location(url)
    try:
        store.request(location, lambda client: client.head(location.key))
    except MissingFileError:
        return True
    return False


def _matches(names: Sequence[str], parts: Sequence[str]) -> bool:
    """The rules of `glob`: `*` stays within a folder, `**` does not, and both skip dot files."""
    reached = {0}  # These are the numbers of names that the parts so far can match.
    for number, part in enumerate(parts):
        if part == "**":
            for n, name in enumerate(names):
                if n in reached and not name.startswith("."):
                    reached.add(n + 1)
            if number < len(parts) - 1:
                continue
            return len(names) in reached
        reached = {
            n + 1
            for n in reached - {len(names)}
            if fnmatch.fnmatchcase(names[n], part) and (names[n][:1] != "." or part[:1] == ".")
        }
    return len(names) in reached
