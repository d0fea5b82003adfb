"""Chosen fields of data in Thrift's compact protocol, in which Parquet stores its footers."""

import functools
import re
from typing import Any

# The numbers of the fields to read. A struct's value says the same for its own fields, and a
# list's value for its positions, where the key None stands for all of them.
Wanted = dict[int | None, Any]

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_FIXED_SIZES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}
_MAX_DEPTH = 32


def read(data: bytes, at: int, wanted: Wanted) -> dict[int, Any]:
    """The struct at this offset. Structs and lists are dicts, by field number and by position.

    Damage raises `ValueError` or `LookupError`.
    """
    return _struct(data, at, wanted, _MAX_DEPTH)[0]


def list_bounds(data: bytes, at: int, field: int) -> list[int]:
    """Where a list of structs in the struct at this offset begins, each item does, and it ends."""
    number = 0
    while kind := (head := data[at]) & 15:
        if head > 15:
            number, at = number + (head >> 4), at + 1
        else:
            number, at = _value(data, at + 1, _I16, None, _MAX_DEPTH)
        if (number, kind) == (field, _LIST):
            size, _, first = _list_header(data, at)
            bounds = [at, first]
            for _ in range(size):
                bounds.append(_value(data, bounds[-1], _STRUCT, None, _MAX_DEPTH)[1])
            return bounds
        if kind > _FALSE:
            at = _value(data, at, kind, None, _MAX_DEPTH)[1]
    raise KeyError(field)


def short_list(structs: list[bytes]) -> bytes:
    """A list of fewer than 15 encoded structs."""
    return bytes([len(structs) << 4 | _STRUCT]) + b"".join(structs)


def _struct(data: bytes, at: int, wanted: Wanted, depth: int) -> tuple[dict[int, Any], int]:
    fields: dict[int, Any] = {}
    number = 0
    while kind := (head := data[at]) & 15:
        if head > 15:
            number, at = number + (head >> 4), at + 1
        else:
            number, at = _value(data, at + 1, _I16, None, depth)
        if kind <= _FALSE:
            fields[number] = kind == _TRUE
        elif _I16 <= kind <= _I64:  # Most fields are, so this spares a call.
            value, at = (small, at + 1) if (small := data[at]) < 128 else _varint(data, at)
            fields[number] = (value >> 1) ^ -(value & 1)
        else:
            fields[number], at = _value(data, at, kind, wanted.get(number), depth)
    return fields, at + 1


def _value(data: bytes, at: int, kind: int, wanted: Wanted | None, depth: int) -> tuple[Any, int]:
    if kind == _BINARY:
        size, at = (small, at + 1) if (small := data[at]) < 128 else _varint(data, at)
        return data[at : at + size], at + size
    if _I16 <= kind <= _I64:
        number, at = _varint(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind not in (_STRUCT, _LIST, _SET):  # A footer has no maps.
        return None, at + _FIXED_SIZES[kind]
    if wanted is None and (match := _simple(kind == _STRUCT).match(data, at)):
        return None, match.end()
    if not depth:
        raise ValueError("it is nested too deeply")
    if kind == _STRUCT:
        return _struct(data, at, wanted or {}, depth - 1)
    (size, kind, at), items, wanted = _list_header(data, at), {}, wanted or {}
    for position in range(size):
        inner = wanted.get(position) or wanted.get(None)
        item, at = _value(data, at, kind, inner, depth - 1)
        if inner:
            items[position] = item
    return items, at


def _list_header(data: bytes, at: int) -> tuple[int, int, int]:
    """The number of items, their kind, and where the first begins."""
    (size, kind), at = divmod(data[at], 16), at + 1
    if size == 15:
        size, at = _varint(data, at)
    if size > len(data) - at:
        raise ValueError("a list is longer than the footer")
    return size, kind, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) > 127 and shift < 63:
        number, shift, at = number | (byte & 127) << shift, shift + 7, at + 1
    return number | byte << shift, at + 1


@functools.cache
def _simple(is_struct: bool) -> re.Pattern[bytes]:
    """A struct or a list that is short and shallow. Matching it is much faster than reading it."""

    def byte(kinds: list[int], counts: range | list[int] = range(1, 16)) -> str:
        return "[" + "".join(rf"\x{n << 4 | kind:02x}" for n in counts for kind in kinds) + "]"

    def lists(kinds: list[int], item: str, most: int) -> str:
        return "|".join(f"{byte(kinds, [n])}(?:{item}){{{n}}}" for n in range(most + 1))

    integers, integer = [_I16, _I32, _I64], r"[\x80-\xff]{0,9}[\x00-\x7f]"
    binary = "|".join(rf"\x{size:02x}.{{{size}}}" for size in range(65))
    flat = rf"(?:{byte(integers)}{integer})*\x00"
    a_list = (
        f"{lists(integers, integer, 6)}|{lists([_STRUCT], flat, 3)}|{lists([_BINARY], binary, 1)}"
    )
    field = f"{byte(integers)}{integer}|{byte([_BINARY])}(?:{binary})|{byte([_TRUE, _FALSE])}"
    field += f"|{byte([_LIST])}(?:{a_list})"
    struct = rf"(?:{field})*\x00"
    for _ in range(2):
        struct = rf"(?:{field}|{byte([_STRUCT])}{struct})*\x00"
    return re.compile((struct if is_struct else a_list).encode(), re.DOTALL)
