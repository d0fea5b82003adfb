"""Parquet, CSV and JSON Lines files as datasets. pyarrow is imported when one is made."""

import dataclasses
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from asyncloader._util import checks, filenames
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import require
from asyncloader._util.layout import Field
from asyncloader._util.skipping import skipping
from asyncloader.datasets._formats.tables import search
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.opening import empty_error
from asyncloader.datasets._protocol import BlockDataset
from asyncloader.errors import DataError, OptionError, OptionTypeError

if TYPE_CHECKING:
    from asyncloader.datasets._formats.tables.records import TableFormat


class _RecordDataset(BlockDataset):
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
            super().read_rows(indices, out | floats)
            records.refuse_gaps(indices)
            for name, values in floats.items():
                out[name][...] = values
        else:
            super().read_rows(indices, out)
        for converter in self._al_nested:
            try:
                converter.to_python(out[converter.name], as_stored=skips)
            except (OverflowError, ValueError) as error:  # A date may lie beyond the year 9999.
                raise DataError(
                    f"Column {converter.name!r} has a value that Python cannot hold: "
                    f"{str(error)[:300]!r}. Leave it out with columns=."
                ) from None

    def _al_leaves(self) -> list[Field]:
        return self._al_records.stored_fields if skipping.get() else self._al_fields.leaves

    def locate(self, index: int) -> str:
        return self._al_records.path(index)

    def _al_batched(self, rows: Array) -> Any:
        return rows.tolist() if rows.dtype.kind == "O" else rows  # Dates stay in arrays.

    _al_split = _al_batched

    def _al_details(self) -> list[str]:
        source = self._al_records.source
        files = list(dict.fromkeys(source.paths))
        return [
            f"{{{', '.join(map(repr, self._al_records.converters))}}}",
            repr(files[0]) if len(files) == 1 else f"{len(files)} files",
            f"{len(source.sizes)} blocks",
        ]


class ParquetDataset(_RecordDataset):
    """The rows of Parquet files, as dicts. Only `columns` are read, a row group at a time.

    `paths` may name a folder, in which folders such as `label=cat` become columns. A missing number
    is NaN, with a warning, unless `fill_null` gives a value for it: one for all numeric columns, or
    a dict by column. The other options are for URLs.
    """

    def __init__(
        self,
        paths: filenames.Paths,
        columns: Iterable[str] | None = None,
        *,
        fill_null: float | Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        _require_pyarrow(self)
        from asyncloader.datasets._formats.tables.parquet import RowGroups
        from asyncloader.datasets._formats.tables.partitions import with_partitions

        chosen = _names("columns", columns)
        found = search.find(
            paths,
            search.PARQUET,
            storage_options=storage_options,
            cache=cache,
            cache_bytes=cache_bytes,
        )
        if found.empty:
            raise empty_error(found.empty[0])
        source = with_partitions(lambda files, names, _: RowGroups(files, names), found, chosen, {})
        super().__init__(source, fill_null)


class CSVDataset(_RecordDataset):
    """The rows of CSV files, as dicts. The files are read once here, to settle the types.

    `types` states a column's type: `str` or a numeric dtype. Text stays text; an empty cell or NA
    among numbers is a null, and so is any of `null_values`. Where a file can be read in two ways,
    a message names the option that decides. See `ParquetDataset` for `fill_null` and for URLs.
    """

    def __init__(
        self,
        paths: filenames.Paths,
        columns: Iterable[str] | None = None,
        *,
        types: Mapping[str, Any] | None = None,
        fill_null: float | Mapping[str, Any] | None = None,
        null_values: Iterable[str] = (),
        encoding: str = "utf-8",
        separator: str | None = None,
        quoted: bool | None = None,
        skip_lines: int = 0,
        names: Iterable[str] | None = None,
        decimal: Literal[".", ","] | None = None,
        date_format: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        _require_pyarrow(self)
        from asyncloader.datasets._formats.tables.arrow import stated_types
        from asyncloader.datasets._formats.tables.cells import CellOptions
        from asyncloader.datasets._formats.tables.csv import CSVBlocks
        from asyncloader.datasets._formats.tables.csv_syntax import Layout
        from asyncloader.datasets._formats.tables.lines import TextFiles
        from asyncloader.datasets._formats.tables.partitions import with_partitions

        layout = Layout(
            separator,
            None if quoted is None else checks.flag("quoted", quoted),
            checks.integer("skip_lines", skip_lines),
            _names("names", names),
        )
        options = CellOptions(_strings("null_values", null_values), decimal, date_format)
        chosen, stated = _names("columns", columns), stated_types(types)
        found = search.find(
            paths, search.CSV, storage_options=storage_options, cache=cache, cache_bytes=cache_bytes
        )

        def blocks(files: list[File], chosen: list[str] | None, stated: Any) -> CSVBlocks:
            return CSVBlocks(TextFiles(files, encoding), chosen, stated, layout, options)

        super().__init__(with_partitions(blocks, found, chosen, stated), fill_null)


class JSONLDataset(_RecordDataset):
    """The objects of JSON Lines files or JSON arrays, as dicts.

    The files are read once here, to settle the types. `types` states the dtype of a key's numbers,
    also inside lists. Nested and mixed values are those of `json.loads`. A missing key is a null;
    see `ParquetDataset` for `fill_null` and for URLs.
    """

    def __init__(
        self,
        paths: filenames.Paths,
        columns: Iterable[str] | None = None,
        *,
        types: Mapping[str, Any] | None = None,
        fill_null: float | Mapping[str, Any] | None = None,
        encoding: str = "utf-8",
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        _require_pyarrow(self)
        from asyncloader.datasets._formats.tables.arrow import stated_types
        from asyncloader.datasets._formats.tables.json_files import JSONFiles
        from asyncloader.datasets._formats.tables.jsonl import JSONLBlocks
        from asyncloader.datasets._formats.tables.partitions import with_partitions

        chosen, stated = _names("columns", columns), stated_types(types)
        found = search.find(
            paths,
            search.JSON,
            storage_options=storage_options,
            cache=cache,
            cache_bytes=cache_bytes,
        )

        def blocks(files: list[File], chosen: list[str] | None, stated: Any) -> JSONLBlocks:
            self._al_source = JSONLBlocks(JSONFiles(files, encoding), chosen, stated)
            return self._al_source

        super().__init__(with_partitions(blocks, found, chosen, stated), fill_null)

    def _al_readers(self, plain: bool) -> Any:
        readers = super()._al_readers(plain)
        if self._al_nested and not self._al_source.is_uniform:
            return dataclasses.replace(readers, get_batch=self._al_stacked, optional_keys=True)
        return readers

    def _al_stacked(self, indices: Array) -> Any:
        batch = self._al_batch(indices)
        for name in (converter.name for converter in self._al_nested):
            batch[name] = self._al_source.stack(name, batch[name])
        return batch


def _require_pyarrow(dataset: object) -> None:
    require("pyarrow", purpose=type(dataset).__name__, install="pyarrow")


def _strings(option: str, given: Any) -> list[str]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        values = list(given)
        if all(isinstance(value, str) for value in values):
            return sorted(values) if isinstance(given, Set) else values
    raise OptionTypeError(f"{option} must be a list of strings, not {given!r}.")


def _names(option: str, given: Any) -> list[str] | None:
    if given is None:
        return None
    names = _strings(option, given)
    if not names or len(set(names)) < len(names):
        raise OptionError(f"{option} must hold at least one name, and each once, not {names!r}.")
    return names
