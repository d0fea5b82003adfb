"""Which tokens of which documents make each row. It is stored data: a state relies on it.

A document's size is its number of tokens, with any end token.
"""

from typing import NamedTuple

import numpy as np

from asyncloader._kernels import packing
from asyncloader._util.dtypes import Array
from asyncloader._util.progress import Progress


class Pieces(NamedTuple):
    """The parts of documents that make some rows, in order. All are int64, and no size is 0."""

    documents: Array
    starts: Array  # within the document
    sizes: Array
    rows: Array  # It counts the rows that were asked for, from 0.


class Split:
    """The documents are laid end to end, and cut every `seq_len` tokens."""

    def __init__(self, sizes: Array, seq_len: int, used: int = 0) -> None:
        """The first `used` tokens are left out."""
        self._seq_len = seq_len
        self._bounds = np.empty(len(sizes) + 1, np.int64)
        self._bounds[0], self._bounds[1:] = -used, sizes
        self._bounds.cumsum(out=self._bounds)
        self.length = -(-int(self._bounds[-1]) // seq_len)

    def pieces(self, rows: Array) -> Pieces:
        bounds, begins = self._bounds, rows * self._seq_len
        ends = np.minimum(begins + self._seq_len, bounds[-1])
        documents, owners = _ranges(
            bounds.searchsorted(begins, "right") - 1, bounds.searchsorted(ends)
        )
        origins = bounds[documents]
        firsts = np.maximum(origins, begins[owners])
        sizes = np.minimum(bounds[documents + 1], ends[owners]) - firsts
        pieces = Pieces(documents, firsts - origins, sizes, owners)
        return pieces if sizes.all() else Pieces(*(array[sizes > 0] for array in pieces))

    def rows_before(self, documents: Array) -> Array:
        """How many rows begin before each of these documents."""
        return -(-self._bounds[documents] // self._seq_len)


class BestFit:
    """Each `window` of documents is packed alone, longest first, each where it fits most tightly.

    A document is first cut into whole rows, for as long as it is longer than one.
    """

    def __init__(
        self, sizes: Array, seq_len: int, window: int, progress: Progress | None = None
    ) -> None:
        self._window = window
        count = -int((-sizes // seq_len).sum())
        largest = max(count, len(sizes), int(sizes.max(initial=0)))
        dtype = np.int32 if largest < 2**31 else np.int64
        self._table = np.empty((count, 3), dtype)  # each piece's document, start and size
        counts = [np.zeros(1, dtype)]
        filled = 0
        for first in range(0, len(sizes), window):
            pieces = _best_fit(sizes[first : first + window].astype(np.int64), seq_len)
            table = self._table[filled : filled + len(pieces.sizes)]
            table[:, 0], table[:, 1], table[:, 2] = pieces.documents + first, *pieces[1:3]
            counts.append(np.bincount(pieces.rows).astype(dtype))
            filled += len(table)
            if progress:
                progress.advance("", window)
        self._row_bounds = np.concatenate(counts).cumsum(dtype=dtype)
        self._window_bounds = np.cumsum(list(map(len, counts))) - 1
        self.length = len(self._row_bounds) - 1

    def pieces(self, rows: Array) -> Pieces:
        places, owners = _ranges(self._row_bounds[rows], self._row_bounds[rows + 1])
        documents, starts, sizes = self._table.take(places, 0).T.astype(np.int64, order="C")
        return Pieces(documents, starts, sizes, owners)

    def rows_before(self, documents: Array) -> Array:
        """How many rows belong to the windows that begin before each of these documents."""
        rows: Array = self._window_bounds[-(-documents // self._window)]
        return rows


def _best_fit(sizes: Array, seq_len: int) -> Pieces:
    numbers, documents = _ranges(np.zeros_like(sizes), -(-sizes // seq_len))
    starts = numbers * seq_len
    sizes = np.minimum(sizes[documents] - starts, seq_len)
    longest_first = _stable_order(seq_len - sizes, seq_len)
    rows = packing.best_fit(sizes[longest_first], seq_len)
    by_row = _stable_order(rows, len(rows))
    order = longest_first[by_row]
    return Pieces(documents[order], starts[order], sizes[order], rows[by_row])


def _stable_order(keys: Array, limit: int) -> Array:
    """NumPy sorts keys of 16 bits by radix, which is several times faster."""
    return keys.astype(np.min_scalar_type(limit)).argsort(kind="stable")


def _ranges(starts: Array, stops: Array) -> tuple[Array, Array]:
    """The members of each range in turn, and the number of the range that each belongs to."""
    counts = stops - starts
    owners = np.arange(len(counts)).repeat(counts)
    return np.arange(len(owners)) + (stops - counts.cumsum())[owners], owners
