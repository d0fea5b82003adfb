"""`JSONLStream`, and the parsing of its lines."""

import functools
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from asyncloader._util import checks, filenames
from asyncloader.datasets._formats.tables import search
from asyncloader.datasets._formats.tables.datasets import column_names
from asyncloader.datasets._streams.lines import LineStream, too_long
from asyncloader.datasets._streams.mapped import MappedStream
from asyncloader.datasets._streams.operations import LeftOut, Lines, Operation
from asyncloader.errors import DataError

MAX_DEPTH = 30
_CONTAINERS = frozenset((dict, list))


class JSONLStream(MappedStream):
    """The objects of JSON Lines files, as `json.loads` gives them.

    The files may be compressed with gzip, zstd, bzip2 or xz, and nothing is counted or unpacked
    beforehand. A plain `for` over the stream gives its first epoch without shuffling.

    Args:
        paths: A path, folder, URL, glob or brace pattern, or a list of them.
        columns: The keys to keep. A key that an object lacks gets the value None.
        partitions: How many files are read side by side. It is lowered to the number of files.
        length: The number of rows in an epoch. The stream then repeats for ever. By default an
            epoch has each row once.
        storage_options: The settings of the object store, if you give a URL.
        cache: A local folder that keeps what was fetched from URLs.
        cache_bytes: The most that this folder may hold.
    """

    def __init__(
        self,
        paths: filenames.Paths,
        columns: Iterable[str] | None = None,
        *,
        partitions: int = 64,
        length: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        parse = functools.partial(_parse, column_names("columns", columns))
        partitions = checks.integer("partitions", partitions, minimum=1)
        if length is not None:
            length = checks.integer("length", length, minimum=1, maximum=2**63 - 1)
        found = search.find(paths, search.JSON, storage_options, cache, cache_bytes)
        super().__init__(LineStream(found.files, partitions, length), (Operation("parse", parse),))


def _parse(columns: list[str] | None, lines: Lines) -> list[Any]:
    try:
        rows = _decode(lines)
    except Exception:
        rows = [_parse_line(text, lines.place(offset)) for offset, text in enumerate(lines)]
    if columns is None:
        return rows
    return [_select(row, columns, lines, offset) for offset, row in enumerate(rows)]


def _decode(texts: list[Any]) -> list[Any]:
    """msgspec is faster than `json`, and gives the same values for all text that it accepts."""
    import msgspec

    rows = list(map(msgspec.json.decode, texts))
    kinds = map(type, itertools.chain.from_iterable(map(dict.values, rows)))
    if not _CONTAINERS.isdisjoint(kinds) and _is_too_deep(rows):
        raise RecursionError
    return rows


def _parse_line(text: bytes | None, place: str) -> dict[str, Any] | LeftOut:
    """What `json` makes of the line, or says is wrong with it."""
    if text is None:
        return LeftOut(too_long(place))
    too_deep = f"is nested more than {MAX_DEPTH} levels deep"
    try:
        if not (decoded := text.decode("utf-8-sig", "surrogatepass")).strip():
            return LeftOut()  # a blank line
        row = json.loads(decoded)
    except RecursionError:
        return _bad(place, too_deep)
    except UnicodeDecodeError as error:
        return _bad(place, f"is not UTF-8 text at byte {error.start + 1}. Save the file as UTF-8")
    except json.JSONDecodeError as error:
        fault = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        if decoded[: error.pos].endswith("\r"):
            fault = "the file ends its lines with a carriage return alone"
    except ValueError as error:
        fault = str(error)[:100]
    else:
        if type(row) is dict:
            return _bad(place, too_deep) if _is_too_deep([row]) else row
        fault = "it is another kind of value"
    return _bad(
        place,
        f"is not a JSON object: {fault}. It begins {decoded[:40]!r}. A stream needs one whole "
        "object on each line; JSONLDataset also reads arrays of objects",
    )


def _is_too_deep(rows: list[Any]) -> bool:
    level = rows
    for _ in range(MAX_DEPTH):
        groups = (value.values() if type(value) is dict else value for value in level)
        nested = (group for group in groups if not _CONTAINERS.isdisjoint(map(type, group)))
        if not (level := [v for group in nested for v in group if type(v) in _CONTAINERS]):
            return False
    return True


def _select(row: Any, columns: list[str], lines: Lines, offset: int) -> Any:
    if type(row) is LeftOut:
        return row
    if row.keys().isdisjoint(columns):
        keys = [key[:80] for key in list(row)[:20]]
        return _bad(lines.place(offset), f"has none of the columns {columns}. It has {keys}")
    return {name: row.get(name) for name in columns}


def _bad(place: str, fault: str) -> LeftOut:
    return LeftOut(DataError(f"The text in {place} {fault}."))
