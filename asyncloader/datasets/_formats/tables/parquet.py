"""The row groups of Parquet files, as the blocks of one table."""

import re
from typing import Any

import pyarrow as pa

from asyncloader._util.progress import Progress
from asyncloader.datasets._formats.spool import Spool
from asyncloader.datasets._formats.tables import arrow
from asyncloader.datasets._formats.tables.parquet_file import ParquetFile
from asyncloader.datasets._formats.tables.records import TableFormat, folded, no_column
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_SCAN_BYTES = 64 << 20  # So much is decoded to settle types that the footers leave in doubt.
_REQUEST_BYTES = 1 << 18  # A request for a row group counts as this much.


class RowGroups(TableFormat):
    def __init__(self, files: list[File], columns: list[str] | None) -> None:
        super().__init__(files)
        self._groups: list[tuple[ParquetFile, int]] = []
        self._budget, spool = _SCAN_BYTES, Spool()
        parts: list[ParquetFile] = []
        with Progress("Opening", len(files)) as bar:
            for file in bar.each(files, lambda file: file.path):
                parts.append(ParquetFile(file, spool, parts[-1] if parts else None))
        self._parts = parts
        known = _all_columns([part.columns.spellings for part in parts])
        for part in parts:
            part.choose(columns or known)
            for group, rows in enumerate(part.sizes):
                if rows:
                    self._groups.append((part, group))
                    self.sizes.append(rows)
                    self.paths.append(part.file.path)
        self._in_microseconds = self._beyond_nanoseconds()
        for part in parts:
            for name, kind in part.types.items():
                kind = part.int96.get(name, kind) if name in self._in_microseconds else kind
                self.merge_type(name, kind, part.file.path)
            objects = [name for name, kind in part.types.items() if not arrow.is_number(kind)]
            self.object_bytes += part.decoded_bytes(objects)
            self.large_integers |= part.large_integers
        for name in columns or ():
            if name not in self.types:
                place = repr(files[0].path) + " (like the other files)" * (len(files) > 1)
                raise no_column(name, known, place)
        self.types = {name: self.types[name] for name in columns or known}

    def _scan(self, part: ParquetFile, group: int, names: list[str]) -> dict[str, Any]:
        """These columns, or none if that costs too much. Damage is reported when rows are read."""
        cost = max(part.decoded_bytes(names, group), _REQUEST_BYTES * part.file.remote)
        if not names or cost > self._budget:
            return {}
        self._budget -= cost
        try:
            return part.read(group, names)
        except (pa.ArrowException, UnicodeDecodeError):
            return {}
        finally:
            part.file.release()

    def _beyond_nanoseconds(self) -> set[str]:
        """The columns of Spark's timestamps that have a date outside the years 1677 to 2262."""
        found: set[str] = set()
        for part, group in self._groups:
            if names := [name for name in part.int96 if name not in found]:
                columns = self._scan(part, group, names)
                found.update(n for n in names if n in columns and _has_wrapped(part, n, columns))
        return found

    def find_nulls(self, names: list[str]) -> list[str]:
        """By the footers' counts. Where one is absent, or counts empty lists too, by looking."""
        lists = {name for name in names if arrow.is_list(arrow.plain(self.types[name]))}
        found: set[str] = set()
        doubts: dict[tuple[ParquetFile, int], list[str]] = {}
        for part in filter(lambda part: any(part.sizes), self._parts):
            for name in names:
                if name not in part.types or pa.types.is_null(part.types[name]):
                    found |= {name} - lists
                    continue
                for group, count in enumerate(part.nulls(name)):
                    if count > 0 and name not in lists:
                        found.add(name)
                    elif count and part.sizes[group]:
                        doubts.setdefault((part, group), []).append(name)
        for place, doubtful in doubts.items():
            columns = self._scan(*place, [name for name in doubtful if name not in found])
            found.update(name for name, column in columns.items() if arrow.lacks_numbers(column))
        return [name for name in names if name in found]

    def read(self, block: int) -> list[Any]:
        part, group = self._groups[block]
        columns = part.read(group, list(part.types))
        for name in part.int96:
            if name in self._in_microseconds:
                columns[name] = columns[name].cast(part.int96[name], safe=False)
            elif _has_wrapped(part, name, columns):
                raise DataError(
                    f"Column {name!r} of {part.file.path!r} has a date outside the years 1677 to "
                    "2262, which its nanoseconds cannot hold. Put this file first, so that the "
                    "column is read in microseconds, or leave the column out with columns=."
                )
        return list(map(columns.get, self.types))

    def place(self, block: int, row: int) -> str:
        part, group = self._groups[block]
        return f"row {sum(part.sizes[:group]) + row} of {part.file.path!r}"


def _has_wrapped(part: ParquetFile, name: str, columns: dict[str, Any]) -> bool:
    return bool(columns[name].type == part.int96[name])


def _all_columns(spellings: list[list[str]]) -> list[str]:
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
