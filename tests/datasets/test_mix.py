"""Weighted mixtures. A sample is `SPAN * source + index`, so it says where it came from."""

import itertools
import json
import pickle
from collections import Counter
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.datasets import ChunkDataset, Concat, Enumerate, Mix, Subset
from asyncloader.datasets._readers import readers_of
from tests.datasets.blocks.blocked import Blocked
from tests.loader import kinds
from tests.loader.support import draw, failing, flat, notes, plain, saved

SPAN = 10**11
STATES = json.loads(Path(__file__).with_name("mix_state_v1.json").read_text())


def mix_of(sizes, weights, length=None):
    return Mix([range(k * SPAN, k * SPAN + size) for k, size in enumerate(sizes)], weights, length)


def epochs(dataset, count=1, batch_size=64, state=None, **options):
    with al.DataLoader(dataset, batch_size, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return [flat(map(plain, loader)) for _ in range(count)]


def state_after(batches, dataset, batch_size, epoch=0, **options):
    with al.DataLoader(dataset, batch_size, **options) as loader:
        loader.set_epoch(epoch)
        seen = [plain(batch) for _, batch in zip(range(batches), loader, strict=False)]
        return flat(seen), saved(loader)


def laps(samples, source, size):
    own = [sample % SPAN for sample in samples if sample // SPAN == source]
    return [own[first : first + size] for first in range(0, len(own), size)]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-3, 100), min_size=1, max_size=40), st.integers(0, 2**63 - 2))
