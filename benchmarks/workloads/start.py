"""The time from making a loader with worker processes to its first batch."""

import functools

import numpy as np

import asyncloader as al

from .. import peers
from ..harness.case import BOUND, OURS, Case, Contestant, faster
from .python import BATCH, SAMPLES, WORKERS, Rows, batch_function, reference


class FirstBatch:
    """An epoch makes a loader and takes one batch. Its workers end outside the timer."""

    def __init__(self, make, dataset):
        self.make = functools.partial(make, dataset, BATCH, num_workers=WORKERS)

    def __iter__(self):
        self.loader = self.make()
        self.batches = iter(self.loader)
        yield next(self.batches)

    def close(self):
        if hasattr(self.loader, "close"):
            self.loader.close()
        self.loader = self.batches = None


def torch_loader(*arguments, **options):
    from torch.utils.data import DataLoader

    return DataLoader(*arguments, multiprocessing_context="fork", **options)


def bare(dataset):
    return peers.Epochs(lambda: [batch_function(dataset)(np.arange(BATCH))])


def cases(settings):
    def contestant(name, make, **options):
        opener = functools.partial(FirstBatch, functools.partial(make, **options))
        return Contestant(name, opener, shuffled=False)

    second = f"{OURS}, process"
    return [
        Case(
            "start",
            f"The first batch of `python`'s {SAMPLES:,} samples, from a new loader with {WORKERS} "
            "worker processes. It is the program's second loader. The bound has no workers.",
            BATCH,
            lambda size: Rows(SAMPLES),
            lambda dataset: [[field[:BATCH] for field in reference(dataset)[0]]],
            [
                Contestant(BOUND, bare, shuffled=False),
                contestant(OURS, al.DataLoader, executor="fork"),
                contestant(second, al.DataLoader, executor="process"),
                contestant("torch", torch_loader),
            ],
            [
                faster('with "fork", at least 0.7 of torch', 0.7, ["torch"]),
                faster('with "process", at least 0.5 of torch', 0.5, ["torch"], second),
            ],
            rounds=5,
            chill=lambda size: None,  # so that a round is one start
        )
    ]
