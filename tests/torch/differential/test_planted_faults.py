"""The comparison finds each of the slips that a loader of our own might make."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch.utils import data

from asyncloader.torch import DataLoader
from tests.torch.differential.programs import random_program
from tests.torch.differential.resuming import check_resume, resumable_program
from tests.torch.differential.running import check


class DrawsOnceMore(data.DataLoader):
    def __iter__(self):
        iterator = super().__iter__()
        torch.rand(())
        return iterator


class ReadsOneAhead(data.DataLoader):
    def __iter__(self):
        def ahead(batches):
            for batch in batches:
                for following in batches:
                    yield batch
                    batch = following
                yield batch

        return ahead(super().__iter__())


class EndsAtAnError(data.DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__())


class TakesMoreKeys(data.DataLoader):
    def __iter__(self):
        self.prefetch_factor += 1
        return super().__iter__()


class SeedsNumPyAsTorch(data.DataLoader):
    def __iter__(self):
        self.worker_init_fn = lambda _: np.random.seed(torch.initial_seed() % 2**32)
        return super().__iter__()


class DoesNotPersist(data.DataLoader):
    def __iter__(self):
        return self._get_iterator()


def _change_tensors(change, batch):
    if type(batch) in (list, tuple):
        return type(batch)(_change_tensors(change, item) for item in batch)
    return change(batch) if isinstance(batch, torch.Tensor) else batch


class LosesStrides(data.DataLoader):
    def __iter__(self):
        return map(functools.partial(_change_tensors, torch.Tensor.contiguous), super().__iter__())


class OverwritesBatches(data.DataLoader):
    def __iter__(self):
        last = None

        def replace(batch):
            nonlocal last
            _change_tensors(torch.Tensor.zero_, last)
            last = copy.deepcopy(batch)
            return last

        return map(replace, super().__iter__())


FAULTS = {
    DrawsOnceMore: lambda p: True,
    ReadsOneAhead: lambda p: not p.workers and not p.bad_samples,
    EndsAtAnError: lambda p: not p.workers,
    TakesMoreKeys: lambda p: p.workers and p.sampler == "drawing",
    SeedsNumPyAsTorch: lambda p: p.workers and "numpy" in p.sample_draws and not p.worker_init,
    DoesNotPersist: lambda p: p.options.get("persistent_workers"),
    LosesStrides: lambda p: not p.workers and p.collate != "record",
    OverwritesBatches: lambda p: not p.workers and not p.collate,
}


@pytest.mark.parametrize("faulty", FAULTS)
def test_the_comparison_finds(faulty):
    programs = (random_program(seed, doubtful=False) for seed in range(400))
    with pytest.raises(AssertionError, match="should have"):
        for program in filter(FAULTS[faulty], programs):
            check(program, faulty)


class IgnoresTheState(DataLoader):
    def load_state_dict(self, state):
        pass


class SeedsWorkersAfresh(DataLoader):
    """Gives the right samples after a resume, with other draws."""

    def load_state_dict(self, state):
        super().load_state_dict(state)
        collate, seeded = self.collate_fn, []

        def collate_and_seed(samples):
            seeded[:] = seeded or [np.random.seed(0)]
            return collate(samples)

        self.collate_fn = collate_and_seed


@pytest.mark.parametrize("faulty", [IgnoresTheState, SeedsWorkersAfresh])
def test_the_comparison_of_resumes_finds(faulty):
    with pytest.raises(AssertionError, match="should have"):
        for program in map(resumable_program, range(200)):
            if program.workers and "numpy" in program.sample_draws and not program.start_method:
                check_resume(program, faulty)
