"""Without workers, the loader does what torch's does."""

import copy
import inspect
import pickle
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

from asyncloader.errors import UsageError
from asyncloader.torch import DataLoader
from tests.torch.programs import Counting, Noisy, OwnGenerator, Shuffled, plain, seed


class Batched(Noisy):
    def __getitems__(self, keys):
        return [-key for key in keys]


class Faulty(data.IterableDataset):
    """Its iterator has only `__next__`, and goes on after an error."""

    def __iter__(self):
        numbers = iter(range(11))
        return type("Iterator", (), {"__next__": lambda _: 12 // (next(numbers) - 5)})()


def outcomes(loader):
    iterator = iter(loader)
    while True:
        try:
            yield plain(next(iterator))
        except StopIteration:
            return
        except (ZeroDivisionError, IndexError, TypeError) as error:
            yield repr(error)


def run(make, cls):
    seed()
    loader = make(cls)
    return [(outcome, torch.rand(()).item()) for _ in range(2) for outcome in outcomes(loader)]


def generator():
    return torch.Generator().manual_seed(1)


PROGRAMS = {
    "shuffle": lambda cls: cls(Noisy(), 4, True),
    "generator": lambda cls: cls(Noisy(), 11, True, generator=generator()),
    "drop_last": lambda cls: cls(Noisy(), 4, sampler=OwnGenerator(), drop_last=True),
    "keys": lambda cls: cls(Noisy(), batch_sampler=[["a", "b"], [(1, 2)]]),
    "unbatched": lambda cls: cls([np.ones(2), (1, np.zeros(1))], None),
    "getitems": lambda cls: cls(Batched(), 4, True, collate_fn=tuple),
    "stream": lambda cls: cls(Shuffled(), 4),
    "stream drop_last": lambda cls: cls(Counting(), 4, drop_last=True),
    "stream unbatched": lambda cls: cls(Shuffled(), None),
    "stream error": lambda cls: cls(Faulty(), 2),
    "error": lambda cls: cls([1, 2], sampler=[0, 5, 1]),
    "pipe": lambda cls: cls(IterableWrapper(range(22)).shuffle().sharding_filter(), 4, True),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_batches_errors_and_draws_are_torchs(name):
    assert run(PROGRAMS[name], DataLoader) == run(PROGRAMS[name], data.DataLoader) != []


def tensors():
    return data.TensorDataset(torch.rand(22, 2, 3, 3), torch.arange(22), torch.rand(3, 22).T)


GATHERED = {
    "whole": lambda cls: cls(tensors(), 4, True),
    "split": lambda cls: cls(data.random_split(tensors(), [15, 7])[0], 4, True),
    "nested": lambda cls: cls(
        data.Subset(data.Subset(tensors(), torch.randperm(22)), np.arange(3, 12)), 4, True
    ),
    "tensor keys": lambda cls: cls(tensors(), batch_sampler=torch.randperm(22).split(5)),
}
LAST = torch.channels_last
NOT_GATHERED = {
    "bad keys": lambda cls: cls(tensors(), batch_sampler=[[-1, 2], [22], [True], [1.0], []]),
    "channels last": lambda cls: cls(
        data.TensorDataset(torch.rand(8, 3, 2, 2).contiguous(memory_format=LAST)), 4
    ),
    "one channel last": lambda cls: cls(
        data.TensorDataset(torch.rand(8, 2, 2, 1).permute(0, 3, 1, 2)), 4
    ),
    "gradients": lambda cls: cls(data.TensorDataset(torch.rand(8, requires_grad=True)), 4),
    "subclass": lambda cls: cls(
        type("Own", (data.TensorDataset,), {"__getitem__": lambda _, i: i})(torch.rand(8)), 4
    ),
}


@pytest.mark.parametrize("name", GATHERED)
def test_a_tensor_dataset_is_read_a_batch_at_a_time(name, monkeypatch):
    expected = run(GATHERED[name], data.DataLoader)
    monkeypatch.delattr(data.TensorDataset, "__getitem__")
    assert run(GATHERED[name], DataLoader) == expected


@pytest.mark.parametrize("name", NOT_GATHERED)
def test_a_tensor_dataset_that_a_gather_would_change_is_read_as_torch_does(name):
    assert run(NOT_GATHERED[name], DataLoader) == run(NOT_GATHERED[name], data.DataLoader)


def test_user_code_runs_when_asked_in_the_callers_thread_and_grad_mode():
    seen = []
    loader = DataLoader(
        range(9), collate_fn=lambda _: seen.append((threading.get_ident(), torch.is_grad_enabled()))
    )
    iterator = iter(loader)
    next(iterator)
    with torch.no_grad():
        next(iterator)
    assert seen == [(threading.get_ident(), True), (threading.get_ident(), False)]


def test_iterators_live_side_by_side_with_the_options_that_they_began_with():
    loader = DataLoader[int](range(4), 2)
    first = iter(loader)
    loader.collate_fn = sum
    assert len(first) == 2
    assert [(a.tolist(), b) for a, b in zip(first, loader, strict=True)] == [
        ([0, 1], 1),
        ([2, 3], 5),
    ]


def test_it_has_torchs_arguments_and_rules():
    ours, theirs = (inspect.signature(cls).parameters for cls in (DataLoader, data.DataLoader))
    assert [(p.name, p.kind, p.default) for p in theirs.values()] == [
        (p.name, p.kind, p.default) for p in ours.values()
    ][: len(theirs)]
    with pytest.raises(ValueError, match="should not be set"):
        DataLoader(range(4)).batch_size = 2
    with pytest.raises(AssertionError, match="timeout needs num_workers"):
        iter(DataLoader(range(4), timeout=1))
    with pytest.raises(UsageError, match="Own overrides _get_iterator"):
        iter(type("Own", (DataLoader,), {"_get_iterator": iter})(range(4)))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_loader_in_use_can_be_copied(clone):
    loader = DataLoader(range(4), 2)
    iterator = iter(loader)
    next(iterator)
    other = clone(loader)
    assert [batch.tolist() for batch in other] == [[0, 1], [2, 3]]
    assert (loader.stats().batches, other.stats().batches) == (1, 2)
    with pytest.raises(NotImplementedError):
        clone(iterator)


def test_a_subclass_keeps_its_own_device_and_finalizer():
    finalized = []

    class Own(DataLoader):
        def __init__(self):
            self.device = "meta"
            super().__init__(range(4), 2)

        def __del__(self):
            finalized.append(self.device)

    loader = Own()
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert finalized == []
    del loader
    assert finalized == ["meta"]


def test_lightning_can_make_it_again():
    from lightning.pytorch.utilities.data import _update_dataloader

    again = _update_dataloader(DataLoader(range(4), 2, device="cpu"), [3, 2, 1])
    assert (type(again), again.device) == (DataLoader, "cpu")
    assert [batch.tolist() for batch in again] == [[3, 2], [1]]


def test_its_warnings_are_torchs():
    class Short(Shuffled):
        def __len__(self):
            return 21

    def warned(cls):
        loader = cls(dataset, None, pin_memory=True, pin_memory_device="cuda")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert len(loader) + 1 == sum(1 for _ in loader)
        return [(each.category, str(each.message)) for each in caught]

    dataset = Short()
    assert warned(DataLoader) == warned(data.DataLoader) != []


def test_the_verdict_names_an_argument_of_this_class(monkeypatch):
    now = [0.0]
    for module in ("_iterator", "_in_process", "_keys"):
        monkeypatch.setattr(f"asyncloader.torch.{module}.perf_counter", lambda: now[0])

    def stats_with_a_step_of(seconds):
        def collate(samples):
            now[0] += 1

        loader = DataLoader(range(20), 2, collate_fn=collate)
        for _ in loader:
            now[0] += seconds
        return loader.stats()

    starved = stats_with_a_step_of(1)
    assert (starved.items, starved.batches, starved.stages["collate"].busy) == (20, 10, 10)
    assert "bottleneck: collate; it runs between your steps: pass num_workers=" in str(starved)
    assert stats_with_a_step_of(100).bottleneck == "consumer"


def test_the_package_alone_does_not_import_torch():
    program = "import asyncloader, sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
