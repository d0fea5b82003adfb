"""What every sampler promises."""

import json
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncloader import samplers
from asyncloader.errors import LoaderError, StateError, UsageError
from asyncloader.samplers import ByLength, Random, Sequential, Weighted

VALUES = [5, 9, 3, 9, 10, 1, 4, 10, 5, 2]
MAKERS = {
    "sequential": lambda seed=7: Sequential(10),
    "random": lambda seed=7: Random(10, seed=seed),
    "laps": lambda seed=7: Random(4, num_samples=10, seed=seed),
    "replacement": lambda seed=7: Random(10, replacement=True, seed=seed),
    "weighted": lambda seed=7: Weighted(VALUES, seed=seed),
    "weighted_once": lambda seed=7: Weighted(VALUES, replacement=False, seed=seed),
    "by_length": lambda seed=7: ByLength(VALUES, 2, seed=seed),
    "token_budget": lambda seed=7: ByLength(VALUES, max_tokens=20, seed=seed),
}
SHUFFLED = [name for name in MAKERS if name != "sequential"]
OF_INDICES = [name for name in MAKERS if name not in ("by_length", "token_budget")]


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def epoch_of(sampler, epoch):
    sampler.set_epoch(epoch)
    return list(sampler)


def test_public_names():
    names = ["BlockShuffle", "ByLength", "Random", "Sequential", "Weighted"]
    assert sorted(samplers.__all__) == names


def test_items_are_python_ints_and_as_many_as_len(make):
    sampler = make()
    items = list(sampler)
    assert len(items) == len(sampler)
    flat = [index for item in items for index in (item if type(item) is list else [item])]
    assert {type(index) for index in flat} == {int}


@pytest.mark.parametrize("name", SHUFFLED)
def test_each_loop_is_the_next_epoch_with_a_new_order(name):
    sampler = MAKERS[name]()
    loops = [list(sampler) for _ in range(3)]
    assert loops == [epoch_of(MAKERS[name](), epoch) for epoch in range(3)]
    assert loops[0] != loops[1] != loops[2]


@pytest.mark.parametrize("name", SHUFFLED)
def test_the_seed_decides_the_order_and_defaults_to_zero(name):
    make = MAKERS[name]
    assert list(make(None)) == list(make(0)) != list(make(2**64 - 1))


def test_a_loop_after_a_break_is_the_next_epoch_and_ends_the_old_one(make):
    sampler = make()
    old = iter(sampler)
    next(old)
    assert list(sampler) == epoch_of(make(), 1)
    with pytest.raises(UsageError, match="newer loop"):
        next(old)


def test_an_unused_iterator_moves_nothing(make):
    sampler = make()
    iter(sampler)
    assert list(sampler) == list(make())


@pytest.mark.parametrize("rewind", [lambda s: s.reset(), lambda s: s.set_epoch(2)])
def test_reset_and_set_epoch_go_back_to_the_start(make, rewind):
    sampler = make()
    sampler.set_epoch(2)
    next(iter(sampler))
    rewind(sampler)
    assert (sampler.epoch, sampler.position) == (2, 0)
    assert list(sampler) == epoch_of(make(), 2)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(list(MAKERS)), st.integers(0, 2**64 - 1), st.integers(0, 25))
def test_resume_yields_what_was_still_to_come(name, seed, delivered):
    def endless(sampler):
        while True:
            yield from sampler

    first, second = MAKERS[name](seed), MAKERS[name](seed)
    unbroken = endless(first)
    list(islice(unbroken, delivered))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert (second.epoch, second.position) == divmod(delivered, len(second))
    second.set_epoch(second.epoch)
    assert list(islice(endless(second), 25)) == list(islice(unbroken, 25))


