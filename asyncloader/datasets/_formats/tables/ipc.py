"""The record batches of Arrow IPC files and streams, as the blocks of one table."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats.rows import map_files
from asyncloader.datasets._formats.spool import DecompressedFile, Spool
from asyncloader.datasets._formats.tables import arrow
from asyncloader.datasets._formats.tables.ipc_file import IPCFile
from asyncloader.datasets._formats.tables.names import all_columns
from asyncloader.datasets._formats.tables.table_format import TableFormat
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError

_COMPRESSION = 3  # Metadata does not say how large a compressed batch becomes, so this is assumed.


class RecordBatches(TableFormat):
    def __init__(self, files: list[File], columns: list[str] | None) -> None:
        super().__init__(files)
        spool, codecs = Spool(), map_files(lambda file: file._codec, files)
        pairs = zip(files, codecs, strict=True)
        plain = [DecompressedFile(file, spool) if codec else file for file, codec in pairs]
        self._parts = parts = map_files(IPCFile, plain)
        self._batches: list[tuple[IPCFile, int]] = []
        known = all_columns([part.spellings for part in parts])
        for part in parts:
            part.choose(columns or known)
            self._batches += [(part, number) for number in range(len(part.batches))]
            self.sizes += [batch.rows for batch in part.batches]
            self.paths += [part.file.path] * len(part.batches)
            for name, kind in part.types.items():
                self.merge_type(name, kind, part.file.path)
            self.object_bytes += part.file.size * (_COMPRESSION if part.is_compressed else 1)
        self.order_types(columns or known, known)
        self.in_place = all(part.is_mapped for part in parts)

    def release(self) -> None:
        for part in self._parts:
            part.release()

    def find_nulls(self, names: list[str]) -> list[str]:
        def lacks(part: IPCFile, name: str) -> bool:
            if name not in part.types or pa.types.is_null(part.types[name]):
                return not arrow.is_list(arrow.plain(self.types[name]))
            return name in part.lacking

        return [name for name in names if any(p.batches and lacks(p, name) for p in self._parts)]

    def read(self, block: int) -> list[Any]:
        part, number = self._batches[block]
        return list(map(part.read(number, list(part.types)).get, self.types))

    def take(self, parts: list[tuple[int, Array]]) -> list[Any]:
        part = self._batches[parts[0][0]][0]  # If its path is listed twice, either part will do.
        own = [(self._batches[block][1], rows) for block, rows in parts]
        return list(map(part.take(own).get, self.types))

    def has_lists(self, name: str) -> bool:
        kind = arrow.plain(self.types.get(name, pa.null()))
        return arrow.is_list(kind) or bool(pa.types.is_fixed_size_list(kind))

    def lengths(self, name: str) -> Array:
        """The length of each list in a column. A null counts as empty."""

        def of_block(block: int) -> Array:
            part, number = self._batches[block]
            if name not in part.types or pa.types.is_null(part.types[name]):
                return np.zeros(self.sizes[block], np.int64)
            try:
                if part.is_mapped:
                    column = part.take([(number, slice(None))])[name]
                else:
                    column = part.read(number, [name])[name]
                column = column.cast(getattr(column.type, "storage_type", column.type))
                return np.array(pc.list_value_length(column).fill_null(0), np.int64)
            except pa.ArrowException as error:
                raise DataError(
                    f"{part.file.path!r} is damaged or cannot be decoded in its batch {number}: "
                    f"{str(error)[:300]!r}."
                ) from None

        pieces = self.map(of_block, range(len(self.sizes)))
        return np.concatenate([np.empty(0, np.int64), *pieces])

    def place(self, block: int, row: int) -> str:
        part, number = self._batches[block]
        before = sum(batch.rows for batch in part.batches[:number])
        return f"row {before + row} of {part.file.path!r}"
