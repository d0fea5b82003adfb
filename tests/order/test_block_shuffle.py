"""shuffle="blocks" and samplers.BlockShuffle."""

import json
import pickle
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.datasets import ArrayDataset, Concat, Enumerate, Subset
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import OptionError, OptionTypeError, StateError
from asyncloader.samplers import BlockShuffle
from tests.datasets.blocks.blocked import Blocked
from tests.samplers.evenness import assert_even

MIB = 1 << 20
SAVED = Path(__file__).with_name("block_state_v1.json")
SIZES = st.lists(st.integers(0, 9), min_size=1, max_size=12)
seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def loader_of(dataset, batch_size=4, window=2, **options):
    sampler = BlockShuffle(dataset, window=window)
    return al.DataLoader(dataset, batch_size, sampler=sampler, **options)


def batches(loader):
    with loader:
        return [batch.tolist() for batch in loader]


def flat(loader):
    return list(chain.from_iterable(batches(loader)))


def with_draw(sample):
    return np.array([sample, al.rng().integers(2**62)])


def stop_after(loader, count):
    with loader:
        taken = [row for batch in islice(loader, count) for row in batch.tolist()]
        return taken, json.loads(json.dumps(loader.state_dict()))


def test_a_window_holds_whole_blocks_with_their_rows_mixed():
    sampler = BlockShuffle(Blocked([10] * 12), window=4)
    first, second = list(sampler), list(sampler)
    assert sorted(first) == sorted(second) == list(range(120))
    windows = [np.reshape(order, (3, 40)) // 10 for order in (first, second)]
    for window in chain(*windows):
        assert sorted(Counter(window).values()) == [10] * 4
        assert np.count_nonzero(np.diff(window)) > 20
    assert set(windows[0][0]) != set(windows[1][0])


def test_every_row_is_as_likely_to_come_first():
    sampler = BlockShuffle(Blocked([2] * 4), window=2)
    counts = Counter(next(iter(sampler)) for _ in range(4000))
    assert_even([counts[index] for index in range(8)])


def test_the_last_window_is_no_stub():
    order = list(BlockShuffle(Blocked([50] * 9), window=8))
    assert len({index // 50 for index in order[-50:]}) == 5


@pytest.mark.parametrize(
    ("count", "block_mib", "window"),
    [(100, 1, 100), (1000, 1, 64), (10_000, 1, 64), (100, 20, 8), (100, 200, 2), (9, 900, 1)],
)
def test_the_default_window_follows_from_the_data(count, block_mib, window):
    sampler = BlockShuffle(Blocked([1] * count, row_bytes=block_mib * MIB))
    assert sampler.state_dict()["order"]["window"] == window


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (BlockShuffle, r"BlockShuffle\(dataset, window="),
        (lambda data: al.DataLoader(data, shuffle="blocks"), r"BlockShuffle\(dataset, window="),
        (lambda data: al.DataLoader(al.datasets.Mix([data], [1]), shuffle="blocks"), "A Mix"),
    ],
)
def test_a_default_window_of_few_blocks_warns_and_names_the_setting(make, remedy):
    with pytest.warns(UserWarning, match=f"only 8 of 30 blocks.*sorted.*{remedy}") as told:
        make(Blocked([20] * 30, row_bytes=MIB))
    assert [warning.filename for warning in told] == [__file__]


@pytest.mark.parametrize(
    ("sizes", "window", "chosen"), [([20] * 3, None, 3), ([4] * 99, None, 16), ([20] * 30, 2, 2)]
)
def test_a_window_that_is_whole_or_wide_or_chosen_does_not_warn(sizes, window, chosen):
    sampler = BlockShuffle(Blocked(sizes, row_bytes=MIB), window=window)
    assert sampler.state_dict()["order"]["window"] == chosen


@pytest.mark.filterwarnings("ignore:This block shuffle mixes only")
@pytest.mark.parametrize("options", [{"prefetch": 4}, {"num_workers": 4}, {"transform": int}])
def test_each_block_is_decoded_once_an_epoch(sync, options):
    dataset = Blocked([1000] * 60, row_bytes=10_000)
    loader = sync.loader(dataset, 250, shuffle="blocks", **options)
    for epoch in (1, 2):
        assert sorted(chain(*sync.take(loader))) == list(range(60_000))
        assert 60 * epoch - 20 <= dataset.cache.loads <= 60 * epoch


def test_small_batches_are_bundled_and_unchanged_by_it():
    dataset = Blocked([64] * 100)
    bundled = loader_of(dataset, 16, window=10)
    assert "bundles of" in bundled.stats().plan
    assert flat(bundled) == list(BlockShuffle(dataset, window=10))


def test_a_bad_block_fails_at_the_first_batch_that_needs_it_and_can_be_resumed(sync):
    dataset = Blocked([8] * 40)
    order = list(BlockShuffle(dataset, window=4))
    bad = order[200] // 8

    def fail(blocks):
        if bad in blocks:
            raise OSError("a bad block")

    dataset.decoder.before = fail
    loader = sync.loader(dataset, 4, sampler=BlockShuffle(dataset, window=4))
    seen, _ = sync.until_error(loader, OSError)
    assert len(seen) == [index // 8 for index in order].index(bad) // 4
    dataset.decoder.before = None
    loader.load_state_dict(loader.state_dict())
    assert list(chain(*seen, *sync.take(loader))) == order


def test_a_full_shuffle_that_thrashes_warns_once_and_is_right():
    dataset = Blocked([50] * 40, row_bytes=MIB)
    with pytest.warns(UserWarning, match=r'about 3\d times.*shuffle="blocks"') as caught:
        loader = al.DataLoader(dataset, 20, shuffle=True, prefetch=1)
    assert [warning.filename for warning in caught] == [__file__]
    assert sorted(flat(loader)) == list(range(2000))
    assert 30 <= dataset.cache.loads / 40 < 40


@pytest.mark.parametrize(
    "dataset",
    [
        Blocked([50] * 40),
        Blocked([50] * 40, row_bytes=0),
        Blocked([1] * 400, row_bytes=MIB),
        Blocked([400], row_bytes=MIB),
        Concat([Blocked([10] * 10, row_bytes=MIB) for _ in range(4)]),
    ],
)
def test_a_full_shuffle_that_rereads_little_is_silent(dataset):
    assert len(flat(al.DataLoader(dataset, 20, shuffle=True))) == len(dataset)


def test_data_without_blocks_gets_a_full_shuffle():
    data = np.arange(50)
    expected = flat(al.DataLoader(data, 8, shuffle=True))
    with pytest.warns(UserWarning, match="is a full shuffle") as caught:
        loader = al.DataLoader(data, 8, shuffle="blocks")
    assert [warning.filename for warning in caught] == [__file__]
    assert flat(loader) == flat(loader_of(data)) == expected


def test_bad_options_are_refused():
    with pytest.raises(OptionError, match="is a stream"):
        al.DataLoader(iter([1]), shuffle="blocks")
    with pytest.raises(OptionTypeError, match='True, False or "blocks"'):
        al.DataLoader([1], shuffle="block")
    with pytest.raises(OptionError, match="window must be at least 1"):
        BlockShuffle([1], window=0)
    with pytest.raises(OptionTypeError, match="int is not an indexed dataset"):
        BlockShuffle(10)


@seeded
@given(SIZES, st.integers(1, 5), st.integers(1, 5), st.sampled_from(["pad", "drop", "exact"]))
def test_ranks_keep_the_promises_of_uneven(sizes, ranks, batch_size, uneven):
    total, parts = sum(sizes), []
    for rank in range(ranks):
        shard = al.Shard(rank, ranks, uneven)
        loader = loader_of(Blocked(sizes), batch_size, shard=shard, transform=with_draw)
        parts.append(batches(loader))
        assert len(parts[-1]) == len(loader)
    rows = [row for part in parts for batch in part for row in batch]
    seen = [index for index, _ in rows]
    assert len({draw for _, draw in rows}) == len(rows)
    if uneven != "exact":
        assert len({tuple(map(len, part)) for part in parts}) == 1
    if uneven == "drop":
        assert len(set(seen)) == len(seen) == total - total % ranks
    else:
        assert set(seen) == set(range(total))
        assert len(seen) == total + (-total % ranks if uneven == "pad" else 0)


def test_ranks_share_only_the_blocks_at_their_ends():
    decoded = []
    for rank in range(4):
        dataset = Blocked([7] * 41)
        flat(loader_of(dataset, shard=al.Shard(rank, 4), drop_last=rank == 0))
        decoded += dataset.decoder.log
    assert len(decoded) <= 41 + 3


@seeded
@given(SIZES, st.integers(1, 3), st.integers(1, 5), st.integers(1, 5), st.data())
def test_any_ranks_state_resumes_exactly_at_any_batch_size(sizes, ranks, before, after, data):
    def make(rank, batch_size):
        shard = al.Shard(rank, ranks)
        return loader_of(Blocked([*sizes, 16]), batch_size, shard=shard, transform=with_draw)

    count = data.draw(st.integers(1, len(make(0, before)) - 1))
    _, state = stop_after(make(0, before), count)
    resumed = make(ranks - 1, after)
    resumed.load_state_dict(state)
    assert flat(resumed) == flat(make(ranks - 1, before))[count * before :]


def test_resuming_decodes_nothing_of_earlier_windows():
    _, state = stop_after(loader_of(Blocked([4] * 20)), 15)
    resumed = loader_of(dataset := Blocked([4] * 20))
    resumed.load_state_dict(state)
    assert len(flat(resumed)) == 20
    assert dataset.cache.loads == 6


@pytest.mark.parametrize(("saved", "loaded"), [(1, 2), (2, 1), (2, 4)])
def test_another_world_size_is_refused_within_an_epoch_only(saved, loaded):
    dataset = Blocked([8] * 8)
    first, second = (loader_of(dataset, shard=al.Shard(0, size)) for size in (saved, loaded))
    with pytest.raises(StateError, match=f"world_size is {saved} there and {loaded} here"):
        second.load_state_dict(stop_after(first, 2)[1])
    second.load_state_dict(stop_after(first, None)[1])
    assert second.position == (2, 0)


def test_another_window_other_blocks_and_damage_are_refused():
    shard = al.Shard(0, 2)
    _, state = stop_after(loader_of(Blocked([8] * 8), shard=shard), 1)
    with pytest.raises(StateError, match="window is 2 there and 3 here"):
        loader_of(Blocked([8] * 8), window=3, shard=shard).load_state_dict(state)
    with pytest.raises(StateError, match="order blocks is"):
        loader_of(Blocked([4] * 16), shard=shard).load_state_dict(state)
    with pytest.raises(StateError, match="damaged"):
        loader_of(Blocked([8] * 8), shard=shard).load_state_dict(state | {"position": 7})


def test_a_samplers_own_place_is_followed_only_without_a_shard():
    dataset = Blocked([8] * 8)
    sampler = BlockShuffle(dataset, window=2)
    order = list(pickle.loads(pickle.dumps(sampler)))
    sampler.load_state_dict(sampler.state_dict() | {"position": 6})
    assert flat(al.DataLoader(dataset, 4, sampler=sampler)) == order[6:]
    with pytest.raises(StateError, match="resume from the loader's state"):
        flat(al.DataLoader(dataset, 4, sampler=sampler, shard=al.Shard(0, 2)))


def saved_loader():
    shard = al.Shard(1, 2)
    return loader_of(Blocked([5, 3, 0, 8, 4, 4, 7]), 3, seed=7, shard=shard, transform=with_draw)


def test_a_saved_state_of_version_1_resumes():
    saved, loader = json.loads(SAVED.read_text()), saved_loader()
    loader.load_state_dict(saved["state"])
    loader.load_state_dict(loader.state_dict())
    assert flat(loader) == saved["rest"]


@pytest.mark.filterwarnings("ignore:This block shuffle mixes only")
def test_the_order_is_fixed():
    assert list(BlockShuffle(Blocked([3, 1, 4, 2, 2]), window=2, seed=7)) == [
        11,
        10,
        3,
        4,
        6,
        7,
        5,
        9,
        0,
        8,
        2,
        1,
    ]
    large = BlockShuffle(Blocked([10**6] * 10**4), seed=7)
    large.load_state_dict(large.state_dict() | {"epoch": 3, "position": 9 * 10**9})
    assert list(islice(large, 3)) == [5794990222, 9988288379, 9988673211]


VIEWS = {
    "slice": lambda data: data[13:171],
    "stride": lambda data: data[3::4],
    "reversed": lambda data: data[::-3],
    "repeats": lambda data: Subset(data, [199, 5, 5, 42, 6, 198]),
    "split": lambda data: data.split([0.7, 0.3])[0],
    "slice of a split": lambda data: data.split([0.7, 0.3])[0][10:90],
    "concat": lambda data: data[:50] + data[:0] + data[100:].split([0.5, 0.5])[1],
    "map": lambda data: data[5:].map(int),
    "enumerate": lambda data: Enumerate(data[5:]).map(lambda pair: pair[1]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_keep_their_blocks(name):
    view = VIEWS[name](Blocked([10] * 20))
    rows = flat(loader_of(view, window=1))
    assert sorted(rows) == sorted(view[index] for index in range(len(view)))
    blocks = np.array(rows) // 10
    assert np.count_nonzero(np.diff(blocks)) + 1 == len(set(blocks))


def test_a_concat_mixes_in_a_part_without_blocks():
    view = Concat([Blocked([10] * 10), np.arange(100, 200)])
    rows = flat(loader_of(view, window=5))
    assert sorted(rows) == list(range(200))
    assert 20 < sum(row >= 100 for row in rows[:100]) < 80
    assert readers_of(Concat([np.arange(3), ArrayDataset(np.arange(3))])).blocks is None


def test_the_parts_of_a_concat_reserve_room_for_a_large_window():
    parts = [Blocked([10] * 60, row_bytes=MIB) for _ in range(3)]
    flat(loader_of(Concat(parts), 10, window=60, prefetch=2))
    assert [part.cache.loads for part in parts] == [60] * 3


def test_a_subclass_with_fewer_samples_has_no_blocks_beyond_them():
    class Short(Blocked):
        def __len__(self):
            return 25

    assert sorted(flat(loader_of(Short([10] * 5)))) == list(range(25))
