import hashlib
import math
import struct
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncloader._util.permutation import REPLACEMENT, KeyedHash, Permutation
from tests.samplers.evenness import assert_even

# The first three values for seed 7, epoch 3. Saved states rely on them: they must never change.
GOLDEN = {
    10: [6, 3, 0],
    4096: [2515, 4085, 990],
    4097: [1701, 279, 2152],
    32768: [5726, 1597, 15569],
    32769: [29652, 7992, 11385],
    60000: [17696, 29608, 33684],
    268435456: [52705007, 88874821, 207421751],
    268435457: [83836819, 6890873, 127089136],
    10000000000: [7470862004, 8438502038, 4799622892],
    9223372036854775807: [6479868147306704045, 1449083158871653027, 78936806543439944],
}
SEEDS = st.integers(0, 2**64 - 1)


def whole(size, seed=0, epoch=0):
    return Permutation(size, seed, epoch).take(0, size)


def by_the_definition(size, seed, epoch, position):
    """One value, in Python's own integers."""

    def mix(word):
        word %= 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    def keyed(number, key):
        return mix(number * 0x9E3779B97F4A7C15 + key)

    message = struct.pack("<6Q", 1, size, seed, epoch, 0, 0)
    keys = struct.unpack("<8Q", hashlib.shake_128(message).digest(64))
    if size <= 4096:
        return sorted(range(size), key=lambda i: mix(keyed(i, keys[0]) ^ keys[1]))[position]
    low_base = 2 ** ((size - 1).bit_length() // 2)
    high_base = -(-size // low_base)
    while True:
        high, low = divmod(position, low_base)
        for at in range(0, 8 if size <= 2**15 else 6, 2):
            high = (high + ((keyed(low, keys[at]) >> 32) * high_base >> 32)) % high_base
            low = (low + ((keyed(high, keys[at + 1]) >> 32) * low_base >> 32)) % low_base
        position = high * low_base + low
        if position < size:
            return position


@pytest.mark.parametrize("size", GOLDEN)
def test_the_order_never_changes(size):
    assert Permutation(size, 7, 3).take(0, 3).tolist() == GOLDEN[size]


@pytest.mark.parametrize("size", [4097, 33_000])
def test_values_that_go_round_again_match_the_definition(size):
    assert whole(size).tolist() == [by_the_definition(size, 0, 0, at) for at in range(size)]


@settings(derandomize=True, deadline=None)
@given(
    st.integers(0, 62).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1) - 1)), SEEDS, SEEDS
)
def test_any_size_matches_the_definition(size, seed, epoch):
    for at in (0, size // 3, size - 1):
        taken = Permutation(size, seed, epoch).take(at, at + 1)
        assert taken.tolist() == [by_the_definition(size, seed, epoch, at)]


@pytest.mark.parametrize("size", [0, 1, 2, 4096, 4097, 8191, 8193, 32769, 65536, 65537, 1_000_003])
def test_every_index_comes_once(size):
    order = whole(size, seed=2**64 - 1)
    assert order.dtype == np.int64
    assert np.array_equal(np.sort(order), np.arange(size))


def test_computed_rounds_give_what_tables_give(monkeypatch):
    from_tables = whole(70_001)
    monkeypatch.setattr("asyncloader._util.permutation._TABLES_UP_TO", 0)
    assert np.array_equal(whole(70_001), from_tables)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 40_000), SEEDS, st.integers(0, 45_000), st.integers(0, 45_000))
def test_take_is_a_slice_of_one_order(size, seed, start, stop):
    taken = Permutation(size, seed, 0).take(start, stop)
    assert taken.dtype == np.int64
    assert np.array_equal(taken, whole(size, seed)[start:stop])


@pytest.mark.parametrize("size", [10, 10_000])
def test_writing_to_a_result_leaves_the_order_alone(size):
    permutation = Permutation(size, 0, 0)
    permutation.take(0, size)[:] = -1
    assert np.array_equal(permutation.take(0, size), whole(size))


@pytest.mark.parametrize("size", [2**28, 10**10, 2**63 - 1])
def test_memory_is_bounded_at_any_size(size):
    tracemalloc.start()
    try:
        last = Permutation(size, 0, 0).take(size - 8192, size)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(set(last.tolist())) == 8192
    assert peak < 3 << 20


@pytest.mark.parametrize("size", [3, 4, 5])
def test_all_orders_of_a_few_samples_are_equally_likely(size):
    counts = Counter(whole(size, seed).tobytes() for seed in range(2400))
    assert len(counts) == math.factorial(size)
    assert_even(list(counts.values()))


@pytest.mark.parametrize("size", [100, 4097, 8193, 32769, 60_000, 2**28 + 1, 10**10])
def test_the_first_two_samples_are_uniform_and_unrelated(size):
    pairs = np.array([Permutation(size, 0, epoch).take(0, 2) for epoch in range(1000)])
    assert_even(np.bincount(pairs[:, 0] * 20 // size, minlength=20))
    assert_even(np.bincount((pairs[:, 1] - pairs[:, 0]) % size * 10 // size, minlength=10))


@pytest.mark.parametrize("size", [4097, 8193, 32769, 60_000, 65537])
@pytest.mark.parametrize("lag", [1, 64, 128, 256])
def test_the_step_between_neighbours_is_uniform(size, lag):
    """Positions that share a digit are where a Feistel network with too few rounds shows."""
    counts = np.zeros(size, np.int64)
    for seed in range(40):
        order = whole(size, seed)
        counts += np.bincount((order[lag:] - order[:-lag]) % size, minlength=size)
    assert_even(counts[1:])
    assert counts[lag] < 40 + 5 * math.sqrt(40)


def assert_unrelated(first, second, size):
    """Neither the leading nor the trailing digits of one sequence say anything of the other's."""
    for digit in (lambda values: values // -(-size // 16), lambda values: values % 16):
        table = np.bincount(digit(first) * 16 + digit(second), minlength=256).reshape(16, 16)
        expected = np.outer(table.sum(1), table.sum(0)) / table.sum()
        assert_even(table, expected, freedom=15 * 15)


@pytest.mark.parametrize("size", [4000, 4097, 60_000, 600_000])
def test_a_value_is_unrelated_to_its_position(size):
    assert_unrelated(np.arange(size), whole(size), size)


@pytest.mark.parametrize("size", [4000, 60_000, 10**10])
@pytest.mark.parametrize("other", [(1, 1), (0, 2), (1, 0), (2**32, 1), (2**63, 1)])
def test_seeds_and_epochs_are_unrelated(size, other):
    first, second = (Permutation(size, *key).take(0, 60_000) for key in ((0, 1), other))
    assert_unrelated(first, second, size)


def test_odd_and_even_permutations_both_occur():
    def parity(order):
        swaps = 0
        for at in range(len(order)):
            while (to := order[at]) != at:
                order[at], order[to] = order[to], to
                swaps += 1
        return swaps % 2

    assert_even(
        np.bincount([parity(whole(8192, seed).tolist()) for seed in range(60)], minlength=2)
    )


def test_fractions_are_uniform_and_inside_the_open_interval():
    fractions = KeyedHash(1, 0, 0, REPLACEMENT).fractions(0, 100_000)
    assert 0 < fractions.min() < fractions.max() < 1
    assert_even(np.bincount((fractions * 100).astype(int)))
