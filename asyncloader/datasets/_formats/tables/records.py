"""Samples that are dicts, from blocks of Arrow columns."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from asyncloader._util.columns import by_part
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import warn
from asyncloader._util.layout import Field
from asyncloader.datasets._formats.tables import arrow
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
        self.large_integers: set[str] = set()  # These columns are known to pass `arrow.EXACT`.
        self._origins: dict[str, str] = {}  # It holds the file that settled each type.

    def merge_type(self, name: str, kind: Any, path: str) -> None:
        """Add a column to `types`, or widen its type so that it also holds this file's."""
        known = self.types.get(name)
        both = kind if known is None or known is kind else arrow.merged(known, kind)
        if both is None:
            raise DataError(
                f"Column {name!r} is {known} in {self._origins[name]!r} but {kind} in {path!r}. "
                "Leave it out with columns=, or join a dataset for each file with Concat."
            )
        if both is not known:
            self.types[name], self._origins[name] = both, path

    def converter(self, name: str, fill_null: Any) -> arrow.Converter:
        return arrow.Converter(name, self.types[name], fill_null)

    def refuse_rounding(self, lacking: list[str]) -> list[str]:
        """Return these columns with missing numbers, unless NaN would cost one its exactness."""
        for name in lacking:
            if name in self.large_integers:
                raise DataError(
                    f"Column {name!r} of {self.paths[0]!r} lacks numbers, and float64, which has "
                    f"NaN for them, would round its integers. {_fix(name)}"
                )
        return lacking

    @abstractmethod
    def find_nulls(self, names: list[str]) -> list[str]:
        """Those of these columns of numbers that lack one. A null in place of a list is no gap."""

    @abstractmethod
    def read(self, block: int) -> list[Any]:
        """For each of `types`, a chunked array of that or a narrower type. Thread-safe.

        None stands for a column that the block's file lacks.
        """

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


class NoColumn(DataError):
    """`with_partitions` adds the columns that only it knows, and raises a plain `DataError`."""


def no_column(name: str, names: Sequence[str], place: str) -> NoColumn:
    return NoColumn(f"{place} has no column {name!r}. It has {listing(names)}.")


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(repr(name[:80]) for name in names[:20]) + more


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
        self.converters = [source.converter(name, fill_null) for name in source.types]
        self._bounds = np.cumsum([0, *source.sizes], dtype=np.int64)
        # For each decoded block with a NaN in place of a null: a bit for each row, by column.
        self._gaps: list[dict[str, Array] | None] = [None] * len(source.sizes)
        fixed = [converter.field for converter in self.converters]
        self.stored_fields = [field or Field((), object) for field in fixed]
        lacking = source.find_nulls([c.name for c in self.converters if c.is_unfilled])
        lacking = [name for name in lacking if name not in source.large_integers]
        for converter in self.converters:
            if converter.name in lacking:
                converter.make_room_for_nan()
        self._reported: set[str] = set()
        self._warn(lacking)
        self.fields = {c.name: c.field or Field((), object) for c in self.converters}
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

    def refuse_gaps(self, indices: Array) -> None:
        """Raise if one of these rows, which have been decoded, has NaN in place of a null."""
        if not self._reported:
            return
        for block, _, rows in by_part(self._bounds, indices):
            for name, bits in (self._gaps[block] or {}).items():
                if (lacks := bits[rows >> 3] >> (rows & 7) & 1).any():
                    raise self._null_error(name, block, int(rows[lacks.argmax()]))

    def _decode(self, block: int, outs: list[Array]) -> None:
        rows, gaps = self.source.sizes[block], dict[str, Array]()
        found = zip(self.source.types, self.source.read(block), strict=True)
        columns = [self._conformed(name, column, block) for name, column in found]
        # Where the cache interleaves the fields, write all of them for a run of rows at a time.
        stride = max((out.strides[0] for out in outs if not out.flags.c_contiguous), default=0)
        step = max(1024, _TILE_BYTES // stride) if stride else rows
        for first in range(0, rows, step):
            tile = slice(first, min(first + step, rows))
            for converter, column, out in zip(self.converters, columns, outs, strict=True):
                name = converter.name
                if rows > step:
                    column, out = column[tile], out[tile]
                try:
                    for lacking in converter.write(column, out):
                        if name not in gaps:
                            gaps[name] = np.zeros(rows, bool)
                        gaps[name][first + lacking] = True
                except arrow.NullFound as null:
                    raise self._null_error(name, block, first + null.args[0]) from None
                except arrow.InexactInteger:
                    raise DataError(
                        f"Column {name!r} has missing values, so it is read as float64, which "
                        f"would round its integers in {self.source.paths[block]!r}. {_fix(name)}"
                    ) from None
        if gaps:
            self._gaps[block] = {n: np.packbits(m, bitorder="little") for n, m in gaps.items()}
            self._warn(list(gaps))

    def _conformed(self, name: str, column: Any, block: int) -> Any:
        """A block's column in the type that all files share."""
        rows, kind = self.source.sizes[block], self.source.types[name]
        if kind is None:  # These are Python objects, for a converter of the format's own.
            return column
        if column is not None and len(column) != rows:
            raise pa.ArrowInvalid(f"a column does not have {rows} rows")
        if column is None or pa.types.is_null(column.type):
            return pa.chunked_array([pa.nulls(rows, arrow.plain(kind))])
        if column.type == kind or arrow.plain(column.type) == arrow.plain(kind):
            return column
        try:
            return column.cast(arrow.plain(kind))
        except pa.ArrowException as error:
            raise DataError(
                f"Column {name!r} is {column.type} in {self.source.paths[block]!r}, and other "
                f"files make it {kind}, which cannot hold its values: {str(error)[:300]!r}. "
                "Leave it out with columns=, or join a dataset for each file with Concat."
            ) from None

    def _warn(self, lacking: list[str]) -> None:
        if names := [name for name in lacking if name not in self._reported]:
            self._reported.update(names)
            warn(
                f"Numbers are missing in the column{'s' * (len(names) > 1)} {listing(names)}. They "
                "are read as NaN, which makes integers and booleans float64, and al.Skip leaves "
                f"their rows out. Choose another value with fill_null={{{names[0]!r}: value}}."
            )

    def _null_error(self, name: str, block: int, row: int) -> DataError:
        return DataError(
            f"Column {name!r} lacks a number in {self.source.place(block, row)} (sample "
            f"{self._bounds[block] + row}). {_fix(name)}"
        )


def _fix(name: str) -> str:
    return (
        f"Say what stands for a null with fill_null={{{name!r}: value}}, or leave the column out "
        "with columns=."
    )
