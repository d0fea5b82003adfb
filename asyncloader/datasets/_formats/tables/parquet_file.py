"""One Parquet file. pyarrow never sees a URL: it decodes bytes that we fetch."""

import array
import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from asyncloader.datasets._formats.spool import DecompressedFile, Spool, check_unchanged, is_on_disk
from asyncloader.datasets._formats.tables import arrow, parquet_footer
from asyncloader.datasets._formats.tables.records import find_column, folded
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

_ZSTD_NAMES = (".zst", ".zstd")
_CHUNK = np.dtype([(name, np.int64) for name in ("start", "length", "decoded_bytes", "nulls")])


class ParquetFile:
    """It is made from the footer alone. `choose` must be called before the other methods."""

    def __init__(self, stored: File, spool: Spool) -> None:
        self.file, end = _content(stored, spool)
        data = parquet_footer.footer(self.file, end)
        self.file.release()
        with self._reporting_damage():
            self._footer = parquet_footer.Footer(data)
            reader = _reader(pa.BufferReader(self._footer.as_file()))
            if reader.num_row_groups:
                raise ValueError("it lists its row groups twice")
            self.spellings = reader.schema_arrow.names
        if not self.spellings:
            raise DataError(f"{self.file.path!r} has no columns.")
        self.sizes: list[int] = []  # It holds the number of rows in each row group.
        self.types: dict[str, Any] = {}  # It holds the type of each chosen column that it has.
        self.int96: dict[str, Any] = {}  # These have Spark's timestamps: the type in microseconds.
        self.large_integers: set[str] = set()
        self._names: dict[str, str] = {}  # It holds this file's spelling of each stored column.
        self._spans: dict[str, slice] = {}  # These parts of `_leaves` make up each of them.
        self._leaves: list[int] = []
        self._ranges: dict[
            str, range
        ] = {}  # These are indexes that pandas stored as three numbers.

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except (pa.ArrowException, OSError, ValueError, TypeError, OverflowError) as error:
            raise DataError(
                f"{self.file.path!r} has a Parquet footer that cannot be read: "
                f"{str(error)[:300]!r}."
            ) from None

    def choose(self, columns: list[str]) -> None:
        """Index those of the columns that the file has."""
        with self._reporting_damage():
            reader = _reader(empty := pa.BufferReader(self._footer.as_file()))
            schema = reader.schema_arrow
            self._find(columns, schema, [path[0] for path in reader.column_paths])
            self._index(reader.metadata)
            if self.int96:
                coarse = _reader(empty, reader.metadata, "us").schema_arrow
                self.int96 = {name: coarse.field(self._names[name]).type for name in self.int96}
        for name in set(columns) - set(self.types):
            if index := _range_index(schema, name, sum(self.sizes)):
                self._ranges[name], self.types[name] = index, pa.int64()

    def _find(self, columns: list[str], schema: Any, tops: list[str]) -> None:
        leaves: dict[str, list[int]] = {}
        for leaf, top in enumerate(tops):
            leaves.setdefault(top, []).append(leaf)
        # A name that is chosen as it is spelled does not also stand for another spelling.
        others = {folded(name) for name in set(self.spellings).difference(columns)}
        for name in columns:
            if name not in leaves and folded(name) not in others:
                continue
            field = schema[find_column(name, self.spellings, repr(self.file.path))]
            if _is_deeper(field.type, arrow.MAX_DEPTH):
                raise DataError(
                    f"Column {name!r} of {self.file.path!r} is nested more than {arrow.MAX_DEPTH} "
                    "levels deep. Leave it out with columns=."
                )
            self.types[name], self._names[name], first = field.type, field.name, len(self._leaves)
            self._leaves += leaves.get(field.name, ())
            self._spans[name] = slice(first, len(self._leaves))

    def _index(self, metadata: Any) -> None:
        """Check each chosen chunk, and keep the few numbers that reading it needs."""
        owners = [name for name, span in self._spans.items() for _ in self._leaves[span]]
        stored = list(map(metadata.schema.column, self._leaves))
        kinds = [column.physical_type for column in stored]
        is_required = [not column.max_definition_level for column in stored]
        numbers = {name: arrow.number_type(kind) for name, kind in self.types.items()}
        is_signed = {
            n: k == pa.int64() for n, k in numbers.items() if k in (pa.int64(), pa.uint64())
        }
        self.int96 = {
            name: None for name, kind in zip(owners, kinds, strict=True) if kind == "INT96"
        }
        kept = array.array("q")
        for rows, chunks in self._footer.row_groups(self._leaves):
            for name, kind, required, chunk in zip(owners, kinds, is_required, chunks, strict=True):
                if chunk is None:
                    raise DataError(
                        f"Column {name!r} of {self.file.path!r} uses Parquet's encryption, so it "
                        "cannot be read. Leave it out with columns=."
                    )
                is_inside = 0 <= chunk.start <= chunk.start + chunk.length <= self.file.size
                if rows and not (
                    is_inside and chunk.physical_type == kind and rows <= chunk.values
                ):
                    raise ValueError(f"row group {len(self.sizes)} does not fit the file")
                for end in chunk.bounds if name in is_signed else ():
                    if abs(int.from_bytes(end, "little", signed=is_signed[name])) > arrow.EXACT:
                        self.large_integers.add(name)
                nulls = 0 if required else chunk.nulls
                kept.extend((chunk.start, chunk.length, chunk.decoded_bytes * (rows > 0), nulls))
            self.sizes.append(rows)
        self._chunks = np.frombuffer(kept, _CHUNK).reshape(len(self.sizes), len(self._leaves))
        # Some old writers left the file's own count at zero.
        counted, rows = metadata.num_rows, sum(self.sizes)
        if counted not in (0, rows) or min(self.sizes, default=0) < 0:
            raise ValueError(f"it counts {counted} rows, but its row groups {rows}")

    def nulls(self, name: str) -> list[int]:
        """For each row group, the nulls and empty lists in a column of numbers. -1 is unknown."""
        if name in self._ranges:
            return [0] * len(self.sizes)
        counts: list[int] = self._chunks["nulls"][:, self._spans[name].start].tolist()
        return counts

    def decoded_bytes(self, names: list[str], groups: int | slice = slice(None)) -> int:
        sizes = self._chunks["decoded_bytes"][groups]
        return sum(int(sizes[..., self._spans[n]].sum()) for n in names if n in self._spans)

    def read(self, group: int, names: list[str]) -> dict[str, Any]:
        """These columns of a row group. Timestamps beyond nanoseconds come in microseconds."""
        first, columns = sum(self.sizes[:group]) if self._ranges else 0, {}
        for name, index in self._ranges.items():
            columns[name] = pa.chunked_array([pa.array(index[first : first + self.sizes[group]])])
        if stored := [name for name in names if name in self._names]:
            with self._source(group, stored) as source:
                columns |= self._decode(source, group, stored, "ns")
                if old := [name for name in stored if name in self.int96]:
                    for name, coarse in self._decode(source, group, old, "us").items():
                        try:
                            coarse.cast(columns[name].type)
                        except pa.ArrowInvalid:  # The nanoseconds have wrapped around.
                            columns[name] = coarse
        return columns

    @contextlib.contextmanager
    def _source(self, group: int, names: list[str]) -> Iterator[Any]:
        if not is_on_disk(self.file):
            chunks = np.concatenate([self._chunks[group, self._spans[name]] for name in names])
            yield _Fetched(self.file, sorted(chunks[["start", "length"]].tolist()))
            return
        try:
            # With a file of its own, pyarrow does not take the GIL for each column.
            with pa.OSFile(os.fsencode(self.file.path)) as source:
                yield source
        finally:
            check_unchanged(self.file)

    def _decode(self, source: Any, group: int, names: list[str], unit: str) -> dict[str, Any]:
        leaves = sorted({leaf for name in names for leaf in self._leaves[self._spans[name]]})
        try:
            metadata = _reader(pa.BufferReader(self._footer.as_file(group))).metadata
            reader = _reader(source, metadata, unit)
            table = reader.read_row_group(0, column_indices=leaves, use_threads=False)
        except OSError as error:
            if type(error) is not OSError or error.errno:  # A read failed, which is no damage.
                raise
            raise pa.ArrowInvalid(str(error)) from None
        return {name: table.column(self._names[name]) for name in names}


