"""Mixtures of indexed datasets whose weights change."""

import itertools
import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.datasets import Mix
from tests.datasets.blocks.blocked import Blocked
from tests.datasets.test_mix import SPAN, STATES, epochs, laps, mix_of, saved_example, state_after
from tests.loader.support import flat

pytestmark = pytest.mark.filterwarnings("ignore:This block shuffle mixes only")
seeded = settings(max_examples=15, derandomize=True, deadline=None)
rows = st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any)
schedules = st.builds(
    lambda first, later: {**later, 0: first}, rows, st.dictionaries(st.integers(1, 290), rows)
)


def blocked_mix(weights, length=100):
    blocked = Blocked([7] * 20, row_bytes=2 << 20)
    return Mix([blocked, np.arange(9) + SPAN, np.arange(40) + 2 * SPAN], weights, length)


def check_shares(samples, schedule, slack):
    sources = np.array(samples) // SPAN
    for start, stop in itertools.pairwise([*sorted(schedule), len(samples)]):
        for source, weight in enumerate(schedule[start]):
            excess = (sources[start:stop] == source) - weight / sum(schedule[start])
            assert np.ptp(np.append(0, np.cumsum(excess))) < (slack if weight else 1e-9)


def in_turn(ranks):
    """The global order of the ranks' samples."""
    return [s for step in itertools.zip_longest(*ranks) for s in step if s is not None]


@seeded
@given(schedules, st.booleans())
def test_each_stage_has_its_shares_and_each_source_goes_on_without_repeats(schedule, shuffle):
    sizes = [7, 40, 2000]
    mix = mix_of(sizes, schedule, 100)
    run = epochs(mix, 3, shuffle=shuffle)
    check_shares(flat(run), schedule, 4)
    for source, size in enumerate(sizes):
        alone = mix_of(sizes, np.eye(3)[source], 300)
        own = [sample for sample in flat(run) if sample // SPAN == source]
        assert own == epochs(alone, shuffle=shuffle)[0][: len(own)]
        assert all(len(set(lap)) == len(lap) for lap in laps(own, source, size))
    assert state_after(1, mix, 100, epoch=2, shuffle=shuffle)[0] == run[2]
    assert shuffle or list(mix) == run[0]


@seeded
@given(schedules, st.integers(1, 3))
def test_ranks_that_shuffle_by_blocks_change_their_weights_at_the_same_position(schedule, ranks):
    options = {"shuffle": "blocks"}
    schedule[0] = [1, *schedule[0][1:]]
    shards = [al.Shard(rank, ranks, uneven="exact") for rank in range(ranks)]
    runs = [epochs(blocked_mix(schedule), 3, shard=shard, **options) for shard in shards]
    check_shares(flat(map(in_turn, zip(*runs, strict=True))), schedule, 4 * ranks)
    for shard, run in zip(shards, runs, strict=True):
        own = [sample for sample in flat(run) if sample < SPAN]
        alone = epochs(blocked_mix([1, 0, 0], 330), shard=shard, **options)[0]
        assert own == alone[: len(own)]


@seeded
@given(schedules, st.integers(0, 1), st.integers(1, 9), rows, st.integers(0, 30))
def test_weights_can_be_changed_after_a_checkpoint(schedule, epoch, batches, new, delay):
    reached = 100 * epoch + 10 * batches
    changed = {at: row for at, row in schedule.items() if at < reached} | {reached + delay: new}
    before, after = (mix_of([7, 40, 2000], weights, 100) for weights in (schedule, changed))
    _, state = state_after(batches, before, 5, epoch, shuffle=True, shard=al.Shard(1, 2))
    unbroken = flat(epochs(after, 3, shuffle=True))
    assert unbroken[:reached] == flat(epochs(before, 3, shuffle=True))[:reached]
    assert flat(epochs(after, 3 - epoch, 7, state, shuffle=True)) == unbroken[reached:]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], r"position 25, weights is \[0.75, 0.25\] there and \[0.5, 0.5\] here"),
        ({0: [1, 1], 26: [3, 1]}, "from position 25,"),
        ({0: [1, 1], 25: [3, 1], 29: [0, 1]}, "from position 29,.*at position 30 or later"),
        ({0: [1, 2], 25: [3, 1]}, "from position 0,"),
    ],
)
def test_a_state_whose_past_weights_differ_is_refused(weights, message):
    _, state = state_after(2, mix_of([5, 9], {0: [1, 1], 25: [3, 1]}, 20), 5, epoch=1)
    with pytest.raises(al.LoaderError, match=message):
        epochs(mix_of([5, 9], weights, 20), state=state)


