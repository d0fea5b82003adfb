"""Finding columns by their names, which the files of one table may spell differently."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from asyncloader.datasets._formats.tables import arrow
from asyncloader.errors import DataError, OptionError

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def folded(name: str) -> str:
    """A column's name without what people vary as they type it."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def find_column(name: str, names: Sequence[str], place: str) -> int:
    """The position of the one column with this name, in another letter case if need be."""
    found = [i for i, other in enumerate(names) if other == name]
    found = found or [i for i, other in enumerate(names) if folded(other) == folded(name)]
    if len(found) > 1:
        raise DataError(
            f"{place} has {len(found)} columns named {name!r}. Rename them, or choose others with "
            "columns=."
        )
    if not found:
        raise no_column(name, names, place)
    return found[0]


class NoColumn(DataError):
    """`with_partitions` adds the columns that only it knows, and raises a plain `DataError`."""


def no_column(name: str, names: Sequence[str], place: str) -> NoColumn:
    return NoColumn(f"{place} has no column {name!r}. It has {listing(names)}.")


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(repr(name[:80]) for name in names[:20]) + more


def check_known(option: str, given: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in given:
        if name not in names:
            raise OptionError(f"{option} names {name!r}, but the columns are {listing(names)}.")


def find_fields(columns: list[str], schema: Any, path: str) -> dict[str, int]:
    """The position in a file's Arrow schema of each of these columns that it has."""
    spellings, found = schema.names, {}
    # A name that is chosen as it is spelled does not also stand for another spelling.
    stored, others = set(spellings), {folded(name) for name in set(spellings).difference(columns)}
    for name in columns:
        if name in stored or folded(name) in others:
            found[name] = find_column(name, spellings, repr(path))
            if _is_deeper(schema[found[name]].type, arrow.MAX_DEPTH):
                raise DataError(
                    f"Column {name!r} of {path!r} is nested more than {arrow.MAX_DEPTH} levels "
                    "deep. Leave it out with columns=."
                )
    return found


def _is_deeper(kind: Any, levels: int) -> bool:
    children = (kind.field(i).type for i in range(kind.num_fields))
    return any(levels == 0 or _is_deeper(child, levels - 1) for child in children)


def all_columns(spellings: list[list[str]]) -> list[str]:
    """The columns of all files. pandas stores an index without a name only if it is no range."""
    names: dict[str, None] = {}
    for own in spellings:
        if new := [name for name in own if name not in names]:
            known = set(map(folded, names.keys() - set(own)))
            names.update((name, None) for name in new if folded(name) not in known)
    return [
        name
        for name in names
        if not _PANDAS_INDEX.fullmatch(name) or all(name in own for own in spellings)
    ]
