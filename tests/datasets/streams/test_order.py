"""The order of a stream and its resume, against a plain model."""

import itertools
import json
import random
from pathlib import Path

import pytest

import asyncloader as al
from asyncloader.datasets import JSONLStream
from asyncloader.datasets._streams import lines
from tests.datasets.streams.support import ids, rank_loaders, rows, saved, write_shards

SAVED = Path(__file__).with_name("state_v1.json")


def kept(row):
    return row % 5 != 3


def with_draw(row):
    return row, int(al.rng().integers(10**6))


def model(files, partitions, length, epoch):
    """The (position, id) pairs of an epoch without shuffling."""
    count = min(partitions, len(files))

    def partition(number):
        for lap in itertools.count() if length else [0]:
            for file in files[(number + lap) % count :: count]:
                yield from filter(kept, file)

    pairs = []
    for number in range(count):
        positions = range(number, length or 10**6, count)
        rest = itertools.islice(partition(number), epoch * len(positions) if length else 0, None)
        pairs += zip(positions, rest, strict=False)
    return sorted(pairs)


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(lines, "_LEAST_WINDOW", 4)
    monkeypatch.setattr(lines, "_ALL_WINDOWS", 4)


def draw_stream(draw, folder, *, endless):
    files = write_shards(folder, [draw.randint(1, 25) for _ in range(draw.randint(1, 9))])
    partitions, length = draw.choice([1, 2, 3, 4, 6]), draw.randint(6, 70) if endless else None
    stream = JSONLStream(folder, partitions=partitions, length=length).map(ids).filter(kept)
    return stream, lambda epoch: model(files, partitions, length, epoch)


@pytest.mark.parametrize("case", range(40))
def test_each_rank_gets_its_positions_of_the_models_order(case, tmp_path, small_windows):
    draw = random.Random(case)
    stream, expected = draw_stream(draw, tmp_path, endless=case % 2)
    ranks, workers = draw.randint(1, 4), draw.choice([0, None, 3])
    assert list(stream) == [row for _, row in expected(0)]
    loaders = rank_loaders(stream, draw.randint(1, 7), ranks, num_workers=workers)
    for epoch, (rank, loader) in itertools.product(range(3), enumerate(loaders)):
        batches = list(loader)
        assert rows(batches) == [row for at, row in expected(epoch) if at % ranks == rank]
        assert not stream.length or len(batches) == len(loader)


@pytest.mark.parametrize("case", range(60))
def test_resumes_on_changing_ranks_give_the_unbroken_runs_rows(case, tmp_path, small_windows):
    draw = random.Random(case)
    stream, _ = draw_stream(draw, tmp_path, endless=case % 2)
    stream = stream.map(with_draw)
    options = {"shuffle": case % 3 > 0, "seed": case, "num_workers": draw.choice([0, 2])}
    options["transform"] = with_draw
    (whole,) = rank_loaders(stream, 5, 1, **options)
    expected, states, got = [rows(whole), rows(whole)], None, []
    for last in (False, False, False, True):
        size, ranks = draw.randint(1, 4), draw.randint(1, 4)
        loaders = rank_loaders(stream, size, ranks, **options)
        for loader in loaders if states else ():
            loader.load_state_dict(states)
        # An endless stream's ranks must save after the same step.
        most = ((stream.length or 99) - len(got) - 1) // (size * ranks)
        steps = None if last else min(draw.randint(0, 4), most)
        parts = [
            rows(itertools.islice(loader, steps)) if loader.position[0] == 0 else []
            for loader in loaders
        ]
        before, states = len(got), [saved(loader) for loader in loaders]
        got += rows(parts)
        for rank, part in enumerate(parts if stream.length else ()):
            assert part == expected[0][before + (rank - before) % ranks : len(got) : ranks]
    assert sorted(got) == sorted(expected[0])
    (after,) = rank_loaders(stream, 3, 1, **options)
    after.load_state_dict(states)
    assert rows(after) == expected[1]


@pytest.mark.parametrize("length", [None, 61])
def test_a_rank_resumes_from_its_own_state_after_any_batch(length, tmp_path, small_windows):
    write_shards(tmp_path, [9, 30, 2, 17, 11])
    stream = JSONLStream(tmp_path, partitions=4, length=length).map(ids).filter(kept)
    loader = rank_loaders(stream, 4, 2, shuffle=True)[1]
    steps = [(batch, saved(loader)) for _ in range(3) for batch in loader]
    for done, (_, state) in enumerate(steps[:-4], 1):
        resumed = rank_loaders(stream, 4, 2, shuffle=True)[1]
        resumed.load_state_dict(state)
        rest = [*resumed, *resumed]
        assert rest[:4] == [batch for batch, _ in steps[done : done + 4]]


