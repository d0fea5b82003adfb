"""What a Parquet footer says about the column chunks of each row group.

pyarrow's `RowGroupMetaData.column` and `statistics` abort the process on an encrypted column and on
some damage, so this part of the footer is read here. The field numbers are those of parquet.thrift.
"""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats import headers
from asyncloader.datasets._formats.tables import thrift
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

MAGIC = b"PAR1"
_TAIL_BYTES = 1 << 16  # Most footers fit in this, so a remote file takes one request.
PHYSICAL_TYPES = (
    *("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE"),
    *("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"),
)
ENCRYPTED = -2  # It stands in place of a chunk's physical type.
_ABSENT, _ENCRYPTED = b"\x01", b"\x03"  # These are -1 and -2 in Thrift.
_ENCODED = np.dtype("S10")  # It holds any integer, and a statistic of eight bytes with its length.
_STATISTIC = np.dtype([("size", "u1"), ("value", "<i8"), ("", "u1")])

# The pages of one stored column in one row group.
_CHUNK = np.dtype(
    [
        ("physical_type", "i8"),
        ("values", "i8"),
        ("decoded_bytes", "i8"),  # Roughly: a dictionary stores a value in less room than it takes.
        ("length", "i8"),
        ("start", "i8"),
        ("nulls", "i8"),  # It counts empty lists too, and is -1 if the writer did not count.
        ("bounds", "i8", 2),  # These are the greatest and the least of 64-bit integers, or zeros.
    ]
)


def tail(file: File) -> bytes:
    length = min(file.size, _TAIL_BYTES)
    return bytes(file.read_ranges([file.size - length], [length])[0])


def footer(file: File, end: bytes) -> bytes:
    """The metadata of a file whose last bytes are `end`."""
    if end.endswith(b"PARE"):
        raise DataError(f"{file.path!r} uses Parquet's encryption, so it cannot be read.")
    needed = int.from_bytes(end[-8:-4], "little") + 8
    if not end.endswith(MAGIC) or needed > file.size:
        start = file._head(32)
        if not start.startswith(MAGIC):
            raise headers.wrong_format(repr(file.path), "a Parquet file", start)
        raise DataError(f"{file.path!r} is truncated or still being written: it has no footer.")
    if needed > len(end):
        end = bytes(file.read_ranges([file.size - needed], [needed])[0])
    return end[-needed:-8]


class Footer(NamedTuple):
    """It stays as bytes, which take a tenth of the memory that pyarrow's parsed form would."""

    data: bytes
    schema_end: int
    list_start: int  # The list of row groups starts here.
    bounds: list[int]  # Each row group starts at one of these, and the list ends at the last.

    def schema(self) -> bytes:
        return self.data[: self.schema_end]

    def has_columns_of(self, other: "Footer") -> bool:
        """Whether the two differ only in their rows."""
        is_alike = self.data[self.bounds[-1] :] == other.data[other.bounds[-1] :]
        return is_alike and self.schema() == other.schema()

    def as_file(self, group: int | None = None) -> bytes:
        """A Parquet file without pages, whose footer lists only this row group, or none."""
        data, bounds = self.data, self.bounds
        groups = [] if group is None else [data[bounds[group] : bounds[group + 1]]]
        return as_file(data[: self.list_start] + thrift.short_list(groups) + data[bounds[-1] :])


def as_file(data: bytes) -> bytes:
    """A Parquet file with this footer and no pages."""
    return MAGIC + data + len(data).to_bytes(4, "little") + MAGIC


def parse(data: bytes, previous: Footer | None) -> tuple[Footer, list[int], Array]:
    """Also each row group's number of rows, and the chunks of all. Damage raises `ValueError`."""
    rows, chunks = [], []
    try:
        if previous and data.startswith(previous.schema()):
            schema_end = previous.schema_end
        else:
            schema_end = thrift.list_end(data, thrift.struct(data, 0, until=2)[1])
        total, list_start = thrift.struct(data, schema_end, after=2, until=4)
        count, at = thrift.list_header(data, list_start)
        bounds = [at]
        for _ in range(count):
            before, at = thrift.struct(data, at, until=1)
            encoded, at = _chunks(data, at)
            behind, at = thrift.struct(data, at, after=1)
            bounds.append(at)
            rows.append((before | behind)[3])
            chunks.append(encoded)
        counted, *sizes = map(thrift.integer, [total[3], *rows])
        if len(set(map(len, chunks))) > 1:
            raise ValueError("its row groups differ in their number of columns")
    except (LookupError, TypeError, AttributeError):
        raise ValueError("a row group's description is incomplete") from None
    # Some old writers left the file's own count at zero.
    if counted not in (0, sum(sizes)) or min(sizes, default=0) < 0:
        raise ValueError(f"it counts {counted} rows, but its row groups {sum(sizes)}")
    fields = np.frombuffer(b"".join(chunks), _ENCODED).reshape(-1, 11)
    return Footer(data, schema_end, list_start, bounds), sizes, _decoded(fields)


