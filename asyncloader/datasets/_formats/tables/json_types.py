"""The type of a JSON key: an Arrow type that holds all its values exactly, if there is one."""

import itertools
import math
from collections import defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from asyncloader.datasets._formats.tables import arrow

_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # From here on, a number rounds to infinity.
_MAX_FIELDS = 1000  # Objects with more keys than this are not split into columns.
# The first of these that covers a key's kinds of value is its type.
_TYPES: tuple[tuple[set[str], Any], ...] = (
    (set(), pa.null()),
    ({"bool"}, pa.bool_()),
    ({"int", "large int"}, pa.int64()),
    ({"int", "float"}, pa.float64()),
    ({"str"}, pa.string()),
)


class KeyType:
    """What the values seen so far say about one key."""

    def __init__(self, stated: Any) -> None:
        self.stated = stated
        self._depth = 0  # Its lists nest this deep.
        self._kinds: set[str] = set()  # These are its kinds of value, at any depth of lists.
        self._depths: set[int] = set()  # Values other than lists occur at these depths.
        self._null_depths: set[int] = set()
        self._fields: dict[str, KeyType] = {}  # These are the keys of its objects.

    def add(self, values: list[Any]) -> None:
        is_settled = self.stated is not None and bool(self._depths)
        objects = [value for value in values if type(value) is dict]
        if objects and len(self._fields) <= _MAX_FIELDS:
            add_columns(self._fields, by_key(objects), "dict" not in self._kinds, {})
        for depth in itertools.count():
            types = set(map(type, values))
            if type(None) in types:
                self._null_depths.add(depth)
            for kind in types - {list, type(None)}:
                self._depths.add(depth)
                self._kinds.add(_kind(kind, [value for value in values if type(value) is kind]))
            if list not in types or (is_settled and depth == self._depth):
                return
            self._depth = max(self._depth, depth + 1)
            values = [item for value in values if type(value) is list for item in value]

    @property
    def is_nested(self) -> bool:
        return self._depth > 0 or "dict" in self._kinds

    @property
    def fields(self) -> "dict[str, KeyType]":
        """The keys of its objects, if it holds nothing but objects with few keys."""
        is_record = self._kinds == {"dict"} and not (self._depth or self._null_depths)
        return self._fields if is_record and len(self._fields) <= _MAX_FIELDS else {}

    @property
    def is_uniform(self) -> bool:
        """Whether its values surely collate alike. A float may be written as an integer."""
        if self._null_depths or self._depths - {self._depth}:
            return False
        if self._kinds == {"dict"} and not self._depth:
            return bool(self.fields) and all(field.is_uniform for field in self.fields.values())
        return self._kinds in ({"dict"}, {"str"}, {"int"}, {"bool"})

    @property
    def has_gap(self) -> bool:
        """Whether a null stands for a value, and not for a whole list."""
        return self._depth in self._null_depths

    @property
    def has_large_integer(self) -> bool:
        """Whether it holds integers, and a float64 would round one."""
        is_float = self.stated is not None and pa.types.is_floating(self.stated)
        return not (is_float or self._kinds.isdisjoint(("large int", "huge int")))

    def arrow_type(self) -> Any:
        """The type of the column, or None if it holds Python objects."""
        if self.stated is not None:
            kind = None if "surrogate" in self._kinds else self.stated
        else:
            kind = self._leaf_type()
            is_array = self._depth == 1 and kind is not None and arrow.is_number(kind)
            kind = kind if is_array or not self._depth else None
        for _ in range(0 if kind is None else self._depth):
            kind = pa.list_(kind)
        return kind

    def number_type(self) -> Any:
        """The type of its numbers, if it holds nothing but numbers or nested lists of them."""
        kind = self._leaf_type() if self.stated is None else self.stated
        return None if kind is None or self._null_depths or not arrow.is_number(kind) else kind

    def _leaf_type(self) -> Any:
        if self._depths - {self._depth}:
            return None
        return next((kind for kinds, kind in _TYPES if self._kinds <= kinds), None)

    def as_stated(self, value: Any, depth: int = 0) -> Any:
        """The value as Arrow takes it for the stated type. Raises `ValueError` if it cannot be."""
        kind, given = self.stated, type(value)
        if value is None:
            return None
        if depth < self._depth:
            if given is list:
                return [self.as_stated(item, depth + 1) for item in value]
        elif given not in (int, float):
            if kind == {bool: pa.bool_(), str: pa.string()}.get(given):
                return value
        elif pa.types.is_floating(kind):
            limit = _FLOAT32_LIMIT if kind == pa.float32() else 2**1024 - 2**970
            if not limit <= abs(value) < math.inf:
                return float(value)
        elif pa.types.is_integer(kind) and value % 1 == 0:
            low = -(2 ** (kind.bit_width - 1)) if pa.types.is_signed_integer(kind) else 0
            if low <= value < low + 2**kind.bit_width:
                return int(value)
        raise ValueError(value)


def by_key(objects: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """The values of each key, with one None if any object lacks it."""
    columns = defaultdict(list)
    for row in objects:
        for name, value in row.items():
            columns[name].append(value)
    return {name: found + [None] * (len(found) < len(objects)) for name, found in columns.items()}


def add_columns(
    keys: dict[str, KeyType], columns: dict[str, list[Any]], is_first: bool, stated: dict[str, Any]
) -> None:
    """Add more rows to `keys`. A key that these rows or the earlier ones lack has a null."""
    for name in columns:
        if name not in keys:
            keys[name] = KeyType(stated.get(name))
            keys[name].add([] if is_first else [None])
    for name, key in keys.items():
        key.add(columns.get(name, [None]))


def examples(array: Any) -> list[Any]:
    """A few values that tell a `KeyType` as much as all those of an array that Arrow inferred.

    Raises `OverflowError` if a float may be an integer that Arrow has rounded.
    """
    kind, values = array.type, [None] if array.null_count else []
    if arrow.is_list(kind):
        return [*values, examples(array.values)]
    if pa.types.is_struct(kind):
        present = array.drop_null()
        fields = {field.name: examples(present.field(i)) for i, field in enumerate(kind)}
        # An array has at most three examples.
        return values + [{n: (found * 3)[i] for n, found in fields.items()} for i in range(3)]
    if arrow.is_number(kind):
        ends = [end.as_py() for end in pc.min_max(array).values()]
        if kind == pa.float64() and any(abs(end) >= arrow.EXACT for end in ends):
            raise OverflowError
        return values + ends
    return values if kind == pa.null() else [*values, ""]  # Arrow takes some text for times.


def _kind(kind: type, values: list[Any]) -> str:
    if kind is int:
        low, high = min(values), max(values)
        if max(-low, high) > arrow.EXACT:
            return "large int" if low >= -(2**63) and high < 2**63 else "huge int"
    elif kind is str:
        try:
            "".join(values).encode()
        except UnicodeEncodeError:
            return "surrogate"
    return kind.__name__
