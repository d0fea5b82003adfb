import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncloader.datasets import TextDataset
from asyncloader.errors import DataError, OptionError, OptionTypeError
from tests.datasets.support import read_all


@given(st.text(st.characters(exclude_categories=()), min_size=4), st.integers(1, 3))
def test_each_window_decodes_to_its_place_in_the_text(text, seq_len):
    dataset = TextDataset(text, seq_len)
    found = [tuple(map(dataset.decode, sample)) for sample in read_all(dataset)]
    starts = range(len(text) - seq_len)
    assert found == [(text[i : i + seq_len], text[i + 1 : i + seq_len + 1]) for i in starts]


@pytest.mark.parametrize("size", [255, 256, 257, 65_536, 65_537])
def test_an_alphabet_of_any_size_keeps_its_ids_apart(size):
    text = "".join(map(chr, range(size)))
    dataset = TextDataset(text, size - 1)
    assert dataset[0][1].tolist() == list(range(1, size))
    assert dataset[0][0].dtype == dataset.encode(text).dtype == np.int64


def test_a_given_alphabet_is_sorted_and_shared():
    dataset = TextDataset("bb😀", 2, alphabet="😀bab")
    assert (dataset.alphabet, read_all(dataset)) == ("ab😀", [([1, 1], [1, 2])])


@pytest.mark.parametrize(("text", "alphabet"), [("aab", "ac"), ("aa😀", "a"), ("aa\0", "a")])
def test_a_character_outside_the_alphabet_is_named_with_its_place(text, alphabet):
    with pytest.raises(DataError, match="at position 2"):
        TextDataset(text, 1, alphabet=alphabet)
    with pytest.raises(DataError, match="at position 2"):
        TextDataset("aa", 1, alphabet=alphabet).encode(text)


def test_decode_takes_ids_in_any_container():
    decode = TextDataset("abc", 1).decode
    assert [decode(ids) for ids in (2, [], [2, 0], torch.tensor([1]))] == ["c", "", "ca", "b"]


@pytest.mark.parametrize(
    ("ids", "error"),
    [([-1], DataError), ([3], DataError), ([[0]], OptionTypeError), ([0.5], OptionTypeError)],
)
def test_decode_refuses_what_is_not_a_row_of_ids(ids, error):
    with pytest.raises(error):
        TextDataset("abc", 1).decode(ids)


def test_a_text_must_be_a_str_longer_than_a_window():
    with pytest.raises(OptionError, match=r"3 characters.*need 4"):
        TextDataset("abc", 3)
    with pytest.raises(OptionTypeError, match="read_text"):
        TextDataset(Path("book.txt"), 3)


def test_a_pickle_holds_the_text_once():
    dataset = TextDataset("abcde" * 2000, 500)
    stored = pickle.dumps(dataset)
    assert len(stored) < 15_000
    assert dataset.decode(pickle.loads(stored)[-1][1]) == "abcde" * 100


def test_the_public_text_survives_encoding(public_data):
    text = (public_data / "mila/TinyShakespeare.txt").read_text("utf-8")
    dataset = TextDataset(text, 64)
    assert dataset.decode(dataset.encode(text)) == text
    assert dataset.decode(dataset[-1][1]) == text[-64:]
