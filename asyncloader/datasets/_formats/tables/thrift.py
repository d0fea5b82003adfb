"""Thrift's compact protocol, in which Parquet stores its footers.

Damage raises `ValueError` or `LookupError`.
"""

from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_FIXED_SIZES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}
_MAX_DEPTH = 32


def struct(
    data: bytes, at: int, after: int = 0, until: int | None = None, depth: int = _MAX_DEPTH
) -> tuple[dict[int, Any], int]:
    """The fields at this offset by their numbers, and where they end.

    Structs are dicts, and other values stay encoded. Reading stops in front of the list in field
    `until`, and can go on behind it with that number as `after`.
    """
    fields: dict[int, Any] = {}
    number = after
    while kind := (head := data[at]) & 15:
        if head > 15:
            number, at = number + (head >> 4), at + 1
        else:
            encoded, at = _value(data, at + 1, _I16, depth)
            number = integer(encoded)
        if number == until and kind == _LIST:
            return fields, at
        if kind > _FALSE:
            fields[number], at = _value(data, at, kind, depth)
    if until is not None:
        raise KeyError(until)
    return fields, at + 1


def integer(encoded: bytes) -> int:
    number = _varint(encoded, 0)[0]
    return (number >> 1) ^ -(number & 1)


def list_header(data: bytes, at: int) -> tuple[int, int]:
    """The number of items, and where the first begins."""
    size, at = data[at] >> 4, at + 1
    if size == 15:
        size, at = _varint(data, at)
    if size > len(data) - at:
        raise ValueError("a list is longer than the footer")
    return size, at


def list_end(data: bytes, at: int) -> int:
    return _value(data, at, _LIST, _MAX_DEPTH)[1]


def short_list(structs: list[bytes]) -> bytes:
    """A list of fewer than 15 encoded structs."""
    return bytes([len(structs) << 4 | _STRUCT]) + b"".join(structs)


def _value(data: bytes, at: int, kind: int, depth: int) -> tuple[Any, int]:
    if _I16 <= kind <= _I64 or kind == _BINARY:
        number, end = (small, at + 1) if (small := data[at]) < 128 else _varint(data, at)
        end += number * (kind == _BINARY)
    elif kind not in (_STRUCT, _LIST, _SET):  # A footer has no maps.
        end = at + _FIXED_SIZES[kind]
    elif not depth:
        raise ValueError("it is nested too deeply")
    elif kind == _STRUCT:
        return struct(data, at, 0, None, depth - 1)
    else:
        size, end = list_header(data, at)
        for _ in range(size):
            end = _value(data, end, data[at] & 15, depth - 1)[1]
    return data[at:end], end


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) > 127 and shift < 63:
        number, shift, at = number | (byte & 127) << shift, shift + 7, at + 1
    return number | byte << shift, at + 1
