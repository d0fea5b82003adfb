"""Datasets and samplers as people write them for torch, and ways to compare runs."""

import random

import numpy as np
import torch
from torch.utils.data import IterableDataset


def seed(value=0):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def plain(value):
    """A batch as values that `==` compares, with their types and layouts."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.requires_grad, value.tolist()
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    return (type(value), [*map(plain, value)]) if isinstance(value, list | tuple) else value


class Noisy:
    def __len__(self):
        return 22

    def __getitem__(self, key):
        return {"key": key, "noise": torch.rand(2) + random.random() + np.random.rand()}


class Shuffled(IterableDataset):
    """It has no state, and draws its order as a pass begins."""

    def __iter__(self):
        yield from torch.randperm(22).tolist()


class Counting(IterableDataset):
    def __init__(self, size=22):
        self.size, self.at, self.reads = size, 0, 0

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            self.reads += 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __iter__(self):
        for start in (0, 11):
            yield from (start + self.rng.permutation(11)).tolist()
