"""Recognising packed rows, and the keys that keep their documents apart in a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._util.trees import Structure

# Keys mark a row, not a class, so that a transform which builds a new dict keeps the mark.
_MARKS = frozenset(("input_ids", "position_ids", "use_cache"))
OFFSET_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k")
LONGEST_KEYS = ("max_length_q", "max_length_k")


def has_marks(node: Structure) -> bool:
    """Whether this branch has the keys of a packed row, or of a batch of them."""
    return _MARKS.issubset(node.keys) and issubclass(node.kind, Mapping)


def occur_in(node: Structure) -> bool:
    """Whether any branch has those keys."""
    return has_marks(node) or any(occur_in(child) for child in node.children if child.keys)


def are_rows(samples: Sequence[Any]) -> bool:
    """Whether these mappings, which have the marks, are packed rows that lack length keys."""
    first = samples[0]
    return (
        np.ndim(first["position_ids"]) == 1
        and not any(key in first for key in (*OFFSET_KEYS, *LONGEST_KEYS))
        and all(_is_false(sample["use_cache"]) for sample in samples)
        and len({len(sample["position_ids"]) for sample in samples}) == 1
    )


def _is_false(value: Any) -> bool:
    return value is False or (getattr(value, "ndim", None) == 0 and not value)


def offsets_of(positions: Sequence[Array]) -> Array:
    """Where each document starts in the flattened rows, and then where the last row ends."""
    starts = np.empty((len(positions), len(positions[0])), bool)
    for row, out in zip(positions, starts, strict=True):
        np.equal(row, 0, out)
    starts[:, :1] = True  # A transform may have cut off a row's beginning.
    return np.append(np.flatnonzero(starts), starts.size)


def offset_leaves(node: Structure, first: int = 0) -> set[int]:
    """The numbers of the leaves that hold a packed batch's offsets, which are not its rows."""
    found, marked = set(), has_marks(node)
    for key, child in zip(node.keys, node.children, strict=True):
        found |= {first} if marked and key in OFFSET_KEYS else offset_leaves(child, first)
        first += len(child.paths())
    return found
