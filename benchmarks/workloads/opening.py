"""The time to make a dataset, before any batch: listing the samples of cached tar shards."""

import functools
import tarfile
from pathlib import Path

import numpy as np

import asyncloader as al

from .. import peers
from ..harness.case import BOUND, OURS, Case, Contestant, faster
from . import tar

SAMPLES = 200_000


def summary(count, last_key):
    """What the consumer checks: the number of samples, and the last one's key."""
    return np.full((count, 1), int(last_key))


def reference(shards):
    count = sum(shards.values())
    yield summary(count, count - 1)


def ours(shards):
    def epoch():
        dataset = al.datasets.TarDataset(list(shards))
        yield summary(len(dataset), dataset[-1]["__key__"])

    return peers.Epochs(epoch)


def listed(shards):
    def epoch():
        count = 0
        for path in shards:
            with tarfile.open(path) as archive:
                names = archive.getnames()
            count += len(names) // 2
        yield summary(count, Path(names[-1]).stem)

    return peers.Epochs(epoch)


def cases(settings):
    size = settings.size(SAMPLES)
    return [
        Case(
            "open",
            f"Making a TarDataset of {size:,} samples in the cached shards of `tar`. The bound is "
            "Python's tarfile, which lists the members of a tenth of them.",
            size,
            functools.partial(tar.load, settings, ".tar"),
            reference,
            [
                Contestant(BOUND, listed, samples=size // 10, shuffled=False),
                Contestant(OURS, ours, shuffled=False),
            ],
            [faster("5 times tarfile", 5.0, [BOUND])],
        )
    ]