def test_a_shuffle_mixes_files_and_rows_anew_for_each_epoch_and_seed(tmp_path):
    files = write_shards(tmp_path, [40] * 12)
    stream = JSONLStream(tmp_path, partitions=2).map(ids)
    loader, other = (rank_loaders(stream, 16, 1, shuffle="blocks", seed=s)[0] for s in (0, 1))
    orders = [rows(loader), rows(loader), rows(other)]
    assert all(sorted(order) == rows(files) for order in orders)
    assert len({tuple(row // 1000 for row in order) for order in orders}) == 3
    assert len({tuple(row for row in order if row < 1000) for order in orders}) == 3


@pytest.mark.parametrize(("uneven", "count"), [("pad", 8), ("drop", 7)])
def test_all_ranks_take_the_same_steps(uneven, count, tmp_path):
    files = write_shards(tmp_path, [50] * 4)
    stream = JSONLStream(tmp_path, length=29).map(ids).filter(kept)
    for rank, loader in enumerate(rank_loaders(stream, 7, 4, uneven)):
        for epoch in range(2):
            own, got = [row for _, row in model(files, 4, 29, epoch)][rank::4], rows(loader)
            assert len(got) == count
            assert got[: len(own)] == own[:count]


def test_a_rank_maps_only_its_share_and_a_resume_nothing_earlier(tmp_path):
    write_shards(tmp_path, [600] * 4)
    seen = []
    stream = JSONLStream(tmp_path, length=2000).map(ids).map(lambda row: seen.append(row) or row)
    loader, resumed = (rank_loaders(stream, 10, 2, num_workers=0)[1] for _ in range(2))
    had = rows(itertools.islice(loader, 40))
    assert {row // 1000 for row in seen} == {1, 3}
    seen.clear()
    resumed.load_state_dict(saved(loader))
    assert next(iter(resumed))[:2] == [1200, 3200]
    assert set(seen).isdisjoint(had)


def test_a_later_epoch_is_exact_without_cursors_and_warns_of_the_cost(tmp_path):
    files = write_shards(tmp_path, [900, 500])
    stream = JSONLStream(tmp_path, length=11_000).map(ids).filter(kept)
    (loader,) = rank_loaders(stream, 4, 1)
    loader.set_epoch(1)
    with pytest.warns(UserWarning, match="begins 11,000 rows after"):
        assert next(iter(loader)) == [row for _, row in model(files, 2, 11_000, 1)[:4]]


def test_a_state_saved_by_the_first_release_resumes(tmp_path):
    write_shards(tmp_path, [300] * 5)
    for file in sorted(tmp_path.iterdir()):  # a compressor's output may change, and so its size
        with al.datasets.open_files(file)[0].open(decompress=True) as text:
            file.with_suffix("").write_bytes(text.read())
    for case in json.loads(SAVED.read_text()):
        stream = JSONLStream(tmp_path / "*.jsonl", partitions=2, length=case["length"]).map(ids)
        stream = stream.map(lambda row: [row, int(al.rng().integers(1000))])
        (loader,) = rank_loaders(stream, 4, 1, shuffle=True, seed=7)
        loader.load_state_dict(case["state"])
        assert rows(loader)[::100] == case["every_100th"]


def test_a_state_of_other_files_or_a_damaged_one_is_refused(tmp_path):
    write_shards(tmp_path, [9, 9, 9])
    (loader,) = rank_loaders(JSONLStream(tmp_path), 2, 1)
    next(iter(loader))
    state = saved(loader)
    with pytest.raises(al.errors.StateError, match="partitions is 3 there and 2 here"):
        al.DataLoader(JSONLStream(tmp_path, partitions=2), 2).load_state_dict(state)
    for old, new, message in [
        ("[0,0,0,0]", "[0,0]", "damaged"),
        ('"next":2', '"next":-2', "damaged"),
        ('"format":1', '"format":2', "has format 2"),
    ]:
        assert old in state["version"]
        with pytest.raises(al.errors.StateError, match=message):
            loader.load_state_dict(state | {"version": state["version"].replace(old, new)})
    write_shards(tmp_path, [9, 90, 9])
    with pytest.raises(al.errors.StateError, match="sizes"):
        al.DataLoader(JSONLStream(tmp_path), 2).load_state_dict(state)


def test_options_that_cannot_work_are_refused_or_warned_of(tmp_path):
    write_shards(tmp_path, [5] * 4)
    stream = JSONLStream(tmp_path)
    with pytest.raises(al.errors.OptionError, match='uneven="exact"'):
        al.DataLoader(stream, shard=al.Shard(0, 2))
    with pytest.raises(al.errors.OptionError, match="no indices"):
        al.DataLoader(stream, sampler=[0])
    with pytest.raises(al.errors.OptionError, match="pass partitions=3"):
        al.DataLoader(JSONLStream(tmp_path, length=3))
    with pytest.raises(TypeError, match="length="):
        len(al.DataLoader(stream))
    with pytest.raises(al.errors.UsageError, match="cannot seek"):
        al.DataLoader(stream).seek(0, 1)
    with pytest.warns(UserWarning, match="4 partitions, which 6 ranks .* so 3 ranks"):
        al.DataLoader(stream, shard=al.Shard(0, 6, "exact"))
