"""What a Parquet footer says about the column chunks of each row group.

pyarrow's `RowGroupMetaData.column` and `statistics` abort the process on an encrypted column and on
some damage, so this part of the footer is read here. The field numbers are those of parquet.thrift.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncloader.datasets._formats import headers
from asyncloader.datasets._formats.tables import thrift
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

MAGIC = b"PAR1"
_TAIL_BYTES = 1 << 16  # Most footers fit in this, so a remote file takes one request.
_PHYSICAL_TYPES = (
    *("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE"),
    *("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"),
)


class Chunk(NamedTuple):
    """The pages of one stored column in one row group."""

    physical_type: str
    start: int
    length: int
    values: int
    decoded_bytes: int  # Roughly: a dictionary stores a value in less room than it then takes.
    nulls: int  # It counts empty lists too, and is -1 if the writer did not count.
    bounds: tuple[bytes, bytes]  # These are the greatest and the least value, or are empty.


def tail(file: File) -> bytes:
    length = min(file.size, _TAIL_BYTES)
    return bytes(file.read_ranges([file.size - length], [length])[0])


def footer(file: File, end: bytes) -> bytes:
    """The metadata of a file whose last bytes are `end`."""
    if end.endswith(b"PARE"):
        raise DataError(f"{file.path!r} uses Parquet's encryption, so it cannot be read.")
    needed = int.from_bytes(end[-8:-4], "little") + 8
    if not end.endswith(MAGIC) or needed > file.size:
        start = bytes(file.read_ranges([0], [min(file.size, 32)])[0])
        if not start.startswith(MAGIC):
            raise headers.wrong_format(repr(file.path), "a Parquet file", start)
        raise DataError(f"{file.path!r} is truncated or still being written: it has no footer.")
    if needed > len(end):
        end = bytes(file.read_ranges([file.size - needed], [needed])[0])
    return end[-needed:-8]


class Footer:
    """It stays as bytes, which take a tenth of the memory that pyarrow's parsed form would.

    Damage raises `ValueError`.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        with _complete():
            self._list, *self._bounds = thrift.list_bounds(data, 0, 4)

    def as_file(self, group: int | None = None) -> bytes:
        """A Parquet file without pages, whose footer lists only this row group, or none."""
        data, bounds = self._data, self._bounds
        groups = [] if group is None else [data[bounds[group] : bounds[group + 1]]]
        data = data[: self._list] + thrift.short_list(groups) + data[bounds[-1] :]
        return MAGIC + data + len(data).to_bytes(4, "little") + MAGIC

    def row_groups(self, leaves: list[int]) -> Iterator[tuple[int, list[Chunk | None]]]:
        """Each group's number of rows and its chunks of these leaves, or None if encrypted."""
        chunks: thrift.Wanted = {leaf: {3: {12: {}}} for leaf in leaves}
        with _complete():
            for start in self._bounds[:-1]:
                group = thrift.read(self._data, start, {1: chunks})
                yield int(group[3]), [_chunk(group[1][leaf]) for leaf in leaves]


@contextlib.contextmanager
def _complete() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError):
        raise ValueError("a row group's description is incomplete") from None


def _chunk(fields: dict[int, Any]) -> Chunk | None:
    if 8 in fields:
        return None
    meta = fields[3]
    start, statistics = meta[9], meta.get(12, {})
    if 0 < meta.get(11, 0) < start:  # A dictionary comes first.
        start = meta[11]
    ends = statistics.get(5) or statistics.get(1, b""), statistics.get(6) or statistics.get(2, b"")
    size, nulls = max(meta[6], 8 * meta[5], 0), int(statistics.get(3, -1))
    return Chunk(_PHYSICAL_TYPES[meta[1]], start, int(meta[7]), meta[5], size, nulls, ends)
