"""A state continues the unbroken run, or is refused."""

import functools
import io
import json
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils import data

import asyncloader as al
from asyncloader.errors import StateError
from asyncloader.torch import DataLoader
from tests.torch.programs import Counting, Noisy, OwnGenerator, Shuffled, plain, seed


class Tallying(Noisy):
    reads = 0

    def __getitem__(self, key):
        self.reads += 1
        return key, self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class Resuming(data.IterableDataset):
    """It takes a state up as a pass begins, and keeps its count after the end."""

    given = start = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        for number in range(self.given, 22):
            self.given += 1
            yield number

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


class LateGenerator(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        yield from range(9)
        yield from self.rng.sample(range(9, 22), 13)


def torchdata_sampler():
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return StatefulDistributedSampler(range(44), 2, 0)


def hugging_face():
    import datasets

    rows = datasets.Dataset.from_dict({"x": list(range(22))})
    return rows.to_iterable_dataset(num_shards=3)


def generator():
    return torch.Generator().manual_seed(1)


LOADERS = {
    "shuffle": lambda: DataLoader(Noisy(), 4, True),
    "generator": lambda **k: DataLoader(Noisy(), 11, True, generator=generator(), **k),
    "own generator": lambda: DataLoader(Noisy(), 4, sampler=OwnGenerator()),
    "stateful sampler": lambda: DataLoader(Noisy(), 4, sampler=Counting()),
    "even stateful sampler": lambda: DataLoader(Noisy(), 11, sampler=Counting()),
    "torchdata sampler": lambda: DataLoader(Noisy(), 4, sampler=torchdata_sampler()),
    "stateful dataset": lambda: DataLoader(Tallying(), 4, True),
    "stream": lambda: DataLoader(Shuffled(), 4),
    "stream with a generator": lambda: DataLoader(LateGenerator(), 4),
    "stateful stream": lambda: DataLoader(Counting(), 4),
    "even stateful stream": lambda: DataLoader(Counting(), 11),
    "resuming stream": lambda: DataLoader(Resuming(), 4),
    "resuming sampler": lambda **k: DataLoader(Noisy(), 6, sampler=Resuming(), **k),
    "hugging face": lambda: DataLoader(hugging_face(), 4),
}


def steps(loader, epochs):
    """Each batch with a draw of the model's, and None after each epoch."""
    for _ in range(epochs):
        for batch in loader:
            yield plain(batch), torch.rand(()).item()
        yield None


WITH_A_WORKER = ["generator", "resuming sampler"]


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in LOADERS), *((name, {"num_workers": 1}) for name in WITH_A_WORKER)],
    ids=str,
)
def test_a_resume_at_any_point_continues_the_unbroken_run(name, options):
    make = functools.partial(LOADERS[name], **options)
    seed()
    loader, unbroken, saved = make(), [], []
    for step in steps(loader, 3):
        unbroken += [step] if step else []
        generators = torch.get_rng_state(), np.random.get_state(), random.getstate()
        saved.append((len(unbroken), json.dumps(loader.state_dict()), generators))
    seed()
    assert [step for step in steps(make(), 3) if step] == unbroken, "state_dict() drew"
    for done, state, generators in saved[: 2 * len(saved) // 3]:
        seed(99)
        loader = make()
        loader.load_state_dict({**json.loads(state), "_iterator_finished": False})
        torch.set_rng_state(generators[0])
        np.random.set_state(generators[1])
        random.setstate(generators[2])
        loops = 3 - done // (len(unbroken) // 3)
        assert [step for step in steps(loader, loops) if step] == unbroken[done:]


def lists(batches):
    return [batch.tolist() for batch in batches]


def state_after(count, loader):
    for _ in islice(loader, count):
        torch.rand(())
    return loader.state_dict()


@pytest.mark.parametrize("make", [torchdata_sampler, OwnGenerator, Counting])
def test_a_state_survives_a_resume_that_delivers_nothing(make):
    loaders = [DataLoader(range(44), 4, sampler=make()) for _ in range(4)]
    state = state_after(2, loaders[0])
    loaders[1].load_state_dict(state)
    assert loaders[1].state_dict() == state
    iter(loaders[1])
    loaders[2].load_state_dict(loaders[1].state_dict())
    assert lists(loaders[2]) == lists(loaders[3])[2:]


def test_a_stateful_stream_is_not_read_again():
    loader = DataLoader(Counting(), 4)
    loader.load_state_dict(state_after(5, DataLoader(Counting(), 4)))
    assert (lists(loader), loader.dataset.reads) == ([[20, 21]], 2)


def distributed(rank, epoch=0):
    sampler = data.DistributedSampler(range(16), 2, rank)
    sampler.set_epoch(epoch)
    return DataLoader(range(16), 2, sampler=sampler)


def test_another_rank_resumes_in_the_saved_epoch_of_its_own_sampler(monkeypatch):
    state, expected = state_after(1, distributed(0, epoch=3)), lists(distributed(1, epoch=3))
    monkeypatch.setattr("asyncloader.torch._position.ranks", lambda: (1, 1))
    (loader := distributed(1)).load_state_dict(state)
    assert lists(loader) == expected[1:]


def test_set_epoch_counts_even_after_iter_when_a_state_ends_an_epoch():
    (loader := distributed(0)).load_state_dict(state_after(4, distributed(0, epoch=3)))
    iterator = iter(loader)
    loader.sampler.set_epoch(4)
    assert lists(iterator) == lists(distributed(0, epoch=4))


def test_what_belongs_to_one_rank_is_not_given_to_another_silently(monkeypatch):
    shuffled, stream = (LOADERS[name]() for name in ("shuffle", "stateful stream"))
    for loader in (shuffled, stream):
        loader.load_state_dict(state_after(1, loader))
    monkeypatch.setattr("asyncloader.torch._position.ranks", lambda: (1, 1))
    with pytest.warns(UserWarning, match="that rank's shuffle"):
        iter(shuffled)
    with pytest.raises(StateError, match="another rank's stream"):
        iter(stream)


@pytest.mark.parametrize("size", [None, 2, 4])
def test_persistent_workers_start_afresh_from_the_state_of_an_epochs_end(size):
    make = functools.partial(DataLoader, Resuming(), size, num_workers=2, persistent_workers=True)
    epoch = list(map(plain, loader := make()))
    states = {0: loader.state_dict()}
    states |= {done: loader.state_dict() for done, _ in enumerate(loader, 1)}
    for done in (0, 1, len(epoch) - 1):
        (resumed := make()).load_state_dict(states[done])
        assert list(map(plain, resumed)) == epoch[done:]
        assert list(map(plain, resumed)) == epoch


def test_a_state_from_just_after_a_break_warns_until_each_worker_has_delivered():
    make = functools.partial(DataLoader, Resuming(), 2, num_workers=2, persistent_workers=True)
    epoch = list(map(plain, loader := make()))
    next(iter(loader))
    early, later, *_ = (loader.state_dict() for _ in loader)
    (resumed := make()).load_state_dict(early)
    with pytest.warns(UserWarning, match="after a break"):
        iter(resumed)
    (resumed := make()).load_state_dict(later)
    assert list(map(plain, resumed)) == epoch[2:]


class Raising(Resuming):
    def __init__(self, goes_on):
        self.goes_on = goes_on

    def divide(self, number):
        return 60 // (number - 5)

    def __iter__(self):
        samples = map(self.divide, super().__iter__())
        return samples if self.goes_on else (sample for sample in samples)


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_stateful_streams_state_is_refused_from_its_error_to_its_next_batch(goes_on, options):
    loader, resumed = (DataLoader(Raising(goes_on), 4, **options) for _ in range(2))
    next(iterator := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    states = [loader.state_dict()]
    assert (next(iterator, None) is not None) == goes_on
    if goes_on:
        resumed.load_state_dict(loader.state_dict())
        assert lists(resumed) == lists(iterator) != []
    else:
        states.append(loader.state_dict())
    for state in states:
        with pytest.raises(StateError, match="after Raising had raised an error"):
            resumed.load_state_dict(state)


class Drawing(data.IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return (self.draw() for _ in range(22))


@pytest.mark.parametrize(
    ("loader", "fault"),
    [
        (DataLoader(Drawing(lambda: torch.rand(())), 4), r"generator \(torch\) that other code"),
        (DataLoader(Drawing(random.SystemRandom().random), 4), "dataset Drawing gave other"),
        (DataLoader(Noisy(), 4, sampler=Drawing(lambda: torch.rand(()))), "sampler Drawing gave"),
    ],
)
def test_an_order_that_cannot_be_repeated_is_refused(loader, fault):
    loader.load_state_dict(state_after(3, loader))
    with pytest.raises(StateError, match=fault):
        iter(loader)


@pytest.mark.parametrize(
    ("state", "fault"),
    [
        (lambda: state_after(1, DataLoader(range(8), 4)), "batch_size=4, but this loader has"),
        (lambda: state_after(1, DataLoader(range(9), 2)), r"len\(dataset\)=9"),
        (lambda: DataLoader(range(8), 2, generator=generator()).state_dict(), "has none"),
        (lambda: al.DataLoader(range(8), 2).state_dict(), "not a state of"),
        (lambda: {"format": "asyncloader.torch/1", "position": "2:{"}, "damaged"),
        (lambda: {"format": "asyncloader.torch/1", "position": "2:{}"}, "damaged"),
    ],
)
def test_a_state_of_another_loader_is_refused(state, fault):
    with pytest.raises(StateError, match=fault):
        DataLoader(range(8), 2).load_state_dict(state())


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
def test_a_state_passes_through_torchs_checkpoints(tmp_path):
    loaders = [DataLoader(range(22), 4, True) for _ in range(3)]
    iterator = iter(loaders[0])
    next(iterator)
    torch.save(loaders[0].state_dict(), file := io.BytesIO())
    dcp.save({"loader": loaders[0]}, checkpoint_id=tmp_path)
    loaders[1].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    dcp.load({"loader": loaders[2]}, checkpoint_id=tmp_path)
    assert lists(iterator) == lists(loaders[1]) == lists(loaders[2])


@pytest.mark.parametrize("name", ["shuffle", "stream", "stateful stream"])
def test_a_state_of_version_1_resumes(name):
    example = json.loads(Path(__file__).with_name("states_v1.json").read_text())[name]
    (loader := LOADERS[name]()).load_state_dict(example["state"])
    assert lists(b["key"] if name == "shuffle" else b for b in loader) == example["rest"]
