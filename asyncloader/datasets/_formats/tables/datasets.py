"""Parquet, Arrow, CSV and JSON Lines files as datasets. pyarrow is imported when one is made."""

import dataclasses
from collections.abc import Iterable, Mapping, Set
from typing import Any, Literal

from asyncloader._util import checks, filenames, forks
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import require, warn
from asyncloader.datasets._formats.tables import saved_folders, search
from asyncloader.datasets._formats.tables.record_dataset import RecordDataset
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.opening import empty_error
from asyncloader.errors import OptionError, OptionTypeError

_MANY_SHARDS, _MANY_BYTES = 8, 128 << 20  # Unpacking this much takes seconds, and much room.


class ParquetDataset(RecordDataset):
    """The rows of Parquet files, as dicts. Only `columns` are read, a row group at a time.

    `paths` may name a folder, in which folders such as `label=cat` become columns. A missing number
    is NaN, with a warning, unless `fill_null` gives a value for it: one for all numeric columns, or
    a dict by column. `filters` keeps the rows that pass, in the notation of pyarrow's
    `read_table`. The other options are for URLs.
    """

    _al_filters: tuple[str, ...] = ()  # With `filters`, it holds a digest of which rows passed.

    def __init__(
        self,
        paths: filenames.Paths,
        columns: Iterable[str] | None = None,
        *,
        filters: Any = None,
        fill_null: float | Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        _require_pyarrow(self)
        from asyncloader.datasets._formats.tables.parquet import RowGroups
        from asyncloader.datasets._formats.tables.partitions import with_partitions

        chosen = column_names("columns", columns)
        found = search.find(paths, search.PARQUET, storage_options, cache, cache_bytes)
        if found.empty:
            raise empty_error(found.empty[0])
        source = with_partitions(lambda files, names, _: RowGroups(files, names), found, chosen, {})
        if filters is not None:
            from asyncloader.datasets._formats.tables.filters import keep_passing

            self._al_filters = (keep_passing(filters, source, found),)
        super().__init__(source, fill_null)

    def _al_readers(self, plain: bool) -> Any:
        return dataclasses.replace(super()._al_readers(plain), filters=self._al_filters)


class ArrowDataset(RecordDataset):
    """The rows of Arrow IPC files and streams, and of Feather files, as dicts.

    `paths` may also name a folder from Hugging Face's `save_to_disk`, in which `split` chooses one
    dataset of several. Local, uncompressed files are memory-mapped, and their rows are read in
    place. Values, folders, `fill_null` and URLs are as in `ParquetDataset`.
    """

    def __init__(
        self,
        paths: filenames.Paths,
        columns: Iterable[str] | None = None,
        *,
        split: str | None = None,
        fill_null: float | Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        _require_pyarrow(self)
        from asyncloader.datasets._formats.tables.ipc import RecordBatches
        from asyncloader.datasets._formats.tables.partitions import with_partitions

        chosen = column_names("columns", columns)
        found = saved_folders.find(
            paths, split, storage_options=storage_options, cache=cache, cache_bytes=cache_bytes
        )
        if found.empty:
            raise empty_error(found.empty[0])

        def blocks(files: list[File], chosen: list[str] | None, _: Any) -> RecordBatches:
            self._al_source = RecordBatches(files, chosen)
            return self._al_source

        super().__init__(with_partitions(blocks, found, chosen, {}), fill_null)

    @property
    def lengths(self) -> Array:
        """The length of each row's `input_ids`, read on first use. Only such a table has it."""
        if "input_ids" not in self._al_fields.tree or not self._al_source.has_lists("input_ids"):
            raise AttributeError("This ArrowDataset has no lengths: it has no lists in input_ids.")
        lengths: Array = self._al_lengths
        return lengths

    @forks.cached_property
    def _al_lengths(self) -> Array:
        lengths = self._al_source.lengths("input_ids")
        lengths.flags.writeable = False
        return lengths

    def __getstate__(self) -> dict[str, Any]:
        return {k: value for k, value in super().__getstate__().items() if k != "_al_lengths"}


class CSVDataset(RecordDataset):
    """The rows of CSV files, as dicts. The files are read once here, to settle the types.

    Args:
        paths: A path, a folder, a URL, a pattern, or a list of them.
        columns: The columns to read, in this order.
        types: The types of some columns, as in `{"zip": str, "x": "float32"}`. A type is `str`,
            `bool`, an integer dtype, float32 or float64.
        fill_null: What replaces a missing value, as in `ParquetDataset`.
        null_values: More markers of missing values, such as `"?"`. These count in text too.
        encoding: Any of Python's encodings. It is never guessed.
        separator: The character between cells. By default it is detected.
        quoted: Whether `"` encloses cells, or is an ordinary character. By default it is detected.
        skip_lines: The number of lines above the header.
        names: The column names of a file without a header. Add `skip_lines=1` to replace a header.
        decimal: The decimal mark, which decides what `1,234` means.
        date_format: A `strptime` format, which decides what `01/02/2024` means.
        storage_options: For URLs, as in `open_files`.
        cache: A local folder that keeps what was fetched.
        cache_bytes: The cap on the size of that folder.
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
            column_names("names", names),
        )
        options = CellOptions(_strings("null_values", null_values), decimal, date_format)
        chosen, stated = column_names("columns", columns), stated_types(types)
        found = search.find(paths, search.CSV, storage_options, cache, cache_bytes)

        def blocks(files: list[File], chosen: list[str] | None, stated: Any) -> CSVBlocks:
            return CSVBlocks(TextFiles(files, encoding), chosen, stated, layout, options)

        super().__init__(with_partitions(blocks, found, chosen, stated), fill_null)


class JSONLDataset(RecordDataset):
    """The objects of JSON Lines files or JSON arrays, as dicts. A missing key is a null.

    `types` states the dtype of a key's numbers, also inside lists, such as `"uint64"` for hashes.
    The other options are those of `CSVDataset`.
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

        chosen, stated = column_names("columns", columns), stated_types(types)
        found = search.find(paths, search.JSON, storage_options, cache, cache_bytes)
        _suggest_stream(found.files)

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


def _suggest_stream(files: list[File]) -> None:
    packed = [file.size for file in files if filenames.COMPRESSED.search(file.path)]
    if len(packed) >= _MANY_SHARDS and sum(packed) >= _MANY_BYTES:
        warn(
            f"JSONLDataset is about to unpack {len(packed):,} compressed files of "
            f"{sum(packed) >> 20:,} MiB into a temporary file. JSONLStream reads JSON Lines as it "
            "goes: ask for it with open(path, stream=True), or with --stream on the command line."
        )


def _require_pyarrow(dataset: object) -> None:
    require("pyarrow", purpose=type(dataset).__name__, install="pyarrow")


def _strings(option: str, given: Any) -> list[str]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        values = list(given)
        if all(isinstance(value, str) for value in values):
            return sorted(values) if isinstance(given, Set) else values
    raise OptionTypeError(f"{option} must be a list of strings, not {given!r}.")


def column_names(option: str, given: Any) -> list[str] | None:
    if given is None:
        return None
    names = _strings(option, given)
    if not names or len(set(names)) < len(names):
        raise OptionError(f"{option} must hold at least one name, and each once, not {names!r}.")
    return names
