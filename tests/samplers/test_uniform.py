from itertools import islice

import numpy as np
import pytest

from asyncloader._util.permutation import Permutation
from asyncloader.samplers import Random, Sequential
from tests.samplers.evenness import assert_even


def test_sequential_continues_on_one_iterator():
    indices = iter(Sequential(10))
    taken = [list(islice(indices, count)) for count in (3, 5, 2, 2)]
    assert taken == [[0, 1, 2], [3, 4, 5, 6, 7], [8, 9], []]


@pytest.mark.parametrize("kind", [Sequential, Random])
def test_position_survives_save_and_load(kind):
    sampler, restored = kind(10), kind(10)
    indices = iter(sampler)
    for count in (3, 4):
        list(islice(indices, count))
    restored.load_state_dict(sampler.state_dict())
    assert restored.position == 7
    assert list(restored) == list(indices)


@pytest.mark.parametrize("kind", [Sequential, Random])
def test_reset_takes_a_new_size(kind):
    sampler = kind("abcde")
    assert sorted(sampler) == list(range(5))
    for size in (7, 3):
        sampler.reset(size)
        assert sorted(sampler) == list(range(size))


def test_random_is_the_loaders_shuffle():
    assert list(Random(20_000, seed=3)) == Permutation(20_000, 3, 0).take(0, 20_000).tolist()


def test_fewer_samples_are_the_start_of_the_shuffle():
    assert list(Random(100, num_samples=7)) == list(Random(100))[:7]


def test_more_samples_run_through_whole_shuffles():
    indices = list(Random(5000, num_samples=12_000))
    assert sorted(indices[:5000]) == sorted(indices[5000:10_000]) == list(range(5000))
    assert indices[:5000] != indices[5000:10_000]
    assert len(set(indices[10_000:])) == 2000


def test_draws_with_replacement_are_uniform_and_independent():
    draws = np.array(list(Random(7, replacement=True, num_samples=40_000)))
    assert_even(np.bincount(draws[0::2] * 7 + draws[1::2], minlength=49))


@pytest.mark.parametrize("replacement", [False, True])
def test_the_end_of_ten_billion_samples_is_reached_without_the_rest(replacement):
    sampler = Random(10**10, replacement=replacement)
    sampler.load_state_dict(sampler.state_dict() | {"position": 10**10 - 50})
    last = list(iter(sampler))  # list(sampler) would reserve room for len(sampler) items
    assert len(last) == 50
    assert 2**32 < max(last) < 10**10