def test_every_stretch_follows_the_weights(weights, epoch):
    samples, _ = state_after(1, mix_of([5] * len(weights), weights, 3000), 3000, epoch)
    for source, weight in enumerate(weights):
        drawn = np.append(0, np.cumsum(np.array(samples) // SPAN == source))
        assert np.ptp(drawn - np.arange(3001) * weight / sum(weights)) < 4


def test_many_small_sources_do_not_come_in_a_burst():
    (samples,) = epochs(mix_of([9] * 101, [100] + [1] * 100, 400))
    assert all(min(pair) < SPAN for pair in zip(samples[::2], samples[1::2], strict=True))


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.filterwarnings("ignore:.*is a full shuffle")
def test_each_source_is_used_up_before_it_starts_again_across_epochs(shuffle):
    sizes = [1, 30, 1500, 5000]
    samples = flat(epochs(mix_of(sizes, [1, 1, 4, 10], 7001), 3, 500, shuffle=shuffle))
    for source, size in enumerate(sizes):
        *whole, last = laps(samples, source, size)
        assert len(whole) >= 2
        assert all(sorted(lap) == list(range(size)) for lap in whole)
        assert len(set(last)) == len(last)
        assert (whole[0] == whole[1] == list(range(size))) == (not shuffle or size == 1)
        assert (whole[0] != whole[1]) == (bool(shuffle) and size > 1)


def test_sources_of_one_size_and_seeds_are_shuffled_apart():
    for size in (50, 5000):
        mix = mix_of([size, size], [1, 1])
        runs = [epochs(mix, 1, 1000, shuffle=True, seed=seed)[0] for seed in (0, 1)]
        assert len({tuple(laps(run, k, size)[0]) for run in runs for k in (0, 1)}) == 4


def test_weights_in_proportion_to_the_sizes_give_each_sample_once_an_epoch():
    sizes = [1, 7, 333, 1009, 20]
    mix = mix_of(sizes, sizes)
    for epoch in epochs(mix, 3, shuffle=True):
        assert sorted(epoch) == list(Concat(mix.datasets))


def test_an_epoch_depends_on_neither_those_before_nor_the_batch_size():
    mix = mix_of([3, 2000], [1, 2], 70_001)
    third = epochs(mix, 3, 5000, shuffle=True)[2]
    assert state_after(1, mix, 70_001, epoch=2, shuffle=True)[0] == third


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_resume_under_other_ranks_and_batches_gives_what_was_to_come(shuffle):
    mix = mix_of([7, 100, 2000], [0.2, 0.5, 0.3], 120)
    _, second, third = epochs(mix, 3, shuffle=shuffle)
    _, state = state_after(3, mix, 5, epoch=1, shuffle=shuffle, shard=al.Shard(1, 2))
    ranks = [epochs(mix, 2, 1, state, shuffle=shuffle, shard=al.Shard(r, 3)) for r in range(3)]
    rest, following = (flat(zip(*epoch, strict=True)) for epoch in zip(*ranks, strict=True))
    assert (rest, following) == (second[30:], third)


def test_ten_billion_samples_start_and_resume_at_once():
    mix = mix_of([10**10, 3], [3, 1])
    first, state = state_after(1, mix, 8, epoch=5, shuffle=True)
    assert Counter(sample // SPAN for sample in first) == {0: 6, 1: 2}
    assert len(json.dumps(state)) < 500
    (rest,) = epochs(mix, state=state | {"position": len(mix) - 8}, shuffle=True)
    assert Counter(sample // SPAN for sample in rest) == {0: 6, 1: 2}


@pytest.mark.parametrize(
    ("other", "shuffle", "differs"),
    [
        (([5, 9], [1, 1], 20), True, r"weights is \[0.7, 0.3\] there and \[0.5, 0.5\] here"),
        (([6, 8], [7, 3], 20), True, r"sizes is \[5, 9\] there and \[6, 8\] here"),
        (([5, 9], [7, 3], 21), True, "length is 20 there and 21 here"),
        (([5, 9], [7, 3], 20), False, "shuffle is True there and False here"),
    ],
)
def test_a_state_of_another_mixture_is_refused_by_name(other, shuffle, differs):
    _, state = state_after(1, mix_of([5, 9], [0.7, 0.3], 20), 4, shuffle=True)
    assert len(epochs(mix_of([5, 9], [7, 3], 20), state=state, shuffle=True)[0]) == 16
    with pytest.raises(ValueError, match=differs):
        epochs(mix_of(*other), state=state, shuffle=shuffle)


def saved_example(name):
    """The dataset and options of a state in mix_state_v1.json."""
    if name == "blocks":
        sources = [Blocked([4] * 30, row_bytes=4 << 20), np.arange(1000, 1005)]
        return Mix(sources, [2, 1], 40), {"shuffle": name, "seed": 7, "shard": al.Shard(1, 2)}
    mix = mix_of([3, 2000, 10**10, 4], [0.3, 0.3, 0.25, 0.15], 24)
    return mix, {"shuffle": name == "shuffled", "seed": 7}


@pytest.mark.parametrize("name", STATES)
@pytest.mark.filterwarnings("ignore:This block shuffle mixes only")
def test_a_state_of_version_1_gives_the_samples_that_it_always_gave(name):
    mix, options = saved_example(name)
    state = state_after(2, mix, 3, epoch=2, **options)[1]
    assert state | {"version": 1} == {key: STATES[name]["state"][key] for key in state}
    assert epochs(mix, 2, state=STATES[name]["state"], **options) == STATES[name]["rest"]


@pytest.mark.parametrize(
    ("kind", "beside"),
    [
        *((kind, None) for kind in kinds.INDEXED),
        *itertools.product(
            [*kinds.PER_SAMPLE, kinds.AsyncBatched, kinds.Filling], [np.array, list]
        ),
    ],
)
def test_every_kind_of_source_gives_the_same_epochs(kind, beside):
    second = beside(range(SPAN, SPAN + 5)) if beside else kind(5, lambda index: SPAN + index)
    expected = epochs(mix_of([9, 5], [1, 2]), 2, 4, shuffle=True)
    assert epochs(Mix([kind(9), second], [1, 2]), 2, 4, shuffle=True) == expected


def test_fast_paths_are_kept():
    assert readers_of(Mix([np.zeros((4, 3)), np.ones((9, 3))], [1, 1])).in_memory
    assert readers_of(Mix([kinds.Batched(3), kinds.Batched(4)], [1, 1])).get_batch


def test_a_sample_that_comes_again_gets_new_draws():
    mix = Mix([kinds.Indexed(1, draw), kinds.Indexed(2, draw)], [1, 1], 20)
    assert len(set(flat(epochs(mix, 2)))) == 40


def test_indexing_gives_the_first_epoch_without_shuffling():
    mix = Mix([np.arange(3), np.arange(100, 150), np.arange(200, 204)], [5, 3, 2], 41)
    (first,) = epochs(mix)
    assert list(mix) == first
    assert mix.get_batch([40, 0, -2]).tolist() == [first[40], first[0], first[-2]]
    assert list(mix.map(lambda sample: -sample)) == [-sample for sample in first]
    assert (len(mix), mix.weights) == (41, (0.5, 0.3, 0.2))
    assert repr(mix) == "Mix(41 samples, weights 0.5, 0.3, 0.2)"


def test_map_enumerate_and_pickling_keep_the_epochs():
    mix = mix_of([5, 30], [1, 1], 12)
    expected = epochs(mix, 2, shuffle=True)
    assert epochs(pickle.loads(pickle.dumps(mix)), 2, shuffle=True) == expected
    view = cloudpickle.loads(cloudpickle.dumps(Enumerate(mix.map(lambda sample: -sample))))
    with al.DataLoader(view, 12, shuffle=True) as loader:
        for epoch in expected:
            ((indices, samples),) = loader
            assert (-samples).tolist() == epoch == [Concat(mix.datasets)[i] for i in indices]


class Doubled(Mix):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)


@pytest.mark.parametrize(
    "use",
    [
        lambda mix: mix[:3],
        lambda mix: Subset(mix.map(abs), [0]),
        lambda mix: mix.split([0.5, 0.5]),
        lambda mix: mix.filter(bool),
        lambda mix: [1] + Enumerate(mix),  # noqa: RUF005
        lambda mix: Mix([mix, [1]], [1, 1]),
        lambda mix: al.samplers.BlockShuffle(mix),
        lambda mix: al.DataLoader(mix, sampler=[0]),
        lambda mix: al.DataLoader(mix.map(abs), batch_sampler=[[0]]),
        lambda mix: al.DataLoader(Doubled(mix.datasets, mix.weights)),
        lambda mix: al.DataLoader(pytest.importorskip("torch").utils.data.Subset(mix, [0])),
    ],
)
def test_what_would_repeat_the_first_epoch_is_refused(use):
    with pytest.raises(al.LoaderError, match=r"\bMix\b"):
        use(mix_of([4, 4], [1, 1]))


def test_a_source_of_weight_0_is_never_read_and_may_be_empty():
    mix = Mix([[], kinds.Indexed(50, None), range(3), []], [0, 0, 1, 0])
    assert epochs(mix, 2) == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([], []), ValueError, "at least one dataset"),
        (({"a": [1]}, [1]), TypeError, "list of datasets"),
        (([[1], []], [1, 1]), ValueError, r"datasets\[1\] \(list\) is empty"),
        (([[1], [2]], [1]), ValueError, "each of 2 datasets, but got 1"),
        (([[1], [2]], [0, 0]), ValueError, "above 0"),
        (([[1], [2]], [1, -1]), ValueError, r"weights\[1\] is -1"),
        (([[1], [2]], [np.nan, 1]), ValueError, r"weights\[0\] is nan"),
        (([[1], [2]], np.array([1, np.inf])), ValueError, r"weights\[1\] is inf"),
        (([[1], [2]], [1, 1e-13]), ValueError, "too little"),
        (([[1], [2]], [1, "2"]), TypeError, "must be a number"),
        (([[1]], 1), TypeError, "list of numbers"),
        (([[1]], [1], 0), ValueError, "length"),
        (([[1]], [1], 2.5), TypeError, "length"),
        (([[1], kinds.Stream(3)], [1, 1]), TypeError, r"datasets\[1\] \(Stream\) is a stream"),
        (([kinds.AsyncStream(3)], [1]), TypeError, "is a stream"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        Mix(*arguments)
    assert isinstance(caught.value, al.LoaderError)


def test_chunks_are_refused_as_a_stream():
    class Reader(list):
        read_chunk = list.__getitem__

    with pytest.raises(TypeError, match=r"\(ChunkDataset\) is a stream"):
        Mix([ChunkDataset(Reader([[1]]))], [1])


def test_an_error_names_the_source_and_its_own_index():
    with pytest.raises(KeyError) as caught:
        epochs(Mix([range(50), kinds.Indexed(5, failing(2, KeyError))], [1, 1]))
    assert "sample 52 ('datasets[1][2]')" in notes(caught.value)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.filterwarnings("ignore:This block shuffle mixes only")
def test_a_block_shuffle_decodes_each_block_about_once_over_all_ranks(ranks):
    samples, decoded = [], Counter()
    for rank in range(ranks):
        blocked = Blocked([10] * 90, row_bytes=1 << 20)
        mix = Mix([blocked, np.arange(SPAN, SPAN + 2), np.arange(100) + 2 * SPAN], [3, 1, 1], 750)
        samples += flat(epochs(mix, 2, 5, shuffle="blocks", shard=al.Shard(rank, ranks)))
        decoded += blocked.decoder.counts()
    expected = dict.fromkeys(range(900), 1) | {SPAN: 150, SPAN + 1: 150}
    assert Counter(samples) == expected | {2 * SPAN + i: 3 for i in range(100)}
    assert decoded.total() <= 2 * 90  # a full shuffle takes some 700


@pytest.mark.filterwarnings("ignore:This block shuffle mixes only")
def test_a_block_shuffle_resumes_from_any_rank_under_its_own_world_size_only():
    mix = Mix([Blocked([7] * 20, row_bytes=2 << 20), np.arange(SPAN, SPAN + 9)], [2, 1], 101)
    _, state = state_after(2, mix, 5, epoch=1, shuffle="blocks", shard=al.Shard(0, 2))
    for rank in range(2):
        options = {"shuffle": "blocks", "shard": al.Shard(rank, 2)}
        _, second, third = epochs(mix, 3, 5, **options)
        assert epochs(mix, 2, 3, state, **options) == [second[10:], third]
        assert len(second) == 51
    _, between = state_after(0, mix, 5, epoch=1, shuffle="blocks", shard=al.Shard(0, 2))
    with pytest.raises(ValueError, match="world_size is 2 there and 1 here"):
        epochs(mix, state=between, shuffle="blocks")
