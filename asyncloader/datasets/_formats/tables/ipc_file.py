"""One Arrow IPC file or stream. pyarrow decodes each batch as a short stream of its own."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from asyncloader.datasets._formats.spool import check_unchanged, is_on_disk
from asyncloader.datasets._formats.tables import arrow, ipc_messages
from asyncloader.datasets._formats.tables.ipc_messages import Message
from asyncloader.datasets._formats.tables.names import find_fields
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError


class Batch(NamedTuple):
    rows: int
    span: tuple[int, int]  # This is the start and the size of its message.
    dictionaries: tuple[tuple[int, int], ...]  # These are the spans of those that it needs.


class IPCFile:
    """It is made from the metadata alone. `choose` must be called before the other methods."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._schema_message, self._messages = ipc_messages.read_messages(file)
        with self._reporting_damage():
            self._schema = pa.ipc.open_stream(self._schema_message).schema.remove_metadata()
            self.spellings: list[str] = self._schema.names
        if not self.spellings:
            raise DataError(f"{file.path!r} has no columns.")
        self.is_compressed = any(message.is_compressed for message in self._messages)
        self.is_mapped = is_on_disk(file) and not self.is_compressed
        self.release()

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DataError(
                f"{self.file.path!r} has an Arrow schema that cannot be read: {str(error)[:300]!r}."
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_map": None, "_checked": {}, "_schema": None}

    def release(self) -> None:
        self._map: Any = None
        self._checked: dict[int, Any] = {}  # It holds views of the map, which are valid.
        self.file.release()

    def choose(self, names: list[str]) -> None:
        """Index the batches, for those of the columns that the file has."""
        self._fields = find_fields(names, self._schema, self.file.path)
        self.types = {name: self._schema[field].type for name, field in self._fields.items()}
        with self._reporting_damage():  # This decodes the names within each type.
            kinds = {name: arrow.plain(kind) for name, kind in self.types.items()}
        self._has_dictionaries = any(m.kind == ipc_messages.DICTIONARY for m in self._messages)
        firsts = [0]  # Each column's arrays start at one of these nodes.
        for field in self._schema:
            firsts.append(firsts[-1] + _arrays(field.type))
        # A null in place of a list is no missing number.
        numbers = {
            name: range(firsts[n] + arrow.is_list(kinds[name]), firsts[n + 1])
            for name, n in self._fields.items()
            if arrow.number_type(kinds[name])
        }
        self.batches: list[Batch] = []
        self.lacking: set[str] = set()  # These columns of numbers have nulls.
        dictionaries: list[Message] = []
        spans: tuple[tuple[int, int], ...] = ()
        for message in vars(self).pop("_messages"):
            if (nodes := message.nodes) is None:
                if not message.is_delta:
                    dictionaries = [m for m in dictionaries if m.dictionary != message.dictionary]
                dictionaries = sorted([*dictionaries, message], key=lambda m: m.is_delta)
                spans = tuple((m.start, m.size) for m in dictionaries)
                continue
            lengths = {nodes[n][0] for n in firsts[:-1]} if len(nodes) == firsts[-1] else None
            if lengths != {message.rows} or message.rows < 0:
                raise DataError(
                    f"{self.file.path!r} is damaged: the batch at byte {message.start} does not "
                    f"have {message.rows} rows in each column."
                )
            if message.rows:
                self.batches.append(Batch(message.rows, (message.start, message.size), spans))
                self.lacking |= {k for k, own in numbers.items() if any(nodes[n][1] for n in own)}

    def read(self, number: int, names: list[str]) -> dict[str, Any]:
        """These columns of a batch, in memory of their own."""
        batch = self.batches[number]
        pieces = self.file.read_ranges(*zip(*batch.dictionaries, batch.span, strict=True))
        table = pa.Table.from_batches([self._decode(pieces, names)])
        return self._named(table, names)

    def take(self, parts: list[tuple[int, Any]]) -> dict[str, Any]:
        """The chosen columns of some rows of some batches, from the memory map.

        Rows are an array or a slice. The result may be a view, so convert it at once.
        """
        check_unchanged(self.file)  # Touching a page that the file has lost would be fatal.
        pieces = [piece for n, rows in parts for piece in _rows(self._mapped(n), rows)]
        table = pa.Table.from_batches(pieces)
        table = table if self._has_dictionaries else table.combine_chunks()
        check_unchanged(self.file)
        return self._named(table, list(self._fields))

    def _mapped(self, number: int) -> Any:
        if (found := self._checked.get(number)) is None:
            if (memory := self._map) is None:
                with pa.memory_map(os.fsencode(self.file.path)) as source:
                    memory = source.read_buffer()
                check_unchanged(self.file)
                self._map = memory
            batch = self.batches[number]
            pieces = [memory.slice(*span) for span in (*batch.dictionaries, batch.span)]
            found = self._checked[number] = self._decode(pieces, list(self._fields))
        return found

    def _included(self, names: list[str]) -> list[int]:
        return sorted({self._fields[name] for name in names}) or [0]  # Empty would mean all.

    def _decode(self, pieces: list[Any], names: list[str]) -> Any:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=self._included(names))
        try:
            stream = _Joined([self._schema_message, *pieces])
            batch = pa.ipc.open_stream(stream, options=options).read_next_batch()
        except (OSError, StopIteration) as error:  # It reads only memory, so this is damage.
            raise pa.ArrowInvalid(str(error)) from None
        batch.validate(full=True)  # pyarrow trusts offsets and lengths, and would crash on them.
        return batch

    def _named(self, table: Any, names: list[str]) -> dict[str, Any]:
        places = {field: place for place, field in enumerate(self._included(names))}
        return {name: table.column(places[self._fields[name]]) for name in names}


def _rows(batch: Any, rows: Any) -> list[Any]:
    if isinstance(rows, slice):
        return [batch[rows]]
    if len(rows) > 4:
        try:
            return [batch.take(rows)]
        except pa.ArrowNotImplementedError:  # Views of strings and run-end encoding lack it.
            pass
    return [batch.slice(row, 1) for row in rows.tolist()]


def _arrays(kind: Any) -> int:
    """How many arrays a column of this type is stored as."""
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    return 1 + sum(_arrays(kind.field(n).type) for n in range(kind.num_fields))


class _Joined(io.RawIOBase):
    """Whole messages as one stream, without copying them. No read spans two."""

    def __init__(self, pieces: list[Any]) -> None:
        self._pieces = [memoryview(piece) for piece in reversed(pieces)]

    def readable(self) -> bool:
        return True

    def read_buffer(self, size: int) -> memoryview:
        if not self._pieces or not size:
            return memoryview(b"")
        piece = self._pieces.pop()
        if size < len(piece):
            self._pieces.append(piece[size:])
        return piece[:size]

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(size))
