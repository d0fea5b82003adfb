"""Where the messages of an Arrow IPC file or stream lie, and what their metadata says.

pyarrow tells neither without reading the bodies, which may be remote or compressed. The metadata
is FlatBuffers, and the field numbers are those of Arrow's Message.fbs and File.fbs.
"""

import struct
from typing import Any, NamedTuple

from asyncloader.datasets._formats import headers
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

SCHEMA, DICTIONARY, BATCH = 1, 2, 3
_CONTINUATION = b"\xff\xff\xff\xff"  # Before Arrow 0.15, a message began without it.
_VERSIONS = (3, 4)  # These are the codes of V4 and V5, which pyarrow reads.
_READ_AHEAD = 4096  # Most metadata fits in this, so a message takes one read.
_MAX_METADATA = 256 << 20


class _Table:
    """A FlatBuffers table. Damage raises `ValueError` or `struct.error`."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self.start: int = pointer + self._read("I", pointer)
        self._fields = self.start - self._read("i", self.start)

    def _read(self, kind: str, at: int) -> Any:
        if at < 0:
            raise ValueError("an offset points outside it")
        return struct.unpack_from(f"<{kind}", self._data, at)[0]

    def find(self, field: int) -> int:
        """Where a field is, or 0 if it is absent."""
        slot = 4 + 2 * field
        offset = self._read("H", self._fields + slot) if slot < self._read("H", self._fields) else 0
        return offset and self.start + offset

    def number(self, field: int, kind: str) -> int:
        return (at := self.find(field)) and self._read(kind, at)

    def table(self, field: int) -> "_Table":
        if not (at := self.find(field)):
            raise ValueError("a part of it is missing")
        return _Table(self._data, at)

    def structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        if not (at := self.find(field)):
            return []
        at += self._read("I", at)
        size = self._read("I", at) * struct.calcsize(layout)
        if at + 4 + size > len(self._data):
            raise ValueError("a list is longer than it")
        return list(struct.iter_unpack(layout, self._data[at + 4 : at + 4 + size]))


class Message(NamedTuple):
    kind: int
    start: int
    size: int
    rows: int = 0
    nodes: list[tuple[int, ...]] | None = None  # Each array has a length and a count of nulls.
    is_compressed: bool = False
    dictionary: int = 0  # This is the id of the dictionary that it sets or extends.
    is_delta: bool = False


def is_stream(start: bytes) -> bool:
    """Whether these first bytes begin a schema message."""
    try:
        table = _Table(start[8 if start.startswith(_CONTINUATION) else 4 :])
        return table.number(1, "B") == SCHEMA and table.number(0, "h") in _VERSIONS
    except (ValueError, struct.error):
        return False


def read_messages(file: File) -> tuple[bytes, list[Message]]:
    """The schema as a message, and the other messages in the order of a stream."""
    start = file._head(_READ_AHEAD)
    try:
        if start.startswith(headers.ARROW):
            return _from_footer(file)
        if start.startswith(_CONTINUATION) or is_stream(start):
            return _from_stream(file)
    except (ValueError, struct.error) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(f"{file.path!r} has damaged Arrow metadata: {error}.") from None
    raise headers.wrong_format(repr(file.path), "an Arrow IPC file or stream", start)


def _from_stream(file: File) -> tuple[bytes, list[Message]]:
    messages, at = [], 0
    while True:
        data = _read(file, at, _READ_AHEAD)
        prefix = 8 if data.startswith(_CONTINUATION) else 4
        length = int.from_bytes(data[prefix - 4 : prefix], "little")
        if at + prefix + length > file.size:
            raise DataError(
                f"{file.path!r} is truncated or still being written: it lacks the marker that "
                "ends an Arrow stream."
            )
        if not length:
            break
        if prefix + length > len(data):
            data = _metadata(file, [at], [prefix + length])[0]
        messages.append(_message(data[: prefix + length], at))
        at += messages[-1].size
    if at + prefix < file.size:
        raise DataError(
            f"{file.path!r} goes on after its Arrow stream ends at byte {at + prefix}. If more "
            "streams were appended, save them as files of their own."
        )
    if not messages or messages[0].kind != SCHEMA or SCHEMA in (m.kind for m in messages[1:]):
        raise ValueError("it must have one schema, at its start")
    return _metadata(file, [0], [messages[0].size])[0], messages[1:]


def _from_footer(file: File) -> tuple[bytes, list[Message]]:
    end = _read(file, max(0, file.size - 10), 10)
    length = int.from_bytes(end[:4], "little")
    if not end.endswith(headers.ARROW) or length + 18 > file.size:
        raise DataError(f"{file.path!r} is truncated or still being written: it has no footer.")
    (data,) = _metadata(file, [file.size - 10 - length], [length])
    footer = _Table(data)
    dictionaries, batches = (footer.structs(field, "<qi4xq") for field in (2, 3))
    blocks = dictionaries + batches
    if sum(size + body for _, size, body in blocks) > file.size:
        raise ValueError("its batches are larger than the file")
    pieces = _metadata(file, [block[0] for block in blocks], [block[1] for block in blocks])
    messages = [_message(piece, block[0]) for piece, block in zip(pieces, blocks, strict=True)]
    kinds = [DICTIONARY] * len(dictionaries) + [BATCH] * len(batches)
    for message, kind, (start, size, body) in zip(messages, kinds, blocks, strict=True):
        if (message.kind, message.size) != (kind, size + body) or start + message.size > file.size:
            raise ValueError(f"its footer does not fit the message at byte {start}")
    return _schema_message(data, footer), messages


def _schema_message(data: bytes, footer: _Table) -> bytes:
    """A message whose header is the footer's schema. Polars writes no usable one at the start."""
    pointer, version = 12 + footer.table(1).start, footer.number(0, "h")
    # The root's offset, the list of where three fields lie, and the table that holds them.
    table = struct.pack("<I5H2xiIhB5x", 16, 10, 12, 8, 10, 4, 12, pointer, version, SCHEMA)
    metadata = table + data + bytes(-len(data) % 8)
    return _CONTINUATION + len(metadata).to_bytes(4, "little") + metadata


def _message(data: bytes, start: int) -> Message:
    """`data` is its prefix and its metadata."""
    table = _Table(data[8 if data.startswith(_CONTINUATION) else 4 :])
    kind, header, body = table.number(1, "B"), table.table(2), table.number(3, "q")
    if body < 0 or kind not in (SCHEMA, DICTIONARY, BATCH):
        raise ValueError(f"the message at byte {start} is no part of a table")
    message = Message(kind, start, len(data) + body)
    if kind == SCHEMA:
        return message
    batch = header if kind == BATCH else header.table(1)
    message = message._replace(is_compressed=bool(batch.find(3)))
    if kind == BATCH:
        return message._replace(rows=batch.number(0, "q"), nodes=batch.structs(1, "<qq"))
    return message._replace(dictionary=header.number(0, "q"), is_delta=bool(header.number(2, "B")))


def _read(file: File, start: int, most: int) -> bytes:
    if start >= file.size:
        return b""
    return bytes(file.read_ranges([start], [min(most, file.size - start)])[0])


def _metadata(file: File, starts: list[int], lengths: list[int]) -> list[bytes]:
    if max(lengths, default=0) > _MAX_METADATA:
        raise ValueError(f"it claims more than {_MAX_METADATA >> 20} MiB")
    return list(map(bytes, file.read_ranges(starts, lengths)))
