"""The rows of a `Pack` over indexed documents."""

import itertools
import pickle
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader._kernels import gather
from asyncloader.datasets import BlockDataset, Concat, Field, Mix, Pack, Subset
from asyncloader.errors import DataError, OptionError, OptionTypeError, StateError
from tests.datasets.pack.support import (
    EOS,
    STRATEGIES,
    documents_of,
    listed,
    pieces_of,
    rows_of,
    segments_of,
)

LENGTHS = [3, 0, 11, 2, 5, 1, 4, 2]


class Counted(al.datasets.Dataset):
    def __init__(self, lengths, stated=None):
        self.documents, self.read = documents_of(lengths), []
        if stated is not None:
            self.lengths = stated

    def __len__(self):
        return len(self.documents)

    def __getitem__(self, index):
        self.read.append(index)
        return self.documents[index]


@STRATEGIES
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(0, 9) | st.integers(0, 40), max_size=25),
    seq_len=st.integers(1, 12),
    window=st.integers(1, 30),
    eos_id=st.sampled_from([None, EOS]),
)
def test_no_token_is_lost(strategy, lengths, seq_len, window, eos_id):
    documents, options = documents_of(lengths), {"window": window, "eos_id": eos_id}
    rows = listed(Pack(documents, seq_len, strategy=strategy, **options))
    with mock.patch.object(gather, "native", None):
        assert listed(Pack(documents, seq_len, strategy=strategy, **options)) == rows
    assert all(len(values) == seq_len for row in rows for values in row.values())
    whole = [d.tolist() + [EOS] * bool(eos_id) for d in documents if len(d)]
    if strategy == "best_fit":
        cut = [d[at : at + seq_len] for d in whole for at in range(0, len(d), seq_len)]
        assert sorted(pieces_of(rows)) == sorted(cut)
        return
    tokens, ends = [*itertools.chain(*whole)], [*itertools.accumulate(map(len, whole))]
    cuts = sorted({*range(0, len(tokens), seq_len), *ends})
    assert pieces_of(rows) == [tokens[start:stop] for start, stop in itertools.pairwise(cuts)]
    assert len(rows) == -(-len(tokens) // seq_len)


def test_the_packing_is_stored_data():
    def ids(documents, seq_len, **options):
        return [row["input_ids"].tolist() for row in Pack(documents, seq_len, **options)]

    documents = documents_of([3, 0, 8, 2, 1, 2])
    assert ids(documents, 6, eos_id=EOS, pad_id=99) == [
        [2, 3, 4, 1, 5, 6],
        [7, 8, 9, 10, 11, 12],
        [1, 13, 14, 1, 15, 1],
        [16, 17, 1, 99, 99, 99],
    ]
    assert ids(documents, 6, strategy="best_fit", window=5) == [
        [5, 6, 7, 8, 9, 10],
        [2, 3, 4, 11, 12, 15],
        [13, 14, 0, 0, 0, 0],
        [16, 17, 0, 0, 0, 0],
    ]
    many = ids(documents_of(np.arange(400) ** 2 % 83), 64, strategy="best_fit", window=150)
    assert (len(many), zlib.crc32(repr(many).encode())) == (242, 1631501221)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        torch.tensor,
        lambda ids: ids.astype(">u2"),
        lambda ids: ids.astype(np.uint64),
        lambda ids: {"input_ids": ids.tolist(), "attention_mask": [1] * len(ids), "text": "a"},
        lambda ids: {"input_ids": torch.tensor(ids), "labels": ids},
    ],
)
def test_each_form_of_a_document_gives_the_same_rows(form):
    documents = documents_of(LENGTHS)
    assert listed(Pack(list(map(form, documents)), 4)) == listed(Pack(documents, 4))


