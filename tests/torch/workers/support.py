"""Datasets that a spawned worker can import, and ways to compare two loaders."""

import os
import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from asyncloader.torch import DataLoader


def draws():
    return {"python": random.gauss(0, 1), "numpy": np.random.randn(2), "torch": torch.randn(2)}


class Noisy:
    def __init__(self, length=22, bad=()):
        self.length, self.bad = length, bad

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        if key in self.bad:
            raise KeyError(key)
        info = get_worker_info()
        large = torch.full((9000,), float(key))
        return {"key": key, "worker": info.id, "seed": info.seed, "large": large, **draws()}


class Stream(IterableDataset):
    """Worker w has 5 + 6 * w samples."""

    def __iter__(self):
        worker = get_worker_info().id
        for number in np.random.permutation(5 + 6 * worker):
            yield {"key": 100 * worker + number, **draws()}


class CountingStream(IterableDataset):
    def __init__(self):
        self.at = 0

    def __iter__(self):
        worker = get_worker_info().id
        while self.at < 5 + 6 * worker:
            self.at += 1
            yield {"key": 100 * worker + self.at, **draws()}
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Calling:
    def __init__(self, function, length=8):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        return self.function(key)


class Counted:
    """Holds what multiprocessing hands over only as a process starts."""

    def __init__(self, context):
        self.count, self.keys = context.Value("i", 0), context.Queue()
        self.seen = torch.zeros(6).share_memory_()

    def __len__(self):
        return 6

    def __getitem__(self, key):
        with self.count.get_lock():
            self.count.value += 1
        self.keys.put(key)
        self.seen[key] = 1
        return Noisy()[key]


def pid(_):
    return os.getpid()


def plain(value):
    """Nested lists that are equal only if types, layouts and values are."""
    if isinstance(value, torch.Tensor):
        return [type(value), value.dtype, value.stride(), value.tolist()]
    if isinstance(value, np.ndarray):
        return [value.dtype, value.flags.writeable, value.flags.f_contiguous, value.tolist()]
    if isinstance(value, dict):
        return [(key, plain(entry)) for key, entry in value.items()]
    return [type(value), *map(plain, value)] if isinstance(value, list | tuple) else value


def outcomes(loader, limit=1000):
    """A loop's batches and the types of its errors."""
    found, batches = [], iter(loader)
    while len(found) < limit:
        try:
            found.append(plain(next(batches)))
        except StopIteration:
            break
        except Exception as error:
            found.append(type(error))
            # Its frames would leave torch's iterator to the collector, which can hang a later fork.
            error.__traceback__ = None
    return found


def assert_like_torch(dataset, limits=(1000, 1000), **options):
    runs = []
    for kind in (torch.utils.data.DataLoader, DataLoader):
        torch.manual_seed(3)
        loader = kind(dataset, **{"num_workers": 2, **options})
        runs.append([(outcomes(loader, limit), torch.rand(1).item()) for limit in limits])
    assert runs[1] == runs[0]
    return runs[1][0][0]
