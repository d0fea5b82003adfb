"""The base of the datasets of tables."""

from typing import TYPE_CHECKING, Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader._util.skipping import skipping
from asyncloader.datasets._io.file import named
from asyncloader.datasets._protocol import BlockDataset
from asyncloader.errors import DataError

if TYPE_CHECKING:
    from asyncloader.datasets._formats.tables.table_format import TableFormat


class RecordDataset(BlockDataset):
    """Samples that are dicts, from the blocks of Arrow columns of a `TableFormat`."""

    _al_copies = False  # `read_rows` makes the copies.

    def __init__(self, source: "TableFormat", fill_null: Any) -> None:
        from asyncloader.datasets._formats.tables.records import Records

        self._al_records = records = Records(source, fill_null)
        self._al_nested = [converter for converter in records.converters if converter.is_nested]
        self._al_collates = not self._al_nested
        super().__init__(source.sizes, records.fields, files=source.files, nbytes=records.nbytes)

    def read_block(self, block: int, out: Any) -> None:
        self._al_records.decode(block, out)

    def read_rows(self, indices: Array, out: Any) -> None:
        records, skips = self._al_records, skipping.get()
        if skips:
            # With its gaps left out, a column keeps its stored dtype, and `out` may have that.
            widened = [c for c in records.converters if c.is_widened and c.field]
            floats = {c.name: np.empty(out[c.name].shape) for c in widened}
            self._al_convert(indices, out | floats, refuse_gaps=True)
            for name, values in floats.items():
                out[name][...] = values
        else:
            self._al_convert(indices, out, refuse_gaps=False)
        for converter in self._al_nested:
            try:
                converter.to_python(out[converter.name], as_stored=skips)
            except (OverflowError, ValueError) as error:  # A date may lie beyond the year 9999.
                raise DataError(
                    f"Column {converter.name!r} has a value that Python cannot hold: "
                    f"{str(error)[:300]!r}. Leave it out with columns=."
                ) from None

    def _al_convert(self, indices: Array, out: Any, *, refuse_gaps: bool) -> None:
        records = self._al_records
        if records.source.in_place:
            records.take(indices, out, refuse_gaps)
            return
        super().read_rows(indices, out)
        if refuse_gaps:
            records.refuse_gaps(indices)

    def release(self) -> None:
        super().release()
        self._al_records.source.release()

    def _al_leaves(self) -> list[Field]:
        return self._al_records.stored_fields if skipping.get() else self._al_fields.leaves

    def locate(self, index: int) -> str:
        return self._al_records.path(index)

    def _al_batched(self, rows: Array) -> Any:
        return rows.tolist() if rows.dtype.kind == "O" else rows  # Dates stay in arrays.

    _al_split = _al_batched

    def _al_details(self) -> list[str]:
        source = self._al_records.source
        return [
            f"{{{', '.join(map(repr, self._al_records.converters))}}}",
            named(list(dict.fromkeys(source.paths))),
            f"{len(source.sizes)} blocks",
        ]
