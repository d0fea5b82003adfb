"""What torch's loader accepts gives the same batches here."""

import warnings

import numpy as np
import pytest
import torch

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import draw, notes, plain, saved


class Echo(torch.utils.data.Dataset):
    """A sample is its key."""

    def __len__(self):
        return 4

    def __getitem__(self, key):
        if key == "bad":
            raise ValueError("bad sample")
        return key


class Columns(Echo):
    def __getitems__(self, indices):
        return {"x": torch.tensor(indices, dtype=torch.int64)}


class Pair(Echo):
    def __getitems__(self, indices):
        return torch.tensor(indices), torch.tensor(indices) * 2


def identity(batch):
    return batch


def same_as_torch(front, dataset, **options):
    expected = list(torch.utils.data.DataLoader(dataset, **options))
    got = list(front.iter(front.loader(dataset, **options)))
    assert repr(got) == repr(expected)


@pytest.mark.parametrize("dataset", [Columns(), Pair(), torch.utils.data.Subset(Pair(), [3, 0])])
def test_getitems_may_return_the_batch_for_a_collate_fn(front, dataset):
    same_as_torch(front, dataset, batch_size=2, collate_fn=identity)


def test_getitems_must_return_samples_for_the_default_collate(sync):
    with pytest.raises(al.errors.DataError, match="collate_fn of your own"):
        sync.take(sync.loader(Columns(), 2))


KEYS = [
    {"batch_sampler": [[(0, 8), (1, 8)], [(2, 16), (3, 16)]]},
    {"batch_sampler": [[[0, 8], [1, 8]], ["a", 1]]},
    {"sampler": ["a", "b", "c"], "batch_size": 2},
    {"sampler": [-1, 101, 2**70, 0], "batch_size": 2},
    {"sampler": [(0, 8), slice(1, 3)], "batch_size": None},
]


@pytest.mark.parametrize("options", KEYS)
def test_a_samplers_own_keys_reach_getitem(front, options):
    same_as_torch(front, Echo(), collate_fn=identity, **options)


def test_own_keys_and_empty_batches_reach_worker_processes(sync):
    class Keyed:
        def __len__(self):
            return 4

        def __getitem__(self, key):
            return key

    batches = [[(0, 8), "a"], [], [1]]
    options = {"batch_sampler": batches, "collate_fn": list, "executor": "process"}
    assert sync.take(sync.loader(Keyed(), num_workers=1, **options)) == batches


def test_own_keys_resume_and_another_order_is_refused(sync):
    def make(keys):
        return sync.loader(Echo(), 2, sampler=keys, collate_fn=list)

    keys = [(0, 8), 1, "c", 3, "e"]
    loader = make(keys)
    sync.take(loader, 2)
    same, other = make(keys), make([(0, 9), *keys[1:]])
    same.load_state_dict(saved(loader))
    other.load_state_dict(saved(loader))
    assert sync.take(same) == [["e"]]
    with pytest.raises(al.errors.StateError, match="another order"):
        sync.take(other)


def test_a_bad_key_is_named_skipped_or_replaced_from_its_batch(sync):
    options = {"batch_sampler": [[("a", 1), "bad"]], "collate_fn": list}
    _, error = sync.until_error(sync.loader(Echo(), **options), ValueError)
    assert "at sample 'bad'" in notes(error)
    skipping = sync.loader(Echo(), on_error=al.Skip(), **options)
    assert sync.take(skipping) == [[("a", 1)]]
    assert skipping.stats().skipped[0].index == "bad"
    replacing = sync.loader(Echo(), on_error=al.Skip(replace=True), **options)
    assert sync.take(replacing) == [[("a", 1), ("a", 1)]]


@pytest.mark.parametrize("dataset", [np.arange(4), kinds.Batched(4), [0, 1, 2, 3]])
def test_a_dataset_that_needs_indices_refuses_other_keys(sync, dataset):
    with pytest.raises(al.errors.OptionTypeError, match=r"\(0, 8\), which is not an integer"):
        sync.take(sync.loader(dataset, batch_sampler=[[(0, 8)]]))


POISSON = [[0, 1], [], [], [2], []]


@pytest.mark.parametrize("dataset", [Echo(), Columns()])
def test_an_empty_batch_goes_to_the_collate_fn(front, dataset):
    same_as_torch(front, dataset, batch_sampler=POISSON, collate_fn=identity)


@pytest.mark.parametrize("options", [{}, {"transform": int}, {"on_error": al.Skip()}])
@pytest.mark.parametrize(
    "kind", [kinds.AsyncIndexed, kinds.Items, kinds.Batched, kinds.AsyncBatched, np.arange]
)
def test_every_kind_of_dataset_gives_empty_batches(sync, kind, options):
    loader = sync.loader(kind(4), batch_sampler=POISSON, collate_fn=list, **options)
    assert sync.take(loader) == POISSON


@pytest.mark.parametrize("stop", range(1, 5))
def test_empty_batches_come_once_after_a_resume(sync, stop):
    first, second = (sync.loader(Echo(), batch_sampler=POISSON, collate_fn=list) for _ in "12")
    sync.take(first, stop)
    second.load_state_dict(saved(first))
    assert plain(sync.run(second.peek())) == POISSON[stop]
    assert sync.take(second) == POISSON[stop:]


def test_ranks_take_equally_many_steps_over_empty_batches(sync):
    options = {"batch_sampler": POISSON[:4], "collate_fn": list}
    shares = [sync.take(sync.loader(Echo(), shard=al.Shard(r, 2), **options)) for r in (0, 1)]
    assert shares == [[[0, 1], []], [[], [2]]]


class WithHelper(Echo):
    def get_batch(self, indices):
        return torch.arange(4)[indices]

    def __getitem__(self, index):
        return self.get_batch(index) + 100


def test_a_get_batch_that_hides_getitem_is_named(sync):
    with pytest.warns(UserWarning, match="WithHelper through its get_batch") as caught:
        loader = sync.loader(WithHelper(), 4)
    assert caught[0].filename.endswith("support.py")
    assert sync.take(loader) == [[0, 1, 2, 3]]
    assert sync.take(sync.loader(WithHelper(), 4, collate_fn=list)) == [[100, 101, 102, 103]]

    class Deliberate(WithHelper, al.datasets.Dataset):
        pass

    assert sync.take(sync.loader(Deliberate(), 4)) == [[0, 1, 2, 3]]


DRAWS = {
    "torch": lambda _: torch.rand(()).item(),
    "np.random": lambda _: np.random.rand(),
}


@pytest.mark.parametrize("place", ["dataset", "stream", "transform", "batch_transform"])
@pytest.mark.parametrize("name", DRAWS)
def test_global_draws_on_a_thread_are_reported_once(sync, name, place):
    data = {"dataset": kinds.Indexed(4, DRAWS[name]), "stream": kinds.Stream(4, DRAWS[name])}
    options = {} if place in data else {place: DRAWS[name]}
    loader = sync.loader(data.get(place, range(4)), 2, **options)
    with pytest.warns(UserWarning, match=f"generator of {name} on.*al.rng") as caught:
        sync.take(loader)
        sync.take(loader)
    assert len(caught) == 1


def test_repeatable_draws_are_not_reported(sync):
    sampler = torch.utils.data.RandomSampler(range(8))
    with warnings.catch_warnings(action="error"):
        for _ in sync.loader(kinds.Indexed(8, draw), 2, sampler=sampler):
            torch.rand(1)
        assert len(sync.take(sync.loader(kinds.Indexed(8, DRAWS["torch"]), 2, num_workers=0))) == 4
