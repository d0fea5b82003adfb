"""What the constructor refuses, and what a loader says about itself."""

import pytest

import asyncloader as al
from tests.loader import kinds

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
    "executor": ["spawn", 3],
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
