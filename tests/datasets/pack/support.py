"""Documents whose every token is different, and what rows must hold of them."""

import itertools

import numpy as np
import pytest

STRATEGIES = pytest.mark.parametrize("strategy", ["split", "best_fit"])
EOS, PAD, FIRST = 1, 0, 2
ROW_KEYS = ["input_ids", "labels", "position_ids"]


def documents_of(lengths):
    bounds = itertools.accumulate(lengths, initial=FIRST)
    return [np.arange(start, stop) for start, stop in itertools.pairwise(bounds)]


def segments_of(row):
    """The ids and the labels between each two restarts of the positions."""
    positions = np.asarray(row["position_ids"])
    cuts = np.flatnonzero(positions == 0)[1:]
    assert all(part.tolist() == list(range(len(part))) for part in np.split(positions, cuts))
    ids, labels = (np.split(np.asarray(row[key]), cuts) for key in ROW_KEYS[:2])
    return [(one.tolist(), other.tolist()) for one, other in zip(ids, labels, strict=True)]


def pieces_of(rows):
    """The ids of every piece of a document, after checking the labels and the padding."""
    pieces = []
    for row in rows:
        segments = segments_of(row)
        if segments[-1][0][0] == PAD:
            ids, labels = segments.pop()
            assert (set(ids), set(labels)) == ({PAD}, {-100}) and segments
        assert all(labels == [-100, *ids[1:]] for ids, labels in segments)
        pieces += [ids for ids, _ in segments]
    return pieces


def rows_of(batches):
    """The rows of these batches, after checking what each batch has besides them."""
    rows = []
    for batch in batches:
        positions = np.asarray(batch["position_ids"])
        offsets = [*np.flatnonzero(positions == 0).tolist(), positions.size]
        assert batch["use_cache"] is False
        for side in "qk":
            cumulative, longest = batch[f"cu_seq_lens_{side}"], batch[f"max_length_{side}"]
            assert cumulative.tolist() == offsets and np.asarray(cumulative).dtype == np.int32
            assert type(longest) is int and longest == max(np.diff(offsets))
        columns = [batch[key].tolist() for key in ROW_KEYS]
        rows += [dict(zip(ROW_KEYS, row, strict=True)) for row in zip(*columns, strict=True)]
    return rows


def listed(rows):
    return [{key: row[key].tolist() for key in ROW_KEYS} for row in rows]
