import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncloader._util.permutation import REPLACEMENT, KeyedHash
from asyncloader.samplers import ByLength
from tests.samplers.evenness import assert_even

LENGTHS = (KeyedHash(1, 0, 0, REPLACEMENT).words(0, 5000) % 500 + 1).astype(np.int64)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    lengths=st.lists(st.integers(0, 40), max_size=80),
    limits=st.tuples(st.none() | st.integers(1, 12), st.none() | st.integers(40, 200)).filter(any),
    shuffle=st.booleans(),
    tolerance=st.floats(0, 1),
)
def test_every_epoch_has_each_sample_once_within_the_limits(lengths, limits, shuffle, tolerance):
    batch_size, max_tokens = limits
    sampler = ByLength(
        lengths, batch_size, max_tokens=max_tokens, shuffle=shuffle, tolerance=tolerance
    )
    for _ in range(3):
        batches = list(sampler)
        assert len(batches) == len(sampler)
        assert sorted(i for batch in batches for i in batch) == list(range(len(lengths)))
        for batch in batches:
            assert 0 < len(batch) <= (batch_size or len(lengths))
            assert max_tokens is None or len(batch) * max(lengths[i] for i in batch) <= max_tokens
        if max_tokens is None:
            assert len(batches) == -(-len(lengths) // batch_size)


def test_unshuffled_batches_run_from_the_longest_and_fill_the_budget():
    sampler = ByLength([2, 10, 3, 5, 5, 2, 6], max_tokens=12, shuffle=False)
    assert list(sampler) == list(sampler) == [[1], [6, 3], [4, 2], [0, 5]]


@pytest.mark.parametrize("options", [{"batch_size": 16}, {"max_tokens": 4096}])
@pytest.mark.parametrize(("tolerance", "most"), [(0, 0.01), (0.1, 0.06)])
def test_little_of_a_batch_is_padding(options, tolerance, most):
    batches = ByLength(LENGTHS, tolerance=tolerance, **options)
    padded = sum(len(batch) * LENGTHS[batch].max() for batch in batches)
    assert 1 - LENGTHS.sum() / padded < most


def test_samples_change_company_even_when_no_two_lengths_are_equal():
    sampler = ByLength(range(1000, 3000), 8)
    first, second = ({frozenset(batch) for batch in sampler} for _ in range(2))
    assert len(first & second) < 5


def test_long_and_short_batches_are_interleaved():
    longest = [LENGTHS[batch].max() for batch in ByLength(LENGTHS, 8)]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.15
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.15


def test_drop_last_starves_no_length():
    sampler = ByLength(range(1, 11), 4, drop_last=True)
    left_out = []
    for _ in range(300):
        first, second = sampler
        assert len(first) == len(second) == 4
        left_out += set(range(10)) - {*first, *second}
    assert_even(np.bincount(left_out, minlength=10))


def test_drop_last_with_too_few_samples_gives_no_batch():
    assert list(ByLength([1, 2], 3, drop_last=True)) == []


def test_the_loader_reads_the_same_batches():
    indices, bounds = ByLength(LENGTHS, max_tokens=2000)._batches(5, 0)
    assert indices.dtype == bounds.dtype == np.int64
    assert (bounds[0], bounds[-1]) == (0, len(LENGTHS))
    batches = [batch.tolist() for batch in np.split(indices, bounds[1:-1])]
    assert batches == list(ByLength(LENGTHS, max_tokens=2000, seed=5))
