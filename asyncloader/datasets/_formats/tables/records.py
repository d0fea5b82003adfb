"""Samples that are dicts, from blocks of Arrow columns."""

import contextlib
import decimal
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from asyncloader._util.columns import by_part
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import warn
from asyncloader._util.layout import Field
from asyncloader.datasets._formats.tables.converter import InexactInteger, NullFound
from asyncloader.datasets._formats.tables.names import check_known, listing
from asyncloader.datasets._formats.tables.table_format import TableFormat, null_advice
from asyncloader.errors import DataError

_OBJECT_BYTES = 64  # Python adds about this much to each text or array.
_TILE_BYTES = 2 << 20  # This many bytes of rows stay in the processor's cache.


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
        by_name = {converter.name: converter for converter in self.converters}
        for name in lacking:
            by_name[name].make_room_for_nan()
        self._reported: set[str] = set()
        self._warn(lacking)
        self.fields = {c.name: c.field or Field((), object) for c in self.converters}
        row_bytes = sum(_OBJECT_BYTES if field is None else field.nbytes for field in fixed)
        self.nbytes = sum(source.sizes) * row_bytes + (source.object_bytes if None in fixed else 0)
        self.nbytes *= not source.in_place

    def decode(self, block: int, out: dict[str, Array]) -> None:
        samples = f"the block of samples {self._bounds[block]} to {self._bounds[block + 1] - 1}"
        with self._reporting(block, samples):
            columns, rows = self.source.read(block), self.source.sizes[block]
            gaps = self._write(columns, list(out.values()), block, rows, lambda row: (block, row))
        if gaps:
            self._gaps[block] = {n: np.packbits(m, bitorder="little") for n, m in gaps.items()}

    def take(self, indices: Array, out: dict[str, Array], refuse_gaps: bool) -> None:
        """Fill `out` from a format that is read in place."""
        parts = by_part(self._bounds, indices)
        for _, own in itertools.groupby(parts, lambda part: self.source.paths[part[0]]):
            self._take(indices, list(own), list(out.values()), refuse_gaps)

    def _take(
        self, indices: Array, parts: list[tuple[int, Array, Array]], outs: list[Array], refuse: bool
    ) -> None:
        block, places = parts[0][0], np.concatenate([part[1] for part in parts])
        pieces = [np.empty((len(places), *out.shape[1:]), out.dtype) for out in outs]

        def origin(row: int) -> tuple[int, int]:
            ((block, _, rows),) = by_part(self._bounds, indices[places[row : row + 1]])
            return block, int(rows[0])

        first, last = self._bounds[block], self._bounds[parts[-1][0] + 1] - 1
        with self._reporting(block, f"the blocks of samples {first} to {last}"):
            columns = self.source.take([(block, rows) for block, _, rows in parts])
            gaps = self._write(columns, pieces, block, len(places), origin)
        for name, lacks in gaps.items() if refuse else ():
            raise self._null_error(name, *origin(int(lacks.argmax())))
        for out, piece in zip(outs, pieces, strict=True):
            out[places] = piece

    @contextlib.contextmanager
    def _reporting(self, block: int, samples: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, UnicodeDecodeError, decimal.InvalidOperation) as error:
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

    def _write(
        self,
        stored: list[Any],
        outs: list[Array],
        block: int,
        rows: int,
        origin: Callable[[int], tuple[int, int]],
    ) -> dict[str, Array]:
        """Convert rows of `block`'s file, and return masks of those that got NaN for a null.

        `origin` gives the block and the row that each came from.
        """
        found, gaps = zip(self.source.types, stored, strict=True), dict[str, Array]()
        columns = [self.source.conformed(name, column, block, rows) for name, column in found]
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
                except NullFound as null:
                    raise self._null_error(name, *origin(first + null.args[0])) from None
                except InexactInteger:
                    raise DataError(
                        f"Column {name!r} has missing values, so it is read as float64, which "
                        f"would round its integers in {self.source.paths[block]!r}. "
                        + null_advice(name)
                    ) from None
        self._warn(list(gaps))
        return gaps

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
            f"{self._bounds[block] + row}). {null_advice(name)}"
        )
