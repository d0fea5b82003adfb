"""Data, and the ranks' means of comparing what they saw."""

import contextlib

import torch
import torch.distributed as distributed
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState

import asyncloader as al
from asyncloader.torch import DataLoader

SIZE = 27  # neither the batch size nor two ranks divide it
BATCH = 4
EVERY_SAMPLE = list(range(SIZE))


class Crash(Exception):
    pass


class Numbers(torch.utils.data.Dataset):
    """A sample has its index, and with `draws` a number from torch's global generator."""

    def __init__(self, size=SIZE, draws=False):
        self.size, self.draws = size, draws

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        draw = torch.rand(()) if self.draws else torch.zeros(())
        return {"index": torch.tensor(index), "draw": draw}


class Stream(torch.utils.data.IterableDataset):
    """It has no length and no state."""

    def __init__(self, size=SIZE):
        self.numbers = Numbers(size)

    def __iter__(self):
        return (self.numbers[index] for index in range(len(self.numbers)))


class ResumableStream:
    """It has no length, and another order in each epoch."""

    def __init__(self):
        self.epoch = self.next = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        while self.next < SIZE:
            self.next += 1
            yield Numbers()[(self.next + 5 * self.epoch) % SIZE]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def native(**options):
    return al.DataLoader(Numbers(), BATCH, **options)


def drop_in(**options):
    return DataLoader(Numbers(), batch_size=BATCH, **options)


def with_workers(**options):
    return DataLoader(Numbers(draws=True), batch_size=BATCH, num_workers=2, **options)


def noted(batch):
    return list(zip(batch["index"].tolist(), batch["draw"].tolist(), strict=True))


def indices(batches):
    return [index for batch in batches for index, _ in batch]


def forget_accelerators():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def new_accelerator(accumulate=1, **config):
    """As at the start of a program."""
    forget_accelerators()
    torch.manual_seed(0)
    config = DataLoaderConfiguration(**config)
    return Accelerator(cpu=True, gradient_accumulation_steps=accumulate, dataloader_config=config)


def ranks():
    return distributed.get_world_size() if distributed.is_initialized() else 1


def of_all_ranks(items):
    """The ranks' lists, joined. It also waits for them."""
    if ranks() == 1:
        return items
    lists = [None] * ranks()
    distributed.all_gather_object(lists, items)
    return [item for part in lists for item in part]


@contextlib.contextmanager
def torchs_engine_forbidden():
    """Within it, making one of torch's own loader iterators is an error."""
    base = torch.utils.data.dataloader._BaseDataLoaderIter
    real = base.__init__

    def refuse(*_):
        raise AssertionError("torch's engine is in use")

    base.__init__ = refuse
    try:
        yield
    finally:
        base.__init__ = real
