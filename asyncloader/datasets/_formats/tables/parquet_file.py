"""One Parquet file. pyarrow never sees a URL: it decodes bytes that we fetch."""

import contextlib
import functools
import io
import operator
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from asyncloader.datasets._formats.spool import DecompressedFile, Spool, check_unchanged, is_on_disk
from asyncloader.datasets._formats.tables import arrow, parquet_footer
from asyncloader.datasets._formats.tables.parquet_columns import Columns, open_reader, range_indexes
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

_ZSTD_NAMES = (".zst", ".zstd")
_KEPT = np.dtype([(name, np.int64) for name in ("start", "length", "decoded_bytes", "nulls")])


class ParquetFile:
    """It is made from the footer alone. `choose` must be called before the other methods."""

    columns: Columns
    _footer: parquet_footer.Footer

    def __init__(self, stored: File, spool: Spool, previous: "ParquetFile | None") -> None:
        self.file, end = _content(stored, spool)
        data = parquet_footer.footer(self.file, end)
        self.file.release()
        last = previous._footer if previous else None
        with self._reporting_damage():
            # `sizes` holds the number of rows in each row group.
            self._footer, self.sizes, self._chunks = parquet_footer.parse(data, last)
            if previous and self._footer.has_columns_of(previous._footer):
                self.columns = previous.columns
            else:
                self.columns = Columns(self._footer, self.file.path)
                if previous and self.columns.equals(previous.columns):  # Only metadata differs.
                    self.columns = previous.columns
        self.large_integers: set[str] = set()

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

    def choose(self, names: list[str]) -> None:
        """Index those of the columns that the file has."""
        with self._reporting_damage():
            self.columns.choose(names)
            self._index(self.columns)
            absent = [name for name in names if name not in self.columns.types]
            indexes = range_indexes(self._footer, sum(self.sizes)) if absent else {}
        self._ranges = {name: indexes[name] for name in absent if indexes.get(name)}
        self.int96 = self.columns.int96
        # It holds the type of each chosen column that the file has.
        self.types = self.columns.types | dict.fromkeys(self._ranges, pa.int64())

    def _index(self, columns: Columns) -> None:
        """Check each chosen chunk, and keep the few numbers that reading it needs."""
        if self._chunks.size != len(self.sizes) * columns.leaf_count:
            raise ValueError("its row groups do not fit its schema")
        chunks = self._chunks.reshape(len(self.sizes), columns.leaf_count).take(columns.leaves, 1)
        kinds, start, length = chunks["physical_type"], chunks["start"], chunks["length"]
        for leaf in np.nonzero(kinds == parquet_footer.ENCRYPTED)[1]:
            raise DataError(
                f"Column {columns.owners[leaf]!r} of {self.file.path!r} uses Parquet's encryption, "
                "so it cannot be read. Leave it out with columns=."
            )
        rows = np.array(self.sizes, np.int64)[:, None]
        fits = (start >= 0) & (length >= 0) & (length <= self.file.size - start)
        fits &= (kinds == columns.physical_types) & (rows <= chunks["values"])
        for group in np.nonzero((rows > 0) & ~fits)[0]:
            raise ValueError(f"row group {group} does not fit the file")
        for name, is_signed in columns.is_signed.items():
            bounds = chunks["bounds"][:, columns.spans[name]].view("i8" if is_signed else "u8")
            if max(map(abs, bounds.ravel().tolist()), default=0) > arrow.EXACT:
                self.large_integers.add(name)
        chunks["decoded_bytes"] *= rows > 0
        chunks["nulls"] *= columns.is_optional
        self._chunks = chunks[["start", "length", "decoded_bytes", "nulls"]].astype(_KEPT)

    def nulls(self, name: str) -> list[int]:
        """For each row group, the nulls and empty lists in a column of numbers. -1 is unknown."""
        if name in self._ranges:
            return [0] * len(self.sizes)
        counts: list[int] = self._chunks["nulls"][:, self.columns.spans[name].start].tolist()
        return counts

    def decoded_bytes(self, names: list[str], groups: int | slice = slice(None)) -> int:
        sizes = self._chunks["decoded_bytes"][groups]
        spans = self.columns.spans
        return sum(int(sizes[..., spans[name]].sum()) for name in names if name in spans)

    def groups_that_may_pass(self, expression: Any, schema: Any, facts: list[Any]) -> list[int]:
        """By their statistics, and by expressions that are true of all the file's rows."""
        import pyarrow.dataset as ds

        source = pa.py_buffer(parquet_footer.as_file(self._footer.data))
        known = functools.reduce(operator.and_, facts) if facts else None
        try:
            fragment = ds.ParquetFileFormat().make_fragment(source, partition_expression=known)
            return [group.id for group in fragment.subset(expression, schema).row_groups]
        except (pa.ArrowException, OSError):  # Reading the rows settles it too.
            return list(range(len(self.sizes)))

    def read(self, group: int, names: list[str]) -> dict[str, Any]:
        """These columns of a row group. Timestamps beyond nanoseconds come in microseconds."""
        first, columns = sum(self.sizes[:group]) if self._ranges else 0, {}
        for name, index in self._ranges.items():
            columns[name] = pa.chunked_array([pa.array(index[first : first + self.sizes[group]])])
        if stored := [name for name in names if name in self.columns.names]:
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
            spans = self.columns.spans
            chunks = np.concatenate([self._chunks[group, spans[name]] for name in names])
            yield _Fetched(self.file, sorted(chunks[["start", "length"]].tolist()))
            return
        try:
            # With a file of its own, pyarrow does not take the GIL for each column.
            with pa.OSFile(os.fsencode(self.file.path)) as source:
                yield source
        finally:
            check_unchanged(self.file)

    def _decode(self, source: Any, group: int, names: list[str], unit: str) -> dict[str, Any]:
        columns, leaves = self.columns, self.columns.leaves
        if len(names) < len(columns.names):
            leaves = [leaf for name in names for leaf in leaves[columns.spans[name]]]
        leaves = sorted(set(leaves))
        try:
            metadata = open_reader(pa.BufferReader(self._footer.as_file(group))).metadata
            reader = open_reader(source, metadata, unit)
            table = reader.read_row_group(0, column_indices=leaves, use_threads=False)
        except OSError as error:
            if type(error) is not OSError or error.errno:  # A read failed, which is no damage.
                raise
            raise pa.ArrowInvalid(str(error)) from None
        return {name: table.column(columns.names[name]) for name in names}


def _content(file: File, spool: Spool) -> tuple[File, bytes]:
    """The file, decompressed if it is compressed as a whole, and its last bytes."""
    end = parquet_footer.tail(file)
    # zstd may store the last bytes as they are. Otherwise they settle it, which saves a request.
    is_plain = end.endswith(parquet_footer.MAGIC) and not file.path.endswith(_ZSTD_NAMES)
    if (file.remote and is_plain) or file._codec is None:
        return file, end
    file = DecompressedFile(file, spool)
    return file, parquet_footer.tail(file)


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
