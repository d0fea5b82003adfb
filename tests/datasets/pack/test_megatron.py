"""A `Pack` reads only the parts of Megatron's sequences that its rows need."""

import os
from unittest import mock

import numpy as np
import pytest

import asyncloader as al
from asyncloader._kernels import gather
from asyncloader.datasets import MegatronDataset, Pack, Subset
from asyncloader.errors import DataError
from tests.datasets.formats.megatron_files import write
from tests.datasets.pack.support import EOS, STRATEGIES, documents_of, listed, rows_of

DOCUMENTS = documents_of(n * n % 23 for n in range(200))


@STRATEGIES
@pytest.mark.parametrize("native", [gather.native, None], ids=["C", "NumPy"])
@pytest.mark.parametrize("dtypes", [["u2"], ["i4", "i4"], ["i8"], ["u2", "i4"]])
def test_the_rows_are_those_of_the_sequences(tmp_path, strategy, native, dtypes):
    count, options = len(dtypes), {"strategy": strategy, "eos_id": EOS}
    for number, dtype in enumerate(dtypes):
        write(tmp_path / f"part{number}", DOCUMENTS[number::count], dtype)
    corpus = MegatronDataset(tmp_path)
    for documents in (corpus, Subset(corpus, np.arange(200) * 7 % 200)):
        expected = listed(Pack(list(documents), 8, **options))
        with (
            mock.patch.object(gather, "native", native),
            mock.patch.object(MegatronDataset, "read_rows", side_effect=AssertionError),
            al.DataLoader(Pack(documents, 8, **options), 5) as loader,
        ):
            assert rows_of(loader) == expected


@STRATEGIES
def test_bundles_give_the_batches_that_single_rows_give(tmp_path, strategy):
    rows = Pack(MegatronDataset(write(tmp_path / "corpus", DOCUMENTS)), 16, strategy=strategy)
    options = {"shuffle": True, "seed": 0, "backend": "torch", "dtype": "int32"}
    with (
        al.DataLoader(rows, 7, **options) as bundled,
        al.DataLoader(rows, 7, transform=dict, **options) as single,
    ):
        pairs = list(zip(bundled, single, strict=True))
        assert "bundles" in bundled.stats().plan
    assert all(repr(one) == repr(other) and rows_of([one]) for one, other in pairs)


def test_a_wrong_length_names_the_file(tmp_path):
    corpus = MegatronDataset(write(tmp_path / "corpus", [[1, 2], [3]]))
    with pytest.raises(DataError, match=r"2 tokens in document 1 \(.*corpus.bin, sequence 1"):
        Pack(corpus, 8, lengths=[2, 2])


def test_a_file_that_is_shortened_later_is_an_error(tmp_path):
    rows = Pack(MegatronDataset(write(tmp_path / "corpus", DOCUMENTS)), 8)
    with al.DataLoader(rows, 4) as loader:
        os.truncate(tmp_path / "corpus.bin", 100)
        with pytest.raises(DataError, match=r"corpus\.bin"):
            list(loader)
