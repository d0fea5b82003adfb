"""What the constructor refuses, and what a loader says about itself."""

import threading

import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import Gate, eventually

BAD = {
    "batch_size": [0, -1, 2.0, "8", True],
    "shuffle": ["yes", 2],
    "seed": [-1, 2**64, 0.5, "0"],
    "drop_last": ["no"],
    "sampler": [5, "random"],
    "batch_sampler": [5, "abc"],
    "shard": [(0, 2), 1],
    "transform": [5, [abs, None], "abs"],
    "num_workers": [-1, 1.5, True],
    "executor": ["fork", 3],
    "concurrency": [0, 1.5],
    "on_error": ["skip"],
    "collate_fn": [5],
    "batch_transform": [5, [abs, 5]],
    "prefetch": [0, -1, 2.5],
    "in_order": ["no"],
    "timeout": [-1, "1", float("nan"), True],
    "background": ["no"],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in BAD.items() for value in values], ids=repr
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=name) as caught:
        al.DataLoader(range(9), **{name: value})
    assert isinstance(caught.value, al.LoaderError)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "shuffle": True},
        {"batch_sampler": [[0]], "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "drop_last": True},
        {"batch_size": None, "drop_last": True},
    ],
    ids=" ".join,
)
def test_options_that_contradict_are_both_named(options):
    with pytest.raises(al.LoaderError) as caught:
        al.DataLoader(range(9), **options)
    assert all(name in str(caught.value) for name in options)


@pytest.mark.parametrize("kind", kinds.STREAMS)
@pytest.mark.parametrize(
    ("name", "value"), [("shuffle", True), ("sampler", [0]), ("batch_sampler", [[0]])]
)
def test_a_stream_takes_no_order(kind, name, value):
    with pytest.raises(ValueError, match=name):
        al.DataLoader(kind(9), **{name: value})


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("pin_memory", "device"),
        ("pin_memory_device", "device"),
        ("worker_init_fn", "al.rng()"),
        ("prefetch_factor", "prefetch="),
        ("generator", "seed"),
        ("persistent_workers", "leave it out"),
        ("multiprocessing_context", "executor"),
        ("shufle", "shuffle"),
    ],
)
def test_torchs_other_options_name_their_replacement(name, replacement):
    with pytest.raises(TypeError, match=name) as caught:
        al.DataLoader(range(9), **{name: True})
    assert replacement in str(caught.value)


@pytest.mark.parametrize("dataset", [None, 5, "data/train.npy", {"x": [1, 2]}, kinds.Indexed])
def test_what_is_no_dataset_is_refused(dataset):
    with pytest.raises(al.LoaderError):
        al.DataLoader(dataset)


def test_a_sampler_for_a_longer_dataset_is_refused():
    with pytest.raises(al.LoaderError, match="12"):
        al.DataLoader(range(9), sampler=al.samplers.Random(12))


def test_members_show_the_resolved_options():
    dataset, sampler = kinds.Indexed(9), [1, 2]
    loader = al.DataLoader(dataset, 4, sampler=sampler)
    assert loader.dataset is dataset
    assert loader.sampler is sampler
    assert loader.batch_size == loader.options.batch_size == 4
    assert loader.options.prefetch >= 1
    assert "Indexed" in repr(loader)
    assert "\n" not in repr(loader)


def test_options_cannot_be_changed():
    loader = al.DataLoader(range(9), 4)
    for owner in (loader, loader.options):
        with pytest.raises(AttributeError):
            owner.batch_size = 2


@pytest.mark.parametrize("kind", kinds.ALL)
def test_stats_count_every_stage_over_all_epochs(front, kind):
    loader = front.loader(kind(10), 4)
    front.take(loader)
    first = loader.stats()
    front.take(loader)
    for stats, epochs in [(first, 1), (loader.stats(), 2)]:
        assert list(stats.stages) == ["sampler", "fetch", "collate", "transfer"]
        stages = list(stats.stages.values())[kind in kinds.STREAMS :]  # a stream has no sampler
        counts = {(stage.items, stage.batches) for stage in stages}
        assert counts == {(10 * epochs, 3 * epochs)}
        assert stats.stages["fetch"].busy > 0
        assert not stats.skipped


def test_stats_show_the_queue_before_a_stuck_stage(sync):
    with Gate(1) as gate:
        loader = sync.loader(kinds.Indexed(99, gate), 1, prefetch=5)
        batches = iter(loader)
        next(batches)
        eventually(lambda: loader.stats().stages["fetch"].queue_depth == 4)
        assert 4 <= loader.stats().stages["fetch"].peak_queue_depth <= 5


@pytest.mark.parametrize(
    ("slow", "bottleneck"),
    [("transform", "fetch"), ("batch_transform", "collate"), ("step", "consumer")],
)
def test_the_bottleneck_is_where_the_time_goes(sync, slow, bottleneck):
    def dawdle(value):
        threading.Event().wait(0.02)
        return value

    loader = sync.loader(range(6), **({} if slow == "step" else {slow: dawdle}))
    for batch in loader:
        if slow == "step":
            dawdle(batch)
    stats = loader.stats()
    assert stats.bottleneck == bottleneck
    assert stats.plan in str(stats)
    assert all(stage in str(stats) for stage in stats.stages)


def test_the_plan_shows_one_hop_for_fetch_and_collate():
    plan = al.DataLoader(kinds.Indexed(9), num_workers=4).stats().plan
    assert plan.startswith("sampler | fetch+collate")
    assert plan.count("thread") == 1
    assert "(4 threads)" in plan
