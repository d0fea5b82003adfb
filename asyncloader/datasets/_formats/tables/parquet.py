"""The row groups of Parquet files. pyarrow never sees a URL: it decodes bytes that we fetch."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from asyncloader.datasets._formats import headers
from asyncloader.datasets._formats.spool import DecompressedFile, Spool, check_unchanged, is_on_disk
from asyncloader.datasets._formats.tables import arrow
from asyncloader.datasets._formats.tables.records import TableFormat, find_column, folded, no_column
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

_MAGIC = b"PAR1"
_ZSTD_NAMES = (".zst", ".zstd")
_TAIL_BYTES = 1 << 16  # Most footers fit in this, so a remote file takes one request.
# pyarrow reports damage as a plain OSError too, and the names in a footer may be any bytes.
_DAMAGE = (pa.ArrowException, OSError, UnicodeDecodeError)
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_SCAN_BYTES = 64 << 20  # So much is decoded to look for nulls that the footers leave in doubt.
_REQUEST_BYTES = 1 << 18  # A request for a row group counts as this much.


class _Part(NamedTuple):
    """One file."""

    file: File
    metadata: Any
    names: dict[str, str]  # It holds this file's spelling of each chosen column that it has.
    leaves: dict[str, list[int]]  # These stored columns make up each of them.


class RowGroups(TableFormat):
    def __init__(self, files: list[File], columns: list[str] | None) -> None:
        super().__init__(files)
        self._groups: list[tuple[_Part, int, int]] = []  # Each is (file, row group, first row).
        spool, footers = Spool(), []
        for stored in files:
            file, tail = _content(stored, spool)
            footer = _footer(file, tail)
            file.release()
            with _reading_footer(file):
                parquet = pq.ParquetFile(pa.BufferReader(footer))
                tops = [path[0] for path in parquet.reader.column_paths]
                footers.append((file, parquet.metadata, parquet.schema_arrow, tops))
                if not parquet.schema_arrow.names:
                    raise DataError(f"{file.path!r} has no columns.")
        spellings = [schema.names for _, _, schema, _ in footers]
        chosen = columns or _all_columns(spellings)
        for file, metadata, schema, tops in footers:
            with _reading_footer(file):
                self._add(self._part(file, metadata, schema, tops, chosen), len(tops))
        for name in chosen:
            if name not in self.types:
                place = repr(files[0].path) + " (like the other files)" * (len(files) > 1)
                raise no_column(name, _all_columns(spellings), place)
        self.types = {name: self.types[name] for name in chosen}

    def _part(
        self, file: File, metadata: Any, schema: Any, tops: list[str], chosen: list[str]
    ) -> _Part:
        part, spellings = _Part(file, metadata, {}, {}), schema.names
        leaves: dict[str, list[int]] = {}
        for leaf, top in enumerate(tops):
            leaves.setdefault(top, []).append(leaf)
        # A name that is chosen as it is spelled does not also stand for another spelling.
        others = {folded(name) for name in set(spellings).difference(chosen)}
        for name in chosen:
            if name not in leaves and folded(name) not in others:
                continue
            field = schema[find_column(name, spellings, repr(file.path))]
            if _is_deeper(field.type, arrow.MAX_DEPTH):
                raise DataError(
                    f"Column {name!r} of {file.path!r} is nested more than {arrow.MAX_DEPTH} "
                    "levels deep. Leave it out with columns=."
                )
            self.merge_type(name, field.type, file.path)
            part.names[name], part.leaves[name] = field.name, leaves[field.name]
        return part

    def _add(self, part: _Part, width: int) -> None:
        metadata, row = part.metadata, 0
        objects = [name for name in part.names if not arrow.is_number(self.types[name])]
        sized = [leaf for name in objects for leaf in part.leaves[name]]
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            if group.num_rows < 0 or group.num_columns != width:
                raise pa.ArrowInvalid(f"row group {number} does not fit the schema")
            if group.num_rows:
                self._groups.append((part, number, row))
                self.sizes.append(group.num_rows)
                self.paths.append(part.file.path)
                self.object_bytes += sum(map(_decoded_bytes, map(group.column, sized)))
            row += group.num_rows
        # Some old writers left the file's own count at zero.
        if metadata.num_rows not in (0, row):
            raise pa.ArrowInvalid(f"it counts {metadata.num_rows} rows, but its row groups {row}")

    def find_nulls(self, names: list[str]) -> list[str]:
        """By the footers' counts. Where one is absent, or counts empty lists too, by looking."""
        lists = {name for name in names if arrow.is_list(arrow.plain(self.types[name]))}
        found, budget = set[str](), _SCAN_BYTES
        for part, number, _ in self._groups:
            group, doubtful = part.metadata.row_group(number), {}
            for name in (name for name in names if name not in found):
                if name not in part.leaves:
                    found |= {name} - lists
                    continue
                leaf = part.leaves[name][0]
                statistics = group.column(leaf).statistics
                count = statistics.null_count if statistics is not None else None
                if count and name not in lists:
                    found.add(name)
                elif count != 0 and part.metadata.schema.column(leaf).max_definition_level:
                    doubtful[name] = _decoded_bytes(group.column(leaf))
            cost = max(sum(doubtful.values()), _REQUEST_BYTES * part.file.remote)
            if doubtful and cost <= budget:
                budget -= cost
                with contextlib.suppress(pa.ArrowException):  # Reading its rows reports damage.
                    columns = _read(part, number, list(doubtful))
                    found.update(n for n in doubtful if arrow.lacks_numbers(columns[n]))
                part.file.release()
        self.large_integers = set(filter(self._is_large, found))
        return [name for name in names if name in found]

    def _is_large(self, name: str) -> bool:
        if arrow.number_type(self.types[name]) not in (pa.int64(), pa.uint64()):
            return False
        for part, number, _ in self._groups:
            for leaf in part.leaves.get(name, ()):
                ends = part.metadata.row_group(number).column(leaf).statistics
                if ends is not None and ends.has_min_max and max(-ends.min, ends.max) > arrow.EXACT:
                    return True
        return False

    def read(self, block: int) -> list[Any]:
        part, number, _ = self._groups[block]
        return list(map(_read(part, number, list(part.names)).get, self.types))

    def place(self, block: int, row: int) -> str:
        return f"row {self._groups[block][2] + row} of {self.paths[block]!r}"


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


