"""Columns that are stored in the names of folders, such as `label=cat`, as Hive began to do."""

import os
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from asyncloader._util import filenames
from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats.tables.converter import Converter
from asyncloader.datasets._formats.tables.names import NoColumn, folded, listing
from asyncloader.datasets._formats.tables.search import TableFiles
from asyncloader.datasets._formats.tables.table_format import Kept, TableFormat
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

_NULL = "__HIVE_DEFAULT_PARTITION__"

# It makes a format from files, the chosen columns and the stated types.
Make = Callable[[list[File], list[str] | None, dict[str, Any]], TableFormat]


def with_partitions(
    make: Make, found: TableFiles, columns: list[str] | None, stated: dict[str, Any]
) -> TableFormat:
    """The files' table and its partition columns. A column that the files store comes first.

    By default only the folders that a search went into count, and not those that were named.
    """
    given = (entry if filenames.is_url(entry) else os.path.abspath(entry) for entry in found.given)
    named = set() if columns else {name for entry in given for name in entry.split("/")}
    values, keys = dict[str, dict[str, str | None]](), dict[str, None]()
    for file in found.files:
        own = values[file.path] = {}
        for name, key, text in _folders(file.path):
            own[key] = None if text == _NULL else text
            if name not in named and (columns is None or key in columns):
                keys[key] = None
    for key in [key for key in keys if columns or key in stated]:
        if _is_stored(make, found.files[0], key):
            del keys[key]
    rest = [name for name in columns or () if name not in keys]
    try:
        source = make(found.files, rest or None, {n: k for n, k in stated.items() if n not in keys})
    except NoColumn as error:
        others = listing(list(values[found.files[0].path]))
        raise DataError(f"{error} Its folders add {others}." if others else str(error)) from None
    stored = set() if columns else set(map(folded, source.types))
    added = {
        key: _typed(key, [values[path].get(key) for path in source.paths], stated.get(key))
        for key in keys
        if folded(key) not in stored
    }
    return Partitioned(source, added, columns) if added else source


def keys_in(path: str) -> list[str]:
    return [key for _, key, _ in _folders(path)]


def _folders(path: str) -> Iterator[tuple[str, str, str]]:
    """The name, the key and the value of each folder in a path that is named `key=value`."""
    for name in path.split("/")[:-1]:
        key, is_pair, text = map(unquote, name.partition("="))
        if key and is_pair:
            yield name, key, text


def _is_stored(make: Make, file: File, name: str) -> bool:
    try:
        make([file], [name], {})
    except DataError:  # Any other fault of the file is met again.
        return False
    return True


def _typed(key: str, texts: list[str | None], stated: Any) -> Any:
    """As in pyarrow, whole numbers are int32 and all else is text."""
    column = pa.array(texts, pa.string())
    try:
        typed = column.cast(pa.int32() if stated is None else stated)
    except pa.ArrowInvalid as error:
        if stated is None:
            return column
        raise DataError(
            f"The folders named {key}=... do not fit types=: {str(error)[:300]!r}."
        ) from None
    # Both 7 and 007 may be there.
    is_number = len(typed.unique()) == len(column.unique()) and typed.null_count < len(typed)
    return typed if stated is not None or is_number else column


class Partitioned(TableFormat):
    """A table with more columns, each of which has one value for each block."""

    def __init__(self, source: TableFormat, added: dict[str, Any], order: list[str] | None) -> None:
        super().__init__(source.files)
        self.source, self.added = source, added
        self.sizes, self.paths, self.in_place = source.sizes, source.paths, source.in_place
        self.object_bytes, self.large_integers = source.object_bytes, source.large_integers
        types = source.types | {name: values.type for name, values in added.items()}
        self.types = {name: types[name] for name in order or types}

    def converter(self, name: str, fill_null: Any) -> Converter:
        if name in self.added:
            return super().converter(name, fill_null)
        return self.source.converter(name, fill_null)

    def find_nulls(self, names: list[str]) -> list[str]:
        stored = self.source.find_nulls([name for name in names if name not in self.added])
        return [*stored, *(n for n in names if n in self.added and self.added[n].null_count)]

    def read(self, block: int) -> list[Any]:
        return self._with_added(self.source.read(block), block, self.sizes[block])

    def take(self, parts: list[tuple[int, Array]]) -> list[Any]:
        return self._with_added(self.source.take(parts), parts[0][0], sum(len(p[1]) for p in parts))

    def _with_added(self, stored: list[Any], block: int, rows: int) -> list[Any]:
        columns = dict(zip(self.source.types, stored, strict=True))
        for name, values in self.added.items():
            columns[name] = pa.chunked_array([pa.repeat(values[block], rows)])
        return [columns[name] for name in self.types]

    def keep(self, kept: list[Kept]) -> None:
        (source := self.source).keep(kept)
        self.sizes, self.paths, self.object_bytes = source.sizes, source.paths, source.object_bytes
        stays = pa.array([rows is not False for rows in kept], pa.bool_())
        self.added = {name: values.filter(stays) for name, values in self.added.items()}

    def release(self) -> None:
        self.source.release()

    def place(self, block: int, row: int) -> str:
        return self.source.place(block, row)
