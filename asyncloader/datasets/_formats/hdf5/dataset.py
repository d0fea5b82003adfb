"""Rows of the datasets in HDF5 files."""

import itertools
from collections.abc import Mapping, Sequence
from threading import Thread
from typing import Any

from asyncloader._util import filenames
from asyncloader._util.columns import Column
from asyncloader._util.dtypes import Array
from asyncloader._util.progress import Progress
from asyncloader.datasets._formats.hdf5.search import LinkResolver, default_keys
from asyncloader.datasets._formats.hdf5.table import KeyColumn, KeyTable
from asyncloader.datasets._formats.keys import key_names
from asyncloader.datasets._formats.rows import check_joinable
from asyncloader.datasets._io.file import named
from asyncloader.datasets._protocol import RowDataset
from asyncloader.errors import DataError


class HDF5Dataset(RowDataset):
    """The rows of HDF5 datasets, one file after another. They may be larger than memory.

    `keys` are paths inside the files: one gives arrays, a list tuples, and a dict
    `{name: key}` dicts. Without them, the first file's only dataset is read, or a dict of all its
    datasets if they have one length. A compound type gives a dict of its members.

    Compressed chunks are decoded whole, so shuffle those with `shuffle="blocks"`. `repr` says how
    the data is read. The other options are for URLs, as in `open_files`.
    """

    def __init__(
        self,
        paths: filenames.Paths,
        keys: str | Sequence[str] | Mapping[Any, str] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        if keys is not None:
            key_names(keys)
        resolver = LinkResolver(
            paths, storage_options=storage_options, cache=cache, cache_bytes=cache_bytes
        )
        try:
            names, structure = key_names(default_keys(resolver.given[0]) if keys is None else keys)
            by_file = []
            with Progress("Opening", len(resolver.given)) as bar:
                for file in bar.each(resolver.given, lambda file: file.path):
                    by_file.append([resolver.parts(file, name) for name in names])
                    _check_lengths(file.path, names, by_file[-1])
                    file.close()
        finally:
            resolver.close()
        columns = []
        for name, shards in zip(names, zip(*by_file, strict=True), strict=True):
            pairs = zip(resolver.given, shards, strict=True)
            check_joinable(f"Rows of {name!r}", [(f.path, parts[0].field) for f, parts in pairs])
            columns.append(KeyColumn([part for parts in shards for part in parts]))
        self._al_table = KeyTable(columns)
        self._al_h5_files = resolver.files
        lengths = (sum(part.length for part in found[0]) for found in by_file)
        self._al_file_starts = list(itertools.accumulate(lengths, initial=0))
        self._al_summary = [
            repr(structure.build(column.schema for column in columns)),
            named([file.path for file in resolver.given]),
            " and ".join(sorted({how for column in columns for how in column.methods})),
        ]
        chunked = self._al_table.chunked
        super().__init__(
            columns[0].length,
            structure.build(column.tree for column in columns),
            blocks=None if chunked is None else chunked.blocks,
        )

    def read_rows(self, indices: Array, out: Any) -> None:
        self._al_table.read_into(indices, self._al_fields.flatten(out))

    def locate(self, index: int) -> str | None:
        return self._al_table.keys[0].locate(index)

    def release(self) -> None:
        if self._al_table.chunked is not None:
            self._al_table.chunked.release()
        for file in self._al_h5_files:
            file.release()

    def _al_release(self) -> list[Thread]:
        self.release()
        return [thread for file in self._al_h5_files for thread in file.closing()]

    def _al_split(self, rows: Array) -> Any:
        return rows.tolist() if rows.dtype.kind == "V" else super()._al_split(rows)

    def _al_details(self) -> list[str]:
        return self._al_summary


def _check_lengths(path: str, names: list[str], found: list[list[Column]]) -> None:
    lengths = [sum(part.length for part in parts) for parts in found]
    for name, length in zip(names, lengths, strict=True):
        if length != lengths[0]:
            raise DataError(
                f"In {path!r}, {names[0]!r} has {lengths[0]} rows but {name!r} has {length}. "
                "Choose keys of one length."
            )