def _reader(source: Any, metadata: Any = None, int96_unit: str = "ns") -> Any:
    reader = pq.ParquetReader()
    reader.open(
        source,
        metadata=metadata,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
    )
    return reader


def _content(file: File, spool: Spool) -> tuple[File, bytes]:
    """The file, decompressed if it is compressed as a whole, and its last bytes."""
    end = parquet_footer.tail(file)
    # zstd may store the last bytes as they are. Otherwise they settle it, which saves a request.
    is_plain = end.endswith(parquet_footer.MAGIC) and not file.path.endswith(_ZSTD_NAMES)
    if (file.remote and is_plain) or file._codec is None:
        return file, end
    file = DecompressedFile(file, spool)
    return file, parquet_footer.tail(file)


def _range_index(schema: Any, name: str, rows: int) -> range | None:
    """The values of a named index that pandas described in the metadata and did not store."""
    with contextlib.suppress(ValueError, TypeError, LookupError):
        for index in schema.pandas_metadata["index_columns"]:
            if isinstance(index, dict) and index["name"] == name:
                values = range(index["start"], index["stop"], index["step"])
                return values if len(values) == rows else None
    return None


def _is_deeper(kind: Any, levels: int) -> bool:
    children = (kind.field(i).type for i in range(kind.num_fields))
    return any(levels == 0 or _is_deeper(child, levels - 1) for child in children)


class _Fetched(io.RawIOBase):
    """A file of which these ranges were fetched together. Others are fetched when asked for."""

    def __init__(self, file: File, ranges: list[tuple[int, int]]) -> None:
        self._file, self._position = file, 0
        self._pieces = dict(zip(ranges, file.read_ranges(*zip(*ranges, strict=True)), strict=True))

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read_buffer(self, size: int) -> Any:
        start, self._position = self._position, self._position + size
        return self._pieces.get((start, size)) or self._file.read_ranges([start], [size])[0]

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(self._file.size - self._position if size < 0 else size))