def _chunks(data: bytes, at: int) -> tuple[bytes, int]:
    """The eleven fields that `_decoded` takes of each chunk in a list, and where the list ends."""
    count, at = thrift.list_header(data, at)
    usual, fields = _usual_chunk().match, list[bytes]()
    for _ in range(count):
        if match := usual(data, at):
            fields += match.groups(_ABSENT)
            at = match.end()
        else:
            chunk, at = thrift.struct(data, at)
            fields += _fields(chunk)
    return np.array(fields, _ENCODED).tobytes(), at


def _fields(chunk: dict[int, Any]) -> list[bytes]:
    if 8 in chunk:
        return [_ENCRYPTED, *[_ABSENT] * 10]
    meta = chunk.get(3, {})
    statistics = meta.get(12, {})
    return [
        *(meta.get(number, _ABSENT) for number in (1, 5, 6, 7, 9, 11)),
        *(statistics.get(number, _ABSENT) for number in (1, 2, 3, 5, 6)),
    ]


@functools.cache
def _usual_chunk() -> re.Pattern[bytes]:
    """A chunk as most writers encode it. Its groups are the `_fields`, found far more quickly.

    A field starts with a byte of two halves: the step from the last field's number, and its type.
    """

    def lists(kind: int, item: str, most: int) -> str:
        return "(?:" + "|".join(rf"\x{i:x}{kind:x}" + item * i for i in range(most + 1)) + ")"

    n = r"[\x80-\xff]{0,9}+[\x00-\x7f]"
    text = "(?:" + "|".join(rf"\x{size:02x}.{{{size}}}+" for size in range(65)) + ")"
    encodings = lists(5, r"[\x00-\x7f]", 6)
    path = rf"(?:\x18|\x28{text}|\x38{text}{text}){text}"
    pages, levels = lists(12, rf"\x15[\x00-\x7f]\x15[\x00-\x7f]\x15{n}\x00", 3), lists(6, n, 5)
    pattern = rf"""
        \x26{n} \x1c \x15({n}) \x19{encodings} \x19{path} \x15{n}
        \x16({n}) \x16({n}) \x16({n}) \x26({n}) (?:\x26({n})|)  # The values, sizes and offsets.
        (?:
            (?(6)\x1c|\x3c) (?:\x18({text}) \x18({text}) \x16|\x36) ({n})  # The statistics.
            (?:(?:\x28|\x16{n}\x18) ({text}) \x18({text})|) [\x11\x12]*+ \x00
            | (?![\x16\x26\x1c\x3c])
        )
        (?:[\x19\x29\x49]{pages}|) (?:[\x16\x26\x56]{n} (?:\x15{n}|)|)  # Pages, Bloom filter.
        (?:[\x1c\x2c\x3c\x4c] (?:\x16{n}|) (?:[\x19\x29\x39]{levels} (?:\x19{levels}|)|) \x00|)
        \x00 (?:\x16{n} \x15{n} (?:\x16{n} \x15{n}|)|) \x00  # The page index.
    """
    return re.compile(pattern.encode(), re.DOTALL | re.VERBOSE)


def _integers(encoded: Array) -> Array:
    """`thrift.integer` of each item."""
    digits = encoded[..., None].view(np.uint8)
    total = np.zeros(encoded.shape, np.uint64)
    for place in range(_ENCODED.itemsize):
        if not np.count_nonzero(digit := digits[..., place]):
            break
        total |= (digit & 127).astype(np.uint64) << np.uint64(7 * place)
    integers: Array = (total >> np.uint64(1)).view(np.int64) ^ -(total.view(np.int64) & 1)
    return integers


def _decoded(fields: Array) -> Array:
    """Chunks from rows of `_fields`."""
    numbers = _integers(fields.take([0, 1, 2, 3, 4, 5, 8], 1))
    kind, values, size, length, start, dictionary, nulls = numbers.T
    chunks = np.empty(len(fields), _CHUNK)
    chunks["physical_type"], chunks["values"], chunks["nulls"] = kind, values, nulls
    chunks["decoded_bytes"], chunks["length"] = np.maximum(size, 8 * values), length
    chunks["start"] = np.where((dictionary > 0) & (dictionary < start), dictionary, start)
    statistics = fields.view(_STATISTIC)
    old, new = statistics[:, 6:8], statistics[:, 9:]
    chunks["bounds"] = np.where(new["size"] == 8, new["value"], old["value"])
    return chunks
