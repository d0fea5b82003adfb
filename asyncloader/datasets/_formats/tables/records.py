"""Samples that are dicts, from blocks of Arrow columns."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._formats.tables.arrow import Converter, NullFound
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError, OptionError

_OBJECT_BYTES = 64  # Python adds about this much to each text or array.
_TILE_BYTES = 2 << 20  # This many bytes of rows stay in the processor's cache.


class TableFormat(ABC):
    """Files of one format, cut into blocks, none of them empty. It pickles."""

    def __init__(self, files: list[File]) -> None:
        self.files = files
        self.types: dict[str, Any] = {}  # It holds the Arrow type of each chosen column.
        self.sizes: list[int] = []  # It holds the number of rows in each block.
        self.paths: list[str] = []  # It holds the file of each block.
        self.object_bytes = 0  # This is the rough decoded size of all text and lists.
        self.first_nulls: dict[str, tuple[int, int]] = {}  # It holds each known (block, row).

    @abstractmethod
    def read(self, block: int) -> list[Any]:
        """A chunked array for each of `types`. Thread-safe."""

    @abstractmethod
    def place(self, block: int, row: int) -> str:
        """Where a block's row is, for messages."""


def folded(name: str) -> str:
    """A column's name without what people vary as they type it."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def find_column(name: str, names: Sequence[str], place: str) -> int:
    """The position of the one column with this name, in another letter case if need be."""
    found = [i for i, other in enumerate(names) if other == name]
    found = found or [i for i, other in enumerate(names) if folded(other) == folded(name)]
    if len(found) > 1:
        raise DataError(
            f"{place} has {len(found)} columns named {name!r}. Rename them, or choose others with "
            "columns=."
        )
    if not found:
        raise no_column(name, names, place)
    return found[0]


def no_column(name: str, names: Sequence[str], place: str) -> DataError:
    return DataError(f"{place} has no column {name!r}. It has {listing(names)}.")


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(repr(name[:80]) for name in names[:20]) + more


def check_same_names(first: str, wanted: Sequence[str], path: str, found: Sequence[str]) -> None:
    if sorted(map(folded, wanted)) != sorted(map(folded, found)):
        odd = set(map(folded, wanted)) ^ set(map(folded, found))
        names = [name for name in (*wanted, *found) if folded(name) in odd] or found
        raise DataError(
            f"{first!r} and {path!r} differ in the columns {listing(names)}. "
            "Choose those that all files have with columns=."
        )


def check_known(option: str, given: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in given:
        if name not in names:
            raise OptionError(f"{option} names {name!r}, but the columns are {listing(names)}.")


class Records:
    """Decodes the blocks of a `TableFormat` into the fields of samples."""

    def __init__(self, source: TableFormat, fill_null: Any) -> None:
        self.source = source
        if isinstance(fill_null, Mapping):
            check_known("fill_null", fill_null, list(source.types))
        self.converters = [Converter(*column, fill_null) for column in source.types.items()]
        self._bounds = np.cumsum([0, *source.sizes], dtype=np.int64)
        for converter in self.converters:
            if converter.refuses_nulls and converter.name in source.first_nulls:
                raise self._null_error(converter.name, *source.first_nulls[converter.name])
        self.fields = {c.name: c.field or Field((), object) for c in self.converters}
        fixed = [converter.field for converter in self.converters]
        row_bytes = sum(_OBJECT_BYTES if field is None else field.nbytes for field in fixed)
        self.nbytes = sum(source.sizes) * row_bytes + (source.object_bytes if None in fixed else 0)

    def decode(self, block: int, out: dict[str, Array]) -> None:
        samples = f"the block of samples {self._bounds[block]} to {self._bounds[block + 1] - 1}"
        try:
            self._decode(block, list(out.values()))
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise DataError(
                f"{self.source.paths[block]!r} is damaged or cannot be decoded in "
                f"{samples}: {str(error)[:300]!r}."
            ) from None
        except DataError as error:
            error.add_note(f"This concerns {samples}.")
            raise

    def path(self, index: int) -> str:
        """The file that holds a sample."""
        return self.source.paths[int(self._bounds.searchsorted(index, "right")) - 1]

    def _decode(self, block: int, outs: list[Array]) -> None:
        columns, rows = self.source.read(block), self.source.sizes[block]
        if any(len(column) != rows for column in columns):
            raise pa.ArrowInvalid(f"a column does not have {rows} rows")
        # Where the cache interleaves the fields, write all of them for a run of rows at a time.
        stride = max((out.strides[0] for out in outs if not out.flags.c_contiguous), default=0)
        step = max(1024, _TILE_BYTES // stride) if stride else rows
        for first in range(0, rows, step):
            tile = slice(first, min(first + step, rows))
            for converter, column, out in zip(self.converters, columns, outs, strict=True):
                try:
                    converter.write(column[tile], out[tile])
                except NullFound as found:
                    raise self._null_error(converter.name, block, first + found.args[0]) from None

    def _null_error(self, name: str, block: int, row: int) -> DataError:
        return DataError(
            f"Column {name!r} lacks a number in {self.source.place(block, row)} (sample "
            f"{self._bounds[block] + row}). Say what stands for a null with "
            f"fill_null={{{name!r}: value}}, or leave the column out with columns=."
        )
