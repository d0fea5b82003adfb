"""The columns of a Parquet file. Shards whose footers describe them alike share one object."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from asyncloader.datasets._formats.tables import arrow
from asyncloader.datasets._formats.tables.names import find_fields
from asyncloader.datasets._formats.tables.parquet_footer import PHYSICAL_TYPES, Footer
from asyncloader.errors import DataError


class Columns:
    """A column is stored as one or more leaves, each of which has a chunk in every row group."""

    def __init__(self, footer: Footer, path: str) -> None:
        self._footer, self._path = footer, path
        reader = open_reader(pa.BufferReader(footer.as_file()))
        if reader.num_row_groups:
            raise ValueError("it lists its row groups twice")
        self._schema = reader.schema_arrow.remove_metadata()
        self.spellings: list[str] = self._schema.names
        self.leaf_count: int = reader.metadata.num_columns
        if not self.spellings:
            raise DataError(f"{path!r} has no columns.")
        self._is_chosen = False
        self.types: dict[str, Any] = {}  # It holds the type of each chosen column that is stored.
        self.names: dict[str, str] = {}  # It holds the file's spelling of each of them.
        self.spans: dict[str, slice] = {}  # These parts of `leaves` make up each of them.
        self.leaves: list[int] = []

    def equals(self, other: "Columns") -> bool:
        return self._footer.schema() == other._footer.schema() and self._schema == other._schema

    def choose(self, columns: list[str]) -> None:
        """Look up those of the columns that the file has. Only the first call counts."""
        if self._is_chosen:
            return
        reader = open_reader(empty := pa.BufferReader(self._footer.as_file()))
        self._find(columns, [path[0] for path in reader.column_paths])
        stored = list(map(reader.metadata.schema.column, self.leaves))
        kinds = [column.physical_type for column in stored]
        # These three have an item for each of `leaves`.
        self.owners = [name for name, span in self.spans.items() for _ in self.leaves[span]]
        self.physical_types = np.array(list(map(PHYSICAL_TYPES.index, kinds)), np.int64)
        self.is_optional = np.array([column.max_definition_level for column in stored], bool)
        self.is_signed = {  # It holds each column of 64-bit integers.
            name: number == pa.int64()
            for name, kind in zip(self.owners, kinds, strict=True)
            if kind == "INT64" and (number := arrow.number_type(self.types[name]))
        }
        self.int96: dict[str, Any] = {}  # These have Spark's timestamps: the type in microseconds.
        if old := [name for name, kind in zip(self.owners, kinds, strict=True) if kind == "INT96"]:
            coarse = open_reader(empty, reader.metadata, "us").schema_arrow
            self.int96 = {name: coarse.field(self.names[name]).type for name in old}
        self._is_chosen = True

    def _find(self, columns: list[str], tops: list[str]) -> None:
        leaves: dict[str, list[int]] = {}
        for leaf, top in enumerate(tops):
            leaves.setdefault(top, []).append(leaf)
        for name, position in find_fields(columns, self._schema, self._path).items():
            field = self._schema[position]
            self.types[name], self.names[name], first = field.type, field.name, len(self.leaves)
            self.leaves += leaves.get(field.name, ())
            self.spans[name] = slice(first, len(self.leaves))


def open_reader(source: Any, metadata: Any = None, int96_unit: str = "ns") -> Any:
    reader = pq.ParquetReader()
    reader.open(
        source,
        metadata=metadata,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
    )
    return reader


def range_indexes(footer: Footer, rows: int) -> dict[str, range]:
    """The values of each named index that pandas described in the metadata and did not store."""
    schema, found = open_reader(pa.BufferReader(footer.as_file())).schema_arrow, {}
    with contextlib.suppress(ValueError, TypeError, LookupError, OverflowError):
        for index in schema.pandas_metadata["index_columns"]:
            if isinstance(index, dict):
                values = range(index["start"], index["stop"], index["step"])
                if len(values) == rows:
                    found[index["name"]] = values
    return found