def test_masked_labels_are_kept():
    masked = {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, -100, 8]}
    (row,) = Pack([masked, [3, 4]], 9, eos_id=EOS)
    assert [labels for _, labels in segments_of(row)] == [
        [-100, -100, -100, 8, EOS],
        [-100, 4, EOS],
        [-100],
    ]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ("text", "it is 'text', not integers"),
        ([1.5], "float64 of shape"),
        ([[1, 2]], r"int64 of shape \(1, 2\)"),
        ([[1], 2], "not integers"),
        ({"text": "a"}, "has the keys"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 labels"),
        ({"input_ids": [1, 2], "labels": 1}, '"labels" is 1'),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "without padding"),
        ({"input_ids": [1, 2], "completion_mask": [0, 1]}, "completion_mask has zeros"),
        (np.array([2**63], np.uint64), "past int64"),
    ],
)
def test_a_bad_document_is_named(document, cause):
    with pytest.raises(DataError, match=f"document 1: .*{cause}"):
        Pack([[1], document], 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seq_len": 0}, "seq_len must be at least 1"),
        ({"strategy": "bfd"}, "strategy must be"),
        ({"window": 0}, "window must be at least 1"),
        ({"pad_id": None}, "pad_id must be an integer"),
        ({"eos_id": -1}, "eos_id must be at least 0"),
        ({"lengths": [1]}, "1 values, but there are 2 documents"),
        ({"lengths": [1, -1]}, "-1 for document 1"),
        ({"lengths": [1.0, 1.0]}, "an integer for each"),
        ({"length": 5}, "length is for streams"),
        ({"documents": Mix([[[1]]], [1])}, "mix the Packs"),
        ({"documents": iter([[1]])}, "indexed"),
    ],
)
def test_a_bad_option_is_refused(options, cause):
    with pytest.raises((OptionError, OptionTypeError), match=cause):
        Pack(**{"documents": [[1], [2]], "seq_len": 4, **options})


def test_documents_are_measured_only_if_nothing_states_their_lengths():
    measured, given_, stated = Counted([2, 3]), Counted([2, 3]), Counted([2, 3], [2, 3])
    assert len(Pack(measured, 2)) == len(Pack(given_, 2, lengths=[2, 3])) == 3
    assert len(Pack(Concat([stated[::-1], Subset(stated, [1])]), 2)) == 4
    assert (measured.read, given_.read, stated.read) == ([0, 1], [], [])


@STRATEGIES
@pytest.mark.parametrize("wrong", [0, 10, 12])
def test_a_wrong_length_names_the_document(strategy, wrong):
    documents = Counted(LENGTHS, [3, 0, wrong, *LENGTHS[3:]])
    with pytest.raises(DataError, match=f"expects {wrong} tokens in document 2, but it has 11"):
        list(Pack(documents, 4, strategy=strategy))


def test_async_documents_need_lengths():
    async def same(document):
        return document

    documents = Counted([3, 11, 2]).map(same)
    with pytest.raises(OptionError, match="Pass their lengths"):
        Pack(documents, 4)
    with pytest.raises(OptionError, match="document 1 is 0"):
        Pack(documents, 4, lengths=[3, 0, 2])
    with al.DataLoader(Pack(documents, 4, lengths=[3, 11, 2]), 3) as loader:
        assert rows_of(loader) == listed(Pack(documents_of([3, 11, 2]), 4))


class Shards(BlockDataset):
    """Fifty blocks of twenty documents, of which few fit in the cache."""

    def __init__(self):
        super().__init__([20] * 50, Field((), object), nbytes=1 << 34)
        self.lengths = np.arange(1000) % 7 + 1
        self.documents, self.decoded = documents_of(self.lengths), 0

    def read_block(self, block, out):
        self.decoded += 1
        for row, document in enumerate(self.documents[20 * block : 20 * block + 20]):
            out[row] = document


@STRATEGIES
def test_a_block_shuffle_decodes_each_block_at_most_twice(strategy):
    rows = Pack(shards := Shards(), 9, strategy=strategy, window=30)
    sampler = al.samplers.BlockShuffle(rows, window=2)
    with al.DataLoader(rows, 4, sampler=sampler, num_workers=0) as loader:
        tokens = [*itertools.chain(*pieces_of(rows_of(loader)))]
    assert tokens != sorted(tokens) == np.concatenate(shards.documents).tolist()
    assert 50 <= shards.decoded <= 100


@pytest.mark.parametrize(
    "view", [lambda rows: rows, lambda rows: rows.map(dict)[1:], lambda rows: Mix([rows], [1])]
)
def test_a_state_resumes_its_own_pack_and_refuses_another(view):
    def loader(lengths=(7, 7, 6, 7), seq_len=8, **options):
        options = {"strategy": "best_fit", **options}
        rows = pickle.loads(pickle.dumps(Pack(documents_of(lengths), seq_len, **options)))
        return al.DataLoader(view(rows), 1, shuffle=True, seed=3, num_workers=0)

    with loader() as first, loader() as second:
        next(batches := iter(first))
        second.load_state_dict(state := first.state_dict())
        assert rows_of(second) == rows_of(batches)
    changes = {"strategy": "split", "seq_len": 9, "window": 2, "eos_id": 1, "lengths": [7] * 4}
    for name, value in changes.items():
        with loader(**{name: value}) as other, pytest.raises(StateError, match="packing"):
            other.load_state_dict(state)
