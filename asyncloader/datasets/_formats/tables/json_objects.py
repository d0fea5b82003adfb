"""JSON values that no Arrow type holds exactly, in samples and in batches."""

import marshal
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats.tables import arrow
from asyncloader.datasets._formats.tables.converter import Converter
from asyncloader.datasets._formats.tables.json_types import KeyType
from asyncloader.errors import CollateError


class ObjectConverter(Converter):
    """A column of the objects that `json.loads` gives. A block's column is a list of them."""

    def __init__(self, name: str, is_nested: bool, fill_null: Any) -> None:
        super().__init__(name, pa.null(), None)
        self.is_nested = is_nested
        self._null = fill_null.get(name) if isinstance(fill_null, Mapping) else None

    def __repr__(self) -> str:
        return f"{self.name!r}: JSON"

    def write(self, column: Any, out: Array) -> list[Array]:
        values = [self._null if value is None else value for value in column]
        if self.is_nested:  # Bytes are compact, and each read makes objects of its own from them.
            values = list(map(marshal.dumps, values))
        out[...] = np.fromiter(values, object, len(out))
        return []

    def to_python(self, rows: Array, as_stored: bool) -> None:
        rows[...] = np.fromiter(map(marshal.loads, rows), object, len(rows))


def stacked(key: KeyType, values: list[Any], name: str) -> Any:
    """A batch whose form and dtypes follow from all the key's values, not just from these."""
    if fields := key.fields:
        return {
            inner: stacked(field, [value.get(inner) for value in values], f"{name}.{inner}")
            for inner, field in fields.items()
        }
    try:
        if any(isinstance(value, np.ndarray) for value in values):
            return np.stack(values)
        kind = key.number_type()
        return values if kind is None else np.array(values, arrow.dtype_of(kind))
    except ValueError:
        raise CollateError(
            f"The lists of numbers in field {name!r} differ in length, or one is missing. "
            "Resize in a transform, or pass collate_fn=al.collate.Pad()."
        ) from None
