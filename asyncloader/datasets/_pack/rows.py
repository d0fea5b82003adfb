"""Pack's options, and the rows that they make of pieces of documents."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from asyncloader._kernels import packing
from asyncloader._util import checks
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader._util.progress import Progress
from asyncloader._util.trees import LEAF, Structure
from asyncloader.collate._stacking import Column, Columns, packed_leaves
from asyncloader.datasets._pack.documents import Document
from asyncloader.datasets._pack.layouts import BestFit, Pieces, Split
from asyncloader.errors import OptionError

_VERSION = 1  # of the layouts
_MAX_SEQ_LEN = 2**24
_MAX_ID = 2**63 - 1
_INT64 = np.dtype(np.int64)
_KEYS = ("input_ids", "labels", "position_ids")


@dataclass(frozen=True)
class Packing:
    seq_len: int
    strategy: str
    window: int
    eos_id: int | None
    pad_id: int

    @classmethod
    def checked(
        cls, seq_len: Any, strategy: Any, window: Any, eos_id: Any, pad_id: Any
    ) -> "Packing":
        if strategy not in ("split", "best_fit"):
            raise OptionError(f'strategy must be "split" or "best_fit", not {strategy!r}.')
        return cls(
            checks.integer("seq_len", seq_len, minimum=1, maximum=_MAX_SEQ_LEN),
            strategy,
            checks.integer("window", window, minimum=1, maximum=_MAX_ID),
            None if eos_id is None else checks.integer("eos_id", eos_id, maximum=_MAX_ID),
            checks.integer("pad_id", pad_id, maximum=_MAX_ID),
        )

    def identity(self) -> dict[str, Any]:
        """What decides the layout, apart from the documents."""
        return {
            "version": _VERSION,
            "strategy": self.strategy,
            "seq_len": self.seq_len,
            "window": self.window if self.strategy == "best_fit" else None,
            "eos": self.eos_id is not None,
        }

    def sizes(self, lengths: Array) -> Array:
        """The room that each document takes. An empty one gets no end token."""
        return lengths if self.eos_id is None else lengths.astype(np.int64) + (lengths > 0)

    def layout(self, lengths: Array, progress: Progress | None = None) -> Split | BestFit:
        if self.strategy == "split":
            return Split(self.sizes(lengths), self.seq_len)
        return BestFit(self.sizes(lengths), self.seq_len, self.window, progress)


class Rows:
    """Some rows that are yet to be written. `lengths` has that of each piece's document."""

    def __init__(self, options: Packing, pieces: Pieces, lengths: Array) -> None:
        self._options, self.pieces = options, pieces
        self._count = int(pieces.rows[-1]) + 1
        self.counts: Array = np.minimum(pieces.sizes, lengths - pieces.starts)  # without end tokens
        self._segments = segments = np.zeros((len(self.counts), 3), np.int64)
        segments[:, 0], segments[:, 1] = self.counts, pieces.sizes - self.counts
        if pieces.sizes.sum() < self._count * options.seq_len:
            lasts = np.bincount(pieces.rows).cumsum() - 1
            segments[lasts, 2] = options.seq_len - np.bincount(pieces.rows, pieces.sizes)

    def cut(self, documents: Mapping[int, Document] | Sequence[Document]) -> tuple[Array, Array]:
        """The ids and the labels of all pieces, end to end."""
        starts = self.pieces.starts
        spans = list(map(slice, starts.tolist(), (starts + self.counts).tolist()))
        chosen = [documents[number] for number in self.pieces.documents.tolist()]

        def join(array_of: Callable[[Document], Array]) -> Array:
            parts = [array_of(document)[span] for document, span in zip(chosen, spans, strict=True)]
            return np.concatenate(parts, dtype=np.int64)

        ids = join(lambda document: document.ids)
        if all(document.labels is None for document in chosen):
            return ids, ids
        return ids, join(lambda d: d.ids if d.labels is None else d.labels)

    def samples(self, ids: Array, labels: Array) -> list[dict[str, Any]]:
        """The rows, given the ids and the labels of all pieces."""
        arrays = np.empty((len(_KEYS), self._count, self._options.seq_len), np.int64)
        for write, out in zip(self._writers(ids, labels, self._segments), arrays, strict=True):
            write(out)
        return [
            {"input_ids": tokens, "labels": targets, "position_ids": places, "use_cache": False}
            for tokens, targets, places in zip(*arrays, strict=True)
        ]

    def columns(self, ids: Array, labels: Array, size: int) -> list[Columns]:
        """What the default collate would make of each `size` of those rows."""
        seq_len = self._options.seq_len
        steps = np.stack([self.pieces.sizes, self._segments[:, 2]], axis=1)
        steps = steps[steps > 0]  # the size of each piece, and of each row's padding
        offsets = np.append(0, steps.cumsum())
        # The first row of each batch, and then its first piece, token and offset.
        rows = np.append(np.arange(0, self._count, size), self._count)
        pieces, marks = self.pieces.rows.searchsorted(rows), offsets.searchsorted(rows * seq_len)
        tokens = np.append(0, self.counts.cumsum())[pieces]
        spans = (starmap(slice, pairwise(bounds.tolist())) for bounds in (pieces, tokens, marks))
        longests = np.maximum.reduceat(steps, marks[:-1]).tolist()
        batches = []
        for count, longest, own, text, mark in zip(np.diff(rows), longests, *spans, strict=True):
            field = Field((count, seq_len), _INT64)
            writers = self._writers(ids[text], labels[text], self._segments[own])
            added = packed_leaves(
                offsets[mark.start : mark.stop + 1] - offsets[mark.start], longest
            )
            leaves = [*(Column(field, write, False) for write in writers), *added.values()]
            batches.append((Structure(dict, (*_KEYS, *added), (LEAF,) * len(leaves)), leaves))
        return batches

    def _writers(self, ids: Array, labels: Array, segments: Array) -> list[Callable[[Array], None]]:
        """For each of `_KEYS`, a function that fills its array."""
        rest = segments, self._options.eos_id or 0, self._options.pad_id
        return [
            partial(packing.write_rows, packing.IDS, ids, *rest),
            partial(packing.write_rows, packing.LABELS, labels, *rest),
            partial(packing.write_rows, packing.POSITIONS, ids, *rest),
        ]