@pytest.mark.parametrize("name", MAKERS)
def test_version_1_states_still_resume(name):
    saved = json.loads(Path(__file__).with_name("states_v1.json").read_text())[name]
    sampler = MAKERS[name]()
    sampler.load_state_dict(saved["state"])
    assert sampler.state_dict() == saved["state"]
    assert list(sampler) == saved["rest"]


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        (Random(10), Random(11), "'size' is 10 there but 11 here"),
        (Random(10, seed=1), Random(10), "'seed' is 1 there but 0 here"),
        (Random(10), Random(10, replacement=True), "'replacement'"),
        (Sequential(10), Random(10), "'kind' is 'sequential' there"),
        (Weighted([1, 2]), Weighted([2, 1]), "'weights'"),
        (ByLength([1, 2], 1), ByLength([2, 1], 1), "'lengths'"),
        (ByLength([1, 2], 1), ByLength([1, 2], 2), "'batch_size'"),
    ],
)
def test_a_state_of_another_order_is_refused_by_name(saved, loading, message):
    with pytest.raises(StateError, match=message):
        loading.load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: json.dumps(state), "not a str"),
        (lambda state: {}, "lacks"),
        (lambda state: state | {"version": 2}, "version 2"),
        (lambda state: state | {"order": None}, "order is None"),
        (lambda state: state | {"epoch": -1}, "epoch is -1"),
        (lambda state: state | {"epoch": 5, "position": 10}, "position is 10"),
        (lambda state: state | {"position": "1"}, "position is '1'"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(make, damage, message):
    sampler = make()
    with pytest.raises(StateError, match=message):
        sampler.load_state_dict(damage(sampler.state_dict()))
    assert sampler.state_dict() == make().state_dict()


def test_a_subclass_shares_states_with_its_base():
    class Mine(Random):
        pass

    assert Mine(10).state_dict() == Random(10).state_dict()


def test_samplers_can_be_sent_to_another_process(make):
    sampler = make()
    sampler.set_epoch(4)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)


@pytest.mark.parametrize("name", OF_INDICES)
def test_the_loader_reads_the_same_order_and_moves_nothing(name):
    sampler, expected = MAKERS[name](None), epoch_of(MAKERS[name](5), 2)
    take = sampler._order(5, 2)
    for start, stop in [(7, 99), (0, 10), (3, 9), (3, 9), (4, 4), (10, 12)]:
        taken = take(start, stop)
        assert taken.dtype == np.int64
        assert taken.tolist() == expected[start:stop]
        taken[:] = -1
    assert (sampler.epoch, sampler.position) == (0, 0)


@pytest.mark.parametrize(
    "sampler", [Sequential(0), Random([]), Random(0, replacement=True), ByLength([], 4)]
)
def test_an_empty_sampler_yields_nothing(sampler):
    assert (len(sampler), list(sampler), sampler.epoch) == (0, [], 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Sequential(-1), "size must be at least 0"),
        (lambda: Sequential(2.0), "size must be an integer"),
        (lambda: Sequential(2**63), "size must be at most"),
        (lambda: Sequential(3).set_epoch(-1), "epoch must be at least 0"),
        (lambda: Random(3, seed=-1), "seed"),
        (lambda: Random(3, replacement="no"), "replacement must be True or False"),
        (lambda: Random(0, num_samples=2), "size of 0"),
        (lambda: Random(3, num_samples=2).reset(0), "size of 0"),
        (lambda: Weighted([1, -2, -1]), "sample 1 the value -2 .the first of 2"),
        (lambda: Weighted([1, float("nan")]), "sample 1 the value nan"),
        (lambda: Weighted([float("inf")]), "sample 0 the value inf"),
        (lambda: Weighted([0, 0]), "None of the 2 weights"),
        (lambda: Weighted([]), "None of the 0 weights"),
        (lambda: Weighted([[1, 2]]), r"shape is \(1, 2\)"),
        (lambda: Weighted(["1"]), "holds"),
        (lambda: Weighted(w for w in [1]), "not a generator"),
        (lambda: Weighted([1, 0], 2, replacement=False), "only 1 weights"),
        (lambda: ByLength([1]), "batch_size, max_tokens or both"),
        (lambda: ByLength([1], 0), "batch_size must be at least 1"),
        (lambda: ByLength([[1], [1, 2]], 1), "one number for each sample"),
        (lambda: ByLength([1, 2.5], 1), "sample 1 the value 2.5"),
        (lambda: ByLength([1e30], 1), "whole number below"),
        (lambda: ByLength([3, 70, 90], max_tokens=64), "sample 1 the value 70.*max_tokens to 90"),
        (lambda: ByLength([1], max_tokens=4, drop_last=True), "drop_last cannot go"),
        (lambda: ByLength([1], 1, tolerance=float("nan")), "tolerance must be from 0 to 1"),
        (lambda: ByLength([1], 1, tolerance="0.1"), "tolerance must be a number"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(LoaderError, match=message):
        call()
