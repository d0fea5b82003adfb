"""What a Parquet footer says about the column chunks of each row group.

pyarrow's `RowGroupMetaData.column` and `statistics` abort the process on an encrypted column and on
some damage, so this part of the footer is read here. The field numbers are those of parquet.thrift.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncloader.datasets._formats import headers
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

MAGIC = b"PAR1"
_TAIL_BYTES = 1 << 16  # Most footers fit in this, so a remote file takes one request.
_PHYSICAL_TYPES = (
    *("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE"),
    *("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"),
)
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_FIXED_SIZES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}
_MAX_DEPTH = 32


class Chunk(NamedTuple):
    """The pages of one stored column in one row group."""

    physical_type: str
    start: int
    length: int
    values: int
    decoded_bytes: int  # Roughly: a dictionary stores a value in less room than it then takes.
    nulls: int  # It counts empty lists too, and is -1 if the writer did not count.
    bounds: list[bytes]  # These are the least and the greatest value, as far as they are stored.


def tail(file: File) -> bytes:
    length = min(file.size, _TAIL_BYTES)
    return bytes(file.read_ranges([file.size - length], [length])[0])


def footer(file: File, end: bytes) -> bytes:
    """The metadata of a file whose last bytes are `end`, as a Parquet file of its own."""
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
    return MAGIC + end[-needed:]


def row_groups(data: bytes, leaves: list[int]) -> Iterator[tuple[int, list[Chunk | None]]]:
    """Each group's number of rows and its chunks of these leaves, or None for an encrypted one.

    Raises `ValueError` for a damaged footer.
    """
    try:
        for group in _struct(data, len(MAGIC), _MAX_DEPTH)[0][4]:
            yield int(group[3]), [_chunk(group[1][leaf]) for leaf in leaves]
    except (LookupError, TypeError, AttributeError):
        raise ValueError("a row group's description is incomplete") from None


def _chunk(fields: dict[int, Any]) -> Chunk | None:
    if 8 in fields:
        return None
    meta = fields[3]
    start, statistics = meta[9], meta.get(12, {})
    if 0 < meta.get(11, 0) < start:  # A dictionary comes first.
        start = meta[11]
    ends = [statistics[n] for n in (1, 2, 5, 6) if type(statistics.get(n)) is bytes]
    size, nulls = max(meta[6], 8 * meta[5], 0), int(statistics.get(3, -1))
    return Chunk(_PHYSICAL_TYPES[meta[1]], start, int(meta[7]), meta[5], size, nulls, ends)


def _struct(data: bytes, at: int, depth: int) -> tuple[dict[int, Any], int]:
    """A struct in Thrift's compact protocol as a dict by field number, and where it ends."""
    fields: dict[int, Any] = {}
    number = 0
    while kind := (head := data[at]) & 15:
        if head > 15:
            number, at = number + (head >> 4), at + 1
        else:
            number, at = _value(data, at + 1, _I16, depth)
        if kind <= _FALSE:
            fields[number] = kind == _TRUE
        elif _I16 <= kind <= _I64 and (small := data[at]) < 128:  # Most are, and calls are slow.
            fields[number], at = (small >> 1) ^ -(small & 1), at + 1
        else:
            fields[number], at = _value(data, at, kind, depth)
    return fields, at + 1


def _value(data: bytes, at: int, kind: int, depth: int) -> tuple[Any, int]:
    if _I16 <= kind <= _I64:
        number, at = _varint(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind == _BINARY:
        size, at = _varint(data, at)
        return data[at : at + size], at + size
    if not depth:
        raise ValueError("it is nested too deeply")
    if kind == _STRUCT:
        return _struct(data, at, depth - 1)
    if kind not in (_LIST, _SET):  # A footer has no maps.
        return None, at + _FIXED_SIZES[kind]
    (size, kind), at, items = divmod(data[at], 16), at + 1, []
    if size == 15:
        size, at = _varint(data, at)
    if size > len(data) - at:
        raise ValueError("a list is longer than the footer")
    for _ in range(size):
        item, at = _value(data, at, kind, depth - 1)
        items.append(item)
    return items, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) > 127 and shift < 63:
        number, shift, at = number | (byte & 127) << shift, shift + 7, at + 1
    return number | byte << shift, at + 1
