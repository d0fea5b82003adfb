"""The row groups of Parquet files, as the blocks of one table."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from asyncloader._util.dtypes import Array
from asyncloader._util.progress import Progress
from asyncloader.datasets._formats.spool import Spool
from asyncloader.datasets._formats.tables import arrow
from asyncloader.datasets._formats.tables.names import all_columns
from asyncloader.datasets._formats.tables.parquet_file import ParquetFile
from asyncloader.datasets._formats.tables.table_format import Kept, TableFormat
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

_SCAN_BYTES = 64 << 20  # So much is decoded to settle types that the footers leave in doubt.
_REQUEST_BYTES = 1 << 18  # A request for a row group counts as this much.


class RowGroups(TableFormat):
    def __init__(self, files: list[File], columns: list[str] | None) -> None:
        super().__init__(files)
        self.groups: list[tuple[ParquetFile, int]] = []
        self._masks: dict[tuple[ParquetFile, int], Array] = {}  # Only some of their rows count.
        self._budget, spool = _SCAN_BYTES, Spool()
        parts: list[ParquetFile] = []
        with Progress("Opening", len(files)) as bar:
            for file in bar.each(files, lambda file: file.path):
                parts.append(ParquetFile(file, spool, parts[-1] if parts else None))
        self.known = all_columns([part.columns.spellings for part in parts])
        columns = self.known if columns is None else columns
        for part in parts:
            part.choose(columns)
            for group, rows in enumerate(part.sizes):
                if rows:
                    self.groups.append((part, group))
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
        self.order_types(columns, self.known)

    def keep(self, kept: list[Kept]) -> None:
        before, groups = sum(self.sizes), list(zip(self.groups, kept, strict=True))
        self._masks = {group: rows for group, rows in groups if not isinstance(rows, bool)}
        self.groups = [group for group, rows in groups if rows is not False]
        self.paths = [part.file.path for part, _ in self.groups]
        self.sizes = [
            part.sizes[group] if (mask := self._mask(part, group)) is None else int(mask.sum())
            for part, group in self.groups
        ]
        self.object_bytes = self.object_bytes * sum(self.sizes) // max(1, before)

    def _mask(self, part: ParquetFile, group: int) -> Array | None:
        bits = self._masks.get((part, group))
        return None if bits is None else np.unpackbits(bits, count=part.sizes[group]).view(bool)

    def _read(self, part: ParquetFile, group: int, names: list[str]) -> dict[str, Any]:
        columns, mask = part.read(group, names), self._mask(part, group)
        if mask is None:
            return columns
        return {name: arrow.filtered(column, mask) for name, column in columns.items()}

    def _scan(self, part: ParquetFile, group: int, names: list[str]) -> dict[str, Any]:
        """These columns, or none if that costs too much. Damage is reported when rows are read."""
        cost = max(part.decoded_bytes(names, group), _REQUEST_BYTES * part.file.remote)
        if (part, group) in self._masks:  # Only looking shows whether its nulls were left out.
            cost = 0
        if not names or cost > self._budget:
            return {}
        self._budget -= cost
        try:
            return self._read(part, group, names)
        except (pa.ArrowException, UnicodeDecodeError):
            return {}
        finally:
            part.file.release()

    def _beyond_nanoseconds(self) -> set[str]:
        """The columns of Spark's timestamps that have a date outside the years 1677 to 2262."""
        found: set[str] = set()
        for part, group in self.groups:
            if names := [name for name in part.int96 if name not in found]:
                columns = self._scan(part, group, names)
                found.update(n for n in names if n in columns and _has_wrapped(part, n, columns))
        return found

    def find_nulls(self, names: list[str]) -> list[str]:
        """By the footers' counts. Where one is absent, or counts empty lists too, by looking."""
        lists = {name for name in names if arrow.is_list(arrow.plain(self.types[name]))}
        found: set[str] = set()
        doubts: dict[tuple[ParquetFile, int], list[str]] = {}
        for part, own in itertools.groupby(self.groups, lambda place: place[0]):
            places = list(own)
            for name in names:
                if name not in part.types or pa.types.is_null(part.types[name]):
                    found |= {name} - lists
                    continue
                counts = part.nulls(name)
                for place in places if any(counts) else ():
                    if counts[place[1]] > 0 and name not in lists and place not in self._masks:
                        found.add(name)
                    elif counts[place[1]]:
                        doubts.setdefault(place, []).append(name)
        for place, doubtful in doubts.items():
            columns = self._scan(*place, [name for name in doubtful if name not in found])
            found.update(name for name, column in columns.items() if arrow.lacks_numbers(column))
        return [name for name in names if name in found]

    def read(self, block: int) -> list[Any]:
        part, group = self.groups[block]
        columns = self._read(part, group, list(part.types))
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
        part, group = self.groups[block]
        if (mask := self._mask(part, group)) is not None:
            row = int(np.flatnonzero(mask)[row])
        return f"row {sum(part.sizes[:group]) + row} of {part.file.path!r}"


def _has_wrapped(part: ParquetFile, name: str, columns: dict[str, Any]) -> bool:
    return bool(columns[name].type == part.int96[name])
