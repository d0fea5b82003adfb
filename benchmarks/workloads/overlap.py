"""A training step that blocks the event loop: does loading go on behind it?"""

import queue
import threading
import time

import numpy as np

import asyncloader as al

from .. import peers
from ..harness.case import BOUND, OURS, Case, Contestant, Target

STEPS = 32
BATCH = 32
STEP_SECONDS = 0.02
LOAD_SECONDS = 0.015


class SlowBatches:
    """A batch blocks its thread for three quarters of a step, without holding the GIL."""

    def __init__(self, size):
        rng = np.random.default_rng(0)
        self.values = rng.random((size, 256), np.float32)
        self.labels = rng.integers(10, size=size)

    def __len__(self):
        return len(self.values)

    def get_batch(self, indices):
        time.sleep(LOAD_SECONDS)
        return self.values[indices], self.labels[indices]


def ours(dataset):
    return al.DataLoader(dataset, BATCH, shuffle=True)


def bare(dataset):
    batches = peers.IndexBatches(len(dataset), BATCH)

    def produce(ready):
        for indices in batches:
            ready.put(dataset.get_batch(indices))
        ready.put(None)

    def epoch():
        ready = queue.Queue(2)
        threading.Thread(target=produce, args=(ready,), daemon=True).start()
        while batch := ready.get():
            yield batch

    return peers.Epochs(epoch)


def cases(settings):
    def peer(name, build, workers):
        return Contestant(name, lambda d: build(d.get_batch, len(d), BATCH, workers))

    steps = settings.size(STEPS)
    return [
        Case(
            "overlap",
            f"{steps} steps that each block for {STEP_SECONDS * 1e3:.0f} ms, on batches that take "
            f"{LOAD_SECONDS * 1e3:.0f} ms to load, with one worker. The bound is a bare thread "
            "and a queue. Every stall includes the steps themselves.",
            steps * BATCH,
            SlowBatches,
            lambda dataset: [(dataset.values, dataset.labels)],
            [
                Contestant(BOUND, bare),
                Contestant(OURS, ours, asynchronous=True),
                peer("torch, no workers", peers.torch_batches, 0),
                peer("torch", peers.torch_batches, 1),
                peer("torchdata", peers.nodes_batches, 1),
                peer("SPDL", peers.spdl_batches, 1),
                peer("Grain", peers.grain_batches, 1),
            ],
            [Target("consumer at least 97% busy", [OURS], lambda r: r.busy, 0.97, form="{:.1%}")],
            step_seconds=STEP_SECONDS,
        )
    ]