@contextlib.contextmanager
def _reading_footer(file: File) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise DataError(
            f"{file.path!r} has a Parquet footer that cannot be read: {str(error)[:300]!r}."
        ) from None


def _read(part: _Part, group: int, names: list[str]) -> dict[str, Any]:
    """These columns of a row group."""
    leaves = sorted({leaf for name in names for leaf in part.leaves[name]})
    if not leaves:
        return {}
    if is_on_disk(part.file):
        try:
            # With a file of its own, pyarrow does not take the GIL for each column.
            with pa.OSFile(os.fsencode(part.file.path)) as source:
                table = _decode(source, part, group, leaves)
        finally:
            check_unchanged(part.file)
    else:
        chunks = map(part.metadata.row_group(group).column, leaves)
        table = _decode(_Fetched(part.file, list(map(_extent, chunks))), part, group, leaves)
    return {name: table.column(part.names[name]) for name in names}


def _decode(source: Any, part: _Part, group: int, leaves: list[int]) -> Any:
    reader = pq.ParquetReader()
    try:
        reader.open(source, metadata=part.metadata, page_checksum_verification=True)
        return reader.read_row_group(group, column_indices=leaves, use_threads=False)
    except OSError as error:
        if type(error) is not OSError or error.errno:  # A read failed, which is no damage.
            raise
        raise pa.ArrowInvalid(str(error)) from None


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
