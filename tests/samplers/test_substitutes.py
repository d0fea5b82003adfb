"""What an order offers in place of a bad sample."""

import pickle

import numpy as np
import pytest

import asyncloader as al
from tests.datasets.blocks.blocked import Blocked


def drawn(index, dataset, **options):
    substitutes = al.DataLoader(dataset, **options)._core.order.substitutes

    def many(choose):
        return [choose(index, np.random.default_rng(seed)) for seed in range(400)]

    assert many(pickle.loads(pickle.dumps(substitutes))) == many(substitutes)
    return many(substitutes)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shuffle": True}, {0, 1, 3, 4, 5}),
        ({"sampler": iter([2])}, {0, 1, 3, 4, 5}),
        ({"sampler": al.samplers.Random(4)}, {0, 1, 3}),
        ({"sampler": al.samplers.Weighted([0, 1, 1, 0, 2, 0])}, {1, 2, 4}),
        ({"sampler": al.samplers.Weighted([0, 1, 1, 0, 2, 0], replacement=False)}, {1, 2, 4}),
        ({"sampler": [5, 2, 1]}, {1, 2, 5}),
        ({"sampler": np.array([5, 2, 1])}, {1, 2, 5}),
        ({"sampler": range(2, 4)}, {2, 3}),
        ({"batch_sampler": [[5, 2], [1]]}, {1, 2, 5}),
        ({"batch_sampler": al.samplers.ByLength([9, 1, 4, 5, 4, 7], max_tokens=9)}, {1, 4}),
    ],
)
def test_a_substitute_is_one_that_the_order_could_have_drawn(options, expected):
    assert set(drawn(2, range(6), **options)) == expected


def test_what_a_torch_subset_sampler_holds_back_stays_out():
    data = pytest.importorskip("torch.utils.data")
    sampler = data.SubsetRandomSampler([4, 2, 0])
    assert set(drawn(2, range(6), sampler=sampler)) == {0, 2, 4}
    assert set(drawn(2, range(6), batch_sampler=data.BatchSampler(sampler, 2, False))) == {0, 2, 4}


def test_a_mix_substitutes_from_the_same_source():
    mix = al.datasets.Mix([range(3), [], range(4), range(1)], [1, 0, 1, 1], 2)
    assert set(drawn(3, mix)) == {4, 5, 6}
    assert set(drawn(7, mix)) == {7}


@pytest.mark.parametrize("step", [1, -1])
def test_a_block_shuffle_prefers_the_decoded_block_but_can_leave_it(step):
    indices = drawn(23, Blocked([10] * 100)[::step], shuffle="blocks")
    assert 150 < sum(20 <= index < 30 for index in indices) < 250
    assert 23 not in indices


def test_a_stream_has_none():
    assert al.DataLoader(iter([1]))._core.order.substitutes is None
