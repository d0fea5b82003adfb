"""Pack's options, and the rows that they make of pieces of documents."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
_KEYS = {"input_ids": packing.IDS, "labels": packing.LABELS, "position_ids": packing.POSITIONS}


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
        self.shape = (int(pieces.rows[-1]) + 1, options.seq_len)
        self.counts: Array = np.minimum(pieces.sizes, lengths - pieces.starts)  # without end tokens
        self._segments, self._offsets, self._longest = packing.segments_of(
            pieces.rows, pieces.sizes, self.counts, options.seq_len
        )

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
        arrays = np.empty((len(_KEYS), *self.shape), np.int64)
        for field, out in zip(_KEYS.values(), arrays, strict=True):
            self._write(field, labels if field == packing.LABELS else ids, out)
        return [
            {"input_ids": tokens, "labels": targets, "position_ids": places, "use_cache": False}
            for tokens, targets, places in zip(*arrays, strict=True)
        ]

    def columns(self, ids: Array, labels: Array) -> Columns:
        """What the default collate would make of `samples`."""
        rows = Field(self.shape, _INT64)
        leaves = {
            key: Column(
                rows, partial(self._write, field, labels if key == "labels" else ids), False
            )
            for key, field in _KEYS.items()
        } | packed_leaves(self._offsets, self._longest)
        return Structure(dict, tuple(leaves), (LEAF,) * len(leaves)), list(leaves.values())

    def _write(self, field: int, values: Array, out: Array) -> None:
        options = self._options
        packing.write_rows(field, values, self._segments, options.eos_id or 0, options.pad_id, out)
