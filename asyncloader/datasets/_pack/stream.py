"""A `Pack` over a stream. Each partition packs its own documents, and has a cursor of its own."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncloader._util import checks
from asyncloader._util.dtypes import Array
from asyncloader._util.permutation import MAX_SIZE, WINDOWS, Permutation
from asyncloader.datasets._pack.documents import Document, parse
from asyncloader.datasets._pack.layouts import BestFit, Split
from asyncloader.datasets._pack.rows import Packing, Rows
from asyncloader.datasets._streams.base import Partition, PartitionedStream, PartitionReader, walk
from asyncloader.datasets._streams.mixed import MixedStream
from asyncloader.errors import DataError, OptionError

_AT_ONCE = 32  # "split" takes this many documents at a time. The rows do not depend on it.
_MAX_EMPTY = 100_000  # documents in a row, after which an endless stream is given up


class PackedStream(PartitionedStream):
    """What `Pack` gives for a stream."""

    def __init__(self, documents: PartitionedStream, options: Packing, length: Any) -> None:
        if length is None and documents.length is not None:
            raise OptionError(
                f"The stream's length={documents.length} counts documents, but an epoch of a Pack "
                "is counted in rows. Pass length= to Pack."
            )
        if any(isinstance(s, MixedStream) and len(s._schedule.stages) > 1 for s in walk(documents)):
            raise OptionError(
                "Pack cannot be applied to a Mix whose weights change, because their positions "
                "count rows. Pack each stream and mix the Packs, whose weights count tokens."
            )
        if length is not None:
            length = checks.integer("length", length, minimum=1, maximum=MAX_SIZE)
        self._given, self._options = documents, options
        self._documents = documents.map(_Parse())
        self.partitions, self.length = documents.partitions, length

    def __repr__(self) -> str:
        options = self._options
        return f"Pack({options.seq_len} tokens, {options.strategy}, of {self._given!r})"

    def _open(self, partition: Partition, cursor: Any) -> PartitionReader:
        inner, *place = (None,) if cursor is None else cursor
        source = _Source(self._documents._open(partition, inner), partition)
        kind = _SplitReader if self._options.strategy == "split" else _BestFitReader
        return kind(source, self._options, *place)

    def _identity(self) -> dict[str, Any]:
        return {"packing": self._options.identity(), "sources": [self._documents._identity()]}

    def _sources(self) -> Sequence[PartitionedStream]:
        return (self._documents,)


class _Window(NamedTuple):
    """Documents that were taken together."""

    cursor: Any  # of the source, before them
    documents: list[Document]
    lengths: Array


class _Source:
    """The documents of one partition."""

    def __init__(self, reader: PartitionReader, partition: Partition) -> None:
        self.partition, self.cursor = partition, reader.cursor
        self._reader = reader
        self._empty = 0

    def take(self, count: int) -> _Window:
        cursor = self.cursor()
        documents = self._reader.take(count)
        lengths = np.array([len(document.ids) for document in documents], np.int64)
        self._empty = 0 if lengths.any() else self._empty + len(documents)
        if self._empty > _MAX_EMPTY and self.partition.length is not None:
            raise DataError(
                f"Pack got {self._empty:,} empty documents in a row from partition "
                f"{self.partition.number}, which never ends. Check the function that tokenises."
            )
        return _Window(cursor, documents, lengths)


class _Parse:
    """The stream's last function. There an error gets its file and line, and can be skipped."""

    thread_safe = True

    def __call__(self, sample: Any) -> Document:
        ids, labels = parse(sample, lambda: "a document")
        return Document(_compact(ids), None if labels is None else _compact(labels))


def _compact(array: Array) -> Array:
    """A copy in 32 bits where they suffice, since every partition holds a window."""
    small = array.astype(np.int32)
    return small if (small == array).all() else array.copy()


def _samples(
    options: Packing, layout: Split | BestFit, numbers: Array, window: _Window
) -> list[Any]:
    pieces = layout.pieces(numbers)
    rows = Rows(options, pieces, window.lengths[pieces.documents])
    return rows.samples(*rows.cut(window.documents))


class _SplitReader(PartitionReader):
    """Its cursor is the source's before some documents, and how many of their tokens are used."""

    def __init__(self, source: _Source, options: Packing, used: int = 0) -> None:
        self._source, self._options, self._used = source, options, used
        self._held: deque[tuple[_Window, int]] = deque()  # each with its size
        self._size = 0

    def take(self, count: int) -> list[Any]:
        options, wanted = self._options, self._used + count * self._options.seq_len
        while self._size < wanted:
            window = self._source.take(min(_AT_ONCE, options.window))
            if not window.documents:
                break
            if size := int(options.sizes(window.lengths).sum()):
                self._held.append((window, size))
                self._size += size
        if not count or self._size <= self._used:
            return []
        documents = [document for window, _ in self._held for document in window.documents]
        lengths = np.concatenate([window.lengths for window, _ in self._held])
        layout = Split(options.sizes(lengths), options.seq_len, self._used)
        numbers = np.arange(min(count, layout.length))
        rows = _samples(options, layout, numbers, _Window(None, documents, lengths))
        self._used = min(wanted, self._size)
        while self._held and (size := self._held[0][1]) <= self._used:
            self._held.popleft()
            self._used, self._size = self._used - size, self._size - size
        return rows

    def cursor(self) -> Any:
        return self._held[0][0].cursor if self._held else self._source.cursor(), self._used


class _BestFitReader(PartitionReader):
    """Its cursor is the source's before a window, that window's number, and the rows taken."""

    def __init__(self, source: _Source, options: Packing, number: int = 0, taken: int = 0) -> None:
        self._source, self._options = source, options
        self._number, self._taken = number, taken
        self._held: tuple[_Window, Split | BestFit, Array] | None = None  # with the rows' order

    def take(self, count: int) -> list[Any]:
        rows: list[Any] = []
        while len(rows) < count and (held := self._held or self._next_window()):
            window, layout, order = self._held = held
            if len(numbers := order[self._taken : self._taken + count - len(rows)]):
                rows += _samples(self._options, layout, numbers, window)
            self._taken += len(numbers)
            if self._taken >= len(order):
                self._held, self._number, self._taken = None, self._number + 1, 0
        return rows

    def _next_window(self) -> tuple[_Window, Split | BestFit, Array] | None:
        window, partition = self._source.take(self._options.window), self._source.partition
        if not window.documents:
            return None
        layout = self._options.layout(window.lengths)
        order = np.arange(layout.length)
        if partition.shuffle and layout.length:  # Otherwise the longest documents come first.
            lap = self._number * partition.count + partition.number
            shuffle = Permutation(
                layout.length, partition.seed, partition.epoch, purpose=WINDOWS, lap=lap
            )
            order = shuffle.take(0, layout.length)
        return window, layout, order

    def cursor(self) -> Any:
        inner = self._held[0].cursor if self._held else self._source.cursor()
        return inner, self._number, self._taken
