"""Samples that are dicts, from blocks of Arrow columns."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from threading import Thread
from typing import Any

import numpy as np
import pyarrow as pa

from asyncloader._util.dtypes import Array
from asyncloader.datasets._blocks._cache import BlockCache
from asyncloader.datasets._blocks._packing import PackedScalars
from asyncloader.datasets._formats.tables.arrow import Converter, NullFound
from asyncloader.datasets._readers import Readers
from asyncloader.errors import DataError, OptionError

_OBJECT_BYTES = 64  # what Python adds to each text or array


class TableFormat(ABC):
    """Files of one format, cut into blocks, none of them empty. It pickles."""

    def __init__(self) -> None:
        self.types: dict[str, Any] = {}  # the Arrow type of each chosen column
        self.sizes: list[int] = []  # the rows of each block
        self.paths: list[str] = []  # the file of each block
        self.object_bytes = 0  # of all text and lists once decoded, roughly
        self.first_nulls: dict[str, tuple[int, int]] = {}  # (block, row), where already known

    @abstractmethod
    def read(self, block: int) -> list[Any]:
        """A chunked array for each of `types`. Thread-safe."""

    @abstractmethod
    def place(self, block: int, row: int) -> str:
        """Where a block's row is, for messages."""

    @abstractmethod
    def release(self) -> None:
        """Let go of open files."""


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


class _Decoder:
    """The cache's `load`. It has no reference to the cache, which would make a cycle."""

    def __init__(self, storage: TableFormat, converters: list[Converter], bounds: Array) -> None:
        self._storage, self._converters, self._bounds = storage, converters, bounds
        self.packing = PackedScalars([converter.field for converter in converters])

    def __call__(self, blocks: list[int], outs: list[list[Array]]) -> None:
        for block, arrays in zip(blocks, outs, strict=True):
            try:
                self._decode(block, self.packing.views(arrays))
            except (pa.ArrowException, UnicodeDecodeError) as error:
                raise DataError(
                    f"{self._storage.paths[block]!r} is damaged or cannot be decoded in "
                    f"{self._samples(block)}: {str(error)[:300]!r}."
                ) from None
            except DataError as error:
                error.add_note(f"This concerns {self._samples(block)}.")
                raise

    def _samples(self, block: int) -> str:
        return f"the block of samples {self._bounds[block]} to {self._bounds[block + 1] - 1}"

    def _decode(self, block: int, outs: list[Array]) -> None:
        columns, rows = self._storage.read(block), self._storage.sizes[block]
        if any(len(column) != rows for column in columns):
            raise pa.ArrowInvalid(f"a column does not have {rows} rows")
        for tile in self.packing.tiles(rows):
            for converter, column, out in zip(self._converters, columns, outs, strict=True):
                try:
                    converter.write(column[tile], out[tile])
                except NullFound as found:
                    raise self.null_error(
                        converter.name, block, tile.start + found.args[0]
                    ) from None

    def null_error(self, name: str, block: int, row: int) -> DataError:
        return DataError(
            f"Column {name!r} lacks a number in {self._storage.place(block, row)} (sample "
            f"{self._bounds[block] + row}). Say what stands for a null with "
            f"fill_null={{{name!r}: value}}, or leave the column out with columns=."
        )


class Records:
    """The readers of a `TableFormat`, through a bounded cache of its blocks."""

    def __init__(self, storage: TableFormat, fill_null: Any) -> None:
        self._storage, self._names = storage, list(storage.types)
        if isinstance(fill_null, Mapping):
            check_known("fill_null", fill_null, self._names)
        self._converters = [Converter(*column, fill_null) for column in storage.types.items()]
        self._bounds = np.cumsum([0, *storage.sizes], dtype=np.int64)
        self.length = int(self._bounds[-1])
        decoder = _Decoder(storage, self._converters, self._bounds)
        for converter in self._converters:
            if converter.refuses_nulls and converter.name in storage.first_nulls:
                raise decoder.null_error(converter.name, *storage.first_nulls[converter.name])
        fields = [converter.field for converter in self._converters]
        row_bytes = sum(_OBJECT_BYTES if field is None else field.nbytes for field in fields)
        nbytes = self.length * row_bytes + (storage.object_bytes if None in fields else 0)
        self._packing = decoder.packing
        self._cache = BlockCache(self._bounds, self._packing.stored, decoder, nbytes=nbytes)

    def readers(self) -> Readers:
        numeric = all(converter.is_numeric for converter in self._converters)
        # What a batch of lists and dicts looks like is for the loader's collate step to say.
        collates = not any(converter.is_nested for converter in self._converters)
        return Readers(
            read_into=self._read_into if numeric else None,
            schema={c.name: c.field for c in self._converters} if numeric else None,
            get_batch=self.batch if collates else None,
            get_items=self._rows,
            rowwise=numeric,
            blocks=self._cache.blocks,
            locate=self._locate,
            release=self._release,
        )

    def details(self) -> list[str]:
        files = list(dict.fromkeys(self._storage.paths))
        return [
            f"{{{', '.join(map(repr, self._converters))}}}",
            repr(files[0]) if len(files) == 1 else f"{len(files)} files",
            f"{len(self._storage.sizes)} blocks",
        ]

    def _read_into(self, indices: Array, out: Any) -> None:
        self._packing.read_into(self._cache, indices, [out[name] for name in self._names])

    def batch(self, indices: Array) -> dict[str, Any]:
        count = len(indices)
        outs = [
            np.empty(count, object) if f is None else np.empty((count, *f.shape), f.dtype)
            for f in (converter.field for converter in self._converters)
        ]
        self._packing.read_into(self._cache, indices, outs)
        return {c.name: c.values(out) for c, out in zip(self._converters, outs, strict=True)}

    def _rows(self, indices: list[int]) -> list[dict[str, Any]]:
        columns = self.batch(np.array(indices, np.int64)).values()
        return [dict(zip(self._names, row, strict=True)) for row in zip(*columns, strict=True)]

    def _locate(self, index: int) -> str:
        return self._storage.paths[int(self._bounds.searchsorted(index, "right")) - 1]

    def _release(self) -> list[Thread]:
        self._cache.release()
        self._storage.release()
        return []
