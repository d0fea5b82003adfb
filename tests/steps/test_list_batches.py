"""What a transform sees when `get_batch` returns a list."""

import pytest

import asyncloader as al


class Batched:
    def __init__(self, get_batch):
        self.read = get_batch

    def __len__(self):
        return 6

    def get_batch(self, indices):
        return self.read(indices)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_list_of_arrays_is_fields_at_every_batch_size(sync, size):
    loader = sync.loader(Batched(lambda i: [i, 10 * i]), size, transform=lambda s: s[1] - s[0])
    assert [n for batch in sync.take(loader) for n in batch] == [0, 9, 18, 27, 36, 45]


def test_a_list_of_text_or_of_tuples_has_one_entry_a_sample(sync):
    texts = Batched(lambda indices: ["x" * i for i in indices])
    pairs = Batched(lambda indices: [(i, i) for i in indices])
    assert sync.take(sync.loader(texts, 2, transform=len)) == [[0, 1], [2, 3], [4, 5]]
    assert sync.take(sync.loader(pairs, 2, transform=sum)) == [[0, 2], [4, 6], [8, 10]]


def test_a_list_with_an_array_for_each_sample_is_refused_with_the_fix(sync):
    rows = Batched(lambda indices: list(indices[:, None].repeat(5, axis=1)))
    _, error = sync.until_error(sync.loader(rows, 2, transform=sum), al.LoaderError)
    assert "__getitems__" in str(error)
