"""Shuffled windows of token ids from a cached file, widened to int64 for an embedding."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import asyncloader as al

from .. import data, peers
from ..harness.case import BOUND, OURS, Case, Contestant, faster

BATCH = 32
SEQ_LEN = 1024
WINDOWS = 65_536
VOCABULARY = 50_257


class Windows:
    """The dataset that a user writes over a memory map."""

    def __init__(self, path):
        self.path = path
        self.ids = np.asarray(np.load(path, mmap_mode="r"))
        self.windows = sliding_window_view(self.ids, SEQ_LEN + 1)[::SEQ_LEN]

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        """One window, or a batch of them for an array of indices."""
        window = self.windows[index]
        return window[..., :-1].astype(np.int64), window[..., 1:].astype(np.int64)


class Labelled:
    """Gives the consumer, which wants one label a sample, the last target of each window."""

    def __init__(self, loader):
        self.loader = loader
        if hasattr(loader, "close"):
            self.close = loader.close
        if hasattr(loader, "aclose"):
            self.aclose = loader.aclose

    def __iter__(self):
        for inputs, targets in self.loader:
            yield inputs, targets[:, -1]

    async def __aiter__(self):
        async for inputs, targets in self.loader:
            yield inputs, targets[:, -1]


def fill(ids):
    ids[:] = np.random.default_rng(0).integers(VOCABULARY, size=len(ids), dtype=np.uint16)


def reference(dataset):
    for first in range(0, len(dataset) * SEQ_LEN, BATCH * SEQ_LEN):
        ids = dataset.ids[first : first + BATCH * SEQ_LEN + 1].astype(np.int64)
        yield ids[:-1].reshape(-1, SEQ_LEN), ids[SEQ_LEN::SEQ_LEN]


def ours(dataset):
    tokens = al.datasets.TokenDataset(dataset.path, SEQ_LEN)
    return Labelled(al.DataLoader(tokens, BATCH, shuffle=True, dtype="int64"))


def bare(dataset):
    batches = peers.IndexBatches(len(dataset), BATCH)
    return Labelled(peers.Epochs(lambda: map(dataset.__getitem__, batches)))


def cases(settings):
    size = settings.size(WINDOWS)

    def load(count):
        shape = (count * SEQ_LEN + 1,)
        return Windows(data.cached_array(settings, "tokens", shape, np.uint16, fill))

    return [
        Case(
            "tokens",
            f"{size:,} windows of {SEQ_LEN} uint16 ids in a cached file, shuffled, batch {BATCH}, "
            "as int64 inputs and targets. The bound is one NumPy gather a batch from a memory map.",
            size,
            load,
            reference,
            [
                Contestant(BOUND, bare),
                Contestant(OURS, ours, asynchronous=True),
                Contestant(f"{OURS}, plain for", ours),
                Contestant("torch usual", lambda d: Labelled(peers.torch_samples(d, BATCH))),
            ],
            [faster("at least 1.2 times the bound", 1.2, [BOUND])],
            rounds=5,
        )
    ]
