from collections import Counter
from itertools import permutations

import ml_dtypes
import numpy as np
import pytest
import torch

from asyncloader.samplers import Weighted
from asyncloader.samplers._weighted import _log
from tests.samplers.evenness import assert_even


def test_draws_follow_the_weights_and_never_take_a_zero():
    counts = np.bincount(list(Weighted([0, 1, 0, 2, 7, 0], 50_000)), minlength=6)
    assert counts[[0, 2, 5]].tolist() == [0, 0, 0]
    assert_even(counts[[1, 3, 4]], [1, 2, 7])


def test_neighbouring_draws_are_independent():
    draws = np.array(list(Weighted([1, 2, 3], 40_000)))
    assert_even(np.bincount(draws[0::2] * 3 + draws[1::2]), np.outer([1, 2, 3], [1, 2, 3]).ravel())


def test_without_replacement_each_draw_follows_the_weights_that_are_left():
    weights = [1, 2, 5]
    sampler = Weighted(weights, 2, replacement=False)
    counts = Counter(tuple(sampler) for _ in range(3000))
    pairs = list(permutations(range(3), 2))
    assert set(counts) == set(pairs)
    chances = [weights[a] * weights[b] / (8 - weights[a]) for a, b in pairs]
    assert_even([counts[pair] for pair in pairs], chances)


def test_without_replacement_the_default_is_every_sample_that_can_be_drawn():
    assert sorted(Weighted([1e300, 0, 1e-300, 1], replacement=False)) == [0, 2, 3]


@pytest.mark.parametrize("scale", [2.0**1022, 2.0**-1070])
@pytest.mark.parametrize("replacement", [False, True])
def test_the_scale_of_the_weights_does_not_matter(scale, replacement):
    weights = np.array([1.0, 2, 3] * 10)
    scaled = Weighted(weights * scale, replacement=replacement)
    assert list(scaled) == list(Weighted(weights, replacement=replacement))


@pytest.mark.parametrize(
    "weights",
    [
        range(1, 4),
        torch.tensor([1.0, 2, 3]),
        np.array([1, 2, 3], ">f4"),
        np.array([1, 2, 3], ml_dtypes.bfloat16),
    ],
)
def test_equal_weights_in_any_container_share_states(weights):
    assert Weighted(weights).state_dict() == Weighted([1, 2, 3]).state_dict()


@pytest.mark.parametrize("replacement", [False, True])
def test_changing_the_callers_array_changes_nothing(replacement):
    weights = np.array([1.0, 0, 0])
    sampler = Weighted(weights, replacement=replacement)
    weights[:] = [0, 0, 1]
    assert set(sampler) == {0}


def test_our_logarithm_agrees_with_numpys():
    values = np.concatenate(
        [np.geomspace(2.0**-53, 0.9, 5000), 1 - np.geomspace(2.0**-53, 0.5, 500)]
    )
    np.testing.assert_allclose(_log(values), np.log(values), rtol=1e-14)