@pytest.mark.parametrize("weights", [None, [], "ab", [[5, [1, 0]]], [[0]], [[0, 1]], [["0", [1]]]])
def test_damaged_weights_in_a_state_are_refused(weights):
    _, state = state_after(1, mix_of([5, 9], [1, 1]), 5)
    state["order"]["weights"] = weights
    with pytest.raises(al.LoaderError, match="weights"):
        epochs(mix_of([5, 9], [1, 1]), state=state)


@pytest.mark.parametrize("name", STATES)
def test_a_released_state_goes_on_with_new_weights(name):
    plain, options = saved_example(name)
    state, (rest, _) = STATES[name]["state"], STATES[name]["rest"]
    last = np.eye(len(plain.weights))[-1]
    mix = Mix(plain.datasets, {0: plain.weights, 3 * len(plain): last}, len(plain))
    first, second = epochs(mix, 2, state=state, **options)
    assert first == rest
    assert set(second) <= set(plain.datasets[-1])


def test_a_dataset_with_blocks_can_come_in_after_a_checkpoint():
    def mix(weights):
        return Mix([Blocked([n] * 20, row_bytes=2 << 20) for n in (7, 8)], weights, 60)

    options = {"shuffle": "blocks", "shard": al.Shard(1, 2)}
    seen, state = state_after(2, mix([1, 0]), 5, **options)
    changed = mix({0: [1, 0], 20: [1, 3]})
    assert [seen + epochs(changed, 1, 5, state, **options)[0]] == epochs(changed, **options)


