"""The row groups of Parquet files. pyarrow never sees a URL: it decodes bytes that we fetch."""

import io
import os
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from asyncloader.datasets._formats import headers
from asyncloader.datasets._formats.spool import DecompressedFile, Spool, check_unchanged, is_on_disk
from asyncloader.datasets._formats.tables import arrow
from asyncloader.datasets._formats.tables.records import TableFormat, check_same_names, find_column
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

_MAGIC = b"PAR1"
_ZSTD_NAMES = (".zst", ".zstd")
_TAIL_BYTES = 1 << 16  # Most footers fit in this, so a remote file takes one request.
# pyarrow reports damage as a plain OSError too, and the names in a footer may be any bytes.
_DAMAGE = (pa.ArrowException, OSError, UnicodeDecodeError)


class _Part(NamedTuple):
    """One file."""

    file: File
    metadata: Any
    names: list[str]  # This file spells the chosen columns so.
    leaves: list[int]  # These stored columns make them up.


class RowGroups(TableFormat):
    def __init__(self, files: list[File], columns: list[str] | None) -> None:
        super().__init__(files)
        self._groups: list[tuple[_Part, int, int]] = []  # Each is (file, row group, first row).
        spool = Spool()
        for stored in files:
            file, tail = _content(stored, spool)
            footer = _footer(file, tail)
            file.release()
            try:
                self._add(file, pq.ParquetFile(pa.BufferReader(footer)), columns)
            except _DAMAGE as error:
                raise DataError(
                    f"{file.path!r} has a Parquet footer that cannot be read: {str(error)[:300]!r}."
                ) from None

    def _add(self, file: File, parquet: Any, columns: list[str] | None) -> None:
        schema, metadata, first = parquet.schema_arrow, parquet.metadata, self.files[0].path
        if not schema.names:
            raise DataError(f"{file.path!r} has no columns.")
        if columns is None and self.types:
            check_same_names(first, list(self.types), file.path, schema.names)
        chosen = columns or list(self.types) or schema.names
        fields = [schema[find_column(name, schema.names, repr(file.path))] for name in chosen]
        for name, field in zip(chosen, fields, strict=True):
            if _is_deeper(field.type, arrow.MAX_DEPTH):
                raise DataError(
                    f"Column {name!r} of {file.path!r} is nested more than {arrow.MAX_DEPTH} "
                    "levels deep. Leave it out with columns=."
                )
            wanted = self.types.setdefault(name, field.type)
            if arrow.plain(wanted) != arrow.plain(field.type):
                raise DataError(
                    f"Column {name!r} is {wanted} in {first!r} but {field.type} in {file.path!r}. "
                    "Leave it out with columns=, or join a dataset for each file with Concat."
                )
        names = [field.name for field in fields]
        tops = [path[0] for path in parquet.reader.column_paths]
        part = _Part(file, metadata, names, [i for i, top in enumerate(tops) if top in names])
        objects = {field.name for field in fields if not arrow.is_number(field.type)}
        sized = [leaf for leaf in part.leaves if tops[leaf] in objects]
        row = 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            if group.num_rows < 0 or group.num_columns != len(tops):
                raise pa.ArrowInvalid(f"row group {number} does not fit the schema")
            if group.num_rows:
                self._groups.append((part, number, row))
                self.sizes.append(group.num_rows)
                self.paths.append(file.path)
                self.object_bytes += sum(map(_decoded_bytes, map(group.column, sized)))
            row += group.num_rows
        # Some old writers left the file's own count at zero.
        if metadata.num_rows not in (0, row):
            raise pa.ArrowInvalid(f"it counts {metadata.num_rows} rows, but its row groups {row}")

    def read(self, block: int) -> list[Any]:
        part, number, _ = self._groups[block]
        if not is_on_disk(part.file):
            chunks = map(part.metadata.row_group(number).column, part.leaves)
            return _decode(_Fetched(part.file, list(map(_extent, chunks))), part, number)
        try:
            # With a file of its own, pyarrow does not take the GIL for each column.
            with pa.OSFile(os.fsencode(part.file.path)) as source:
                return _decode(source, part, number)
        finally:
            check_unchanged(part.file)

    def place(self, block: int, row: int) -> str:
        return f"row {self._groups[block][2] + row} of {self.paths[block]!r}"


def _decode(source: Any, part: _Part, group: int) -> list[Any]:
    reader = pq.ParquetReader()
    try:
        reader.open(source, metadata=part.metadata, page_checksum_verification=True)
        table = reader.read_row_group(group, column_indices=part.leaves, use_threads=False)
    except OSError as error:
        if type(error) is not OSError or error.errno:  # A read failed, which is no damage.
            raise
        raise pa.ArrowInvalid(str(error)) from None
    return [table.column(name) for name in part.names]


def _content(file: File, spool: Spool) -> tuple[File, bytes]:
    """The file, decompressed if it is compressed as a whole, and its last bytes."""
    tail = _tail(file)
    # zstd may store the last bytes as they are. Otherwise they settle it, which saves a request.
    is_settled = file.remote and tail.endswith(_MAGIC) and not file.path.endswith(_ZSTD_NAMES)
    if is_settled or file._codec is None:
        return file, tail
    file = DecompressedFile(file, spool)
    return file, _tail(file)


def _tail(file: File) -> bytes:
    length = min(file.size, _TAIL_BYTES)
    return bytes(file.read_ranges([file.size - length], [length])[0])


def _footer(file: File, tail: bytes) -> bytes:
    """The metadata at the file's end, as a Parquet file of its own."""
    if tail.endswith(b"PARE"):
        raise DataError(f"{file.path!r} is an encrypted Parquet file, which cannot be read.")
    needed = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or needed > file.size:
        start = bytes(file.read_ranges([0], [min(file.size, 32)])[0])
        if not start.startswith(_MAGIC):
            raise headers.wrong_format(repr(file.path), "a Parquet file", start)
        raise DataError(f"{file.path!r} is truncated or still being written: it has no footer.")
    if needed > len(tail):
        tail = bytes(file.read_ranges([file.size - needed], [needed])[0])
    return _MAGIC + tail[-needed:]


def _is_deeper(kind: Any, levels: int) -> bool:
    children = (kind.field(i).type for i in range(kind.num_fields))
    return any(levels == 0 or _is_deeper(child, levels - 1) for child in children)


def _decoded_bytes(chunk: Any) -> int:
    """Roughly: a dictionary stores each value in less room than it takes once decoded."""
    return max(int(chunk.total_uncompressed_size), 8 * int(chunk.num_values), 0)


def _extent(chunk: Any) -> tuple[int, int]:
    """The start and length of a column's pages in one row group."""
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, chunk.total_compressed_size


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
        return self._pieces.pop((start, size), None) or self._file.read_ranges([start], [size])[0]

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(self._file.size - self._position if size < 0 else size))