@seeded
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=2, max_size=2), schedules)
def test_blocks_give_the_same_samples_when_ranks_and_weights_change_at_a_checkpoint(legs, later):
    def run(weights, ranks, steps, states=None):
        others = [np.arange(500) + SPAN, np.arange(500) + 2 * SPAN]
        mix = Mix([Blocked([7] * 70, row_bytes=2 << 20), *others], weights, 120)
        seen, saved = [], []
        for rank in range(ranks):
            shard = al.Shard(rank, ranks, uneven="exact")
            with al.DataLoader(mix, 4, shuffle="blocks", shard=shard) as loader:
                if states:
                    loader.load_state_dict(states)
                seen += flat(batch.tolist() for batch in itertools.islice(loader, steps))
                saved.append(loader.state_dict())
        return seen, saved

    first, states = run([1, 1, 1], *legs[0])
    changed = {0: [1, 1, 1]} | {len(first) + at // 4: row for at, row in later.items()}
    second, states = run(changed, *legs[1], states)
    third, _ = run(changed, 2, None, states)
    assert sorted(first + second + third) == sorted(run(changed, legs[0][0], None)[0])


def test_a_saved_example_gives_the_samples_that_it_always_gave():
    example = json.loads(Path(__file__).with_name("mix_schedule_state.json").read_text())
    mix = mix_of([3, 2000, 10**10], {0: [1, 1, 0], 17: [3, 2, 5], 40: [1, 0, 6]}, 24)
    assert epochs(mix, 2, state=example["state"], shuffle=True, seed=7) == example["rest"]


@pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")
def test_a_distributed_checkpoint_carries_other_weights_whole(tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    _, state = state_after(3, mix_of([5, 9], {0: [1, 1], 10: [3, 1]}, 20), 5)
    dcp.save({"loader": state}, checkpoint_id=tmp_path)
    longer = mix_of([5, 9], {0: [1, 1], 10: [3, 1], 15: [0, 1]}, 20)
    with al.DataLoader(longer, 5) as loader:
        dcp.load({"loader": loader}, checkpoint_id=tmp_path)
        assert [batch.tolist() for batch in loader] == [epochs(longer)[0][15:]]
    with pytest.raises(al.LoaderError, match="from position 10"):
        dcp.load({"loader": al.DataLoader(mix_of([5, 9], [1, 1], 20), 5)}, checkpoint_id=tmp_path)


def test_short_stages_do_not_starve_a_small_source():
    schedule = {10 * k: [500 + k, 1490 - k, 10] for k in range(1000)}
    (samples,) = epochs(mix_of([9, 9, 9], schedule, 10_000), 1, 1000)
    assert 49 <= Counter(sample // SPAN for sample in samples)[2] <= 51


@seeded
@given(st.integers(0, 2**32), st.integers(2, 12), st.integers(1, 9))
def test_rounding_does_not_add_up_over_many_changes(seed, count, step):
    weights = np.random.default_rng(seed).random((200, count)) ** 4 + 1e-3
    mix = mix_of([9] * count, {step * k: row for k, row in enumerate(weights)}, 200 * step)
    drawn = np.eye(count)[np.array(epochs(mix, 1, 2000)[0]) // SPAN]
    shares = np.repeat(weights / weights.sum(axis=1, keepdims=True), step, axis=0)
    assert np.abs(np.cumsum(drawn - shares, axis=0)).max() < 4


def test_a_change_far_ahead_is_found_at_once():
    mix = mix_of([10**10, 10**10], {0: [1, 0], 10**15 + 2: [0, 1]}, 10**9)
    samples, _ = state_after(1, mix, 4, epoch=10**6)
    assert samples == [0, 1, SPAN, SPAN + 1]


def test_position_0_gives_the_defaults_and_a_pickle_keeps_the_changes():
    mix = mix_of([5, 9], {4: [0, 1], np.int64(0): np.array([2, 0])})
    assert (len(mix), mix.weights) == (5, (1, 0))
    assert repr(mix) == "Mix(5 samples, weights 1, 0, 1 change from 4 on)"
    assert epochs(pickle.loads(pickle.dumps(mix))) == [[0, 1, 2, 3, SPAN]]


def test_weights_that_do_not_change_are_a_plain_list():
    plain, repeated = (mix_of([5, 9], w) for w in ([7, 3], {0: [7, 3], 3: [0.7, 0.3]}))
    assert state_after(2, plain, 5) == state_after(2, repeated, 5)


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ({}, ValueError, "no position 0"),
        ({5: [1, 0]}, ValueError, "no position 0"),
        ({0: [1, 0], -1: [1, 0]}, ValueError, "position in weights must be at least 0"),
        ({0: [1, 0], 2.5: [1, 0]}, TypeError, "position in weights must be an integer"),
        ({"web": 0.8, "code": 0.2}, TypeError, "position in weights must be an integer"),
        ({0: 0.8, 1: 0.2}, TypeError, r"weights\[0\] must be a list"),
        ({0: [1, 0], 9: [1]}, ValueError, r"got 1 in weights\[9\]"),
        ({0: [1, 0], 9: [0, 0]}, ValueError, r"in weights\[9\] is above 0"),
        ({0: [1, 0], 9: [1, -1]}, ValueError, r"weights\[9\]\[1\] is -1"),
        ({0: [1, 0], 9: [1, 1]}, ValueError, r"datasets\[1\] \(list\) is empty"),
    ],
)
def test_bad_weights_are_named(weights, error, message):
    with pytest.raises(error, match=message):
        Mix([[1], []], weights)
