"""Work that holds the GIL, in the transform or in the step: what worker processes are for."""

import numpy as np

import asyncloader as al

from .. import peers
from ..harness.case import BOUND, OURS, Case, Contestant, Target, faster

WORKERS = 2
BATCH = 64
SAMPLES = 8192
ROUNDS = 2000  # of the arithmetic below, which then takes about 0.1 ms
STEPS = 32
STEP_SECONDS = 0.02


class Rows:
    """Each sample goes through a loop of pure Python."""

    def __init__(self, size):
        rng = np.random.default_rng(0)
        self.values = rng.integers(256, size=(size, 784), dtype=np.uint8)
        self.labels = rng.integers(10, size=size)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        state = index
        for number in range(ROUNDS):
            state = (state + number) & 0xFFFF
        return self.values[index].astype(np.float32), self.labels[index]


def batch_function(dataset):
    return lambda indices: peers.stack([dataset[index] for index in indices.tolist()])


def reference(dataset):
    return [(dataset.values.astype(np.float32), dataset.labels)]


def bare(dataset):
    batches = peers.IndexBatches(len(dataset), BATCH)
    return peers.Epochs(lambda: map(batch_function(dataset), batches))


def ours(dataset):
    return al.DataLoader(dataset, BATCH, shuffle=True, executor="process", num_workers=WORKERS)


def _contestants():
    def peer(name, build):
        return Contestant(name, lambda d: build(batch_function(d), len(d), BATCH, WORKERS))

    return [
        Contestant(OURS, ours, asynchronous=True),
        Contestant(
            f"{OURS}, threads", lambda d: al.DataLoader(d, BATCH, shuffle=True), asynchronous=True
        ),
        Contestant("torch usual", lambda d: peers.torch_samples(d, BATCH, WORKERS)),
        peer("torch best", peers.torch_batches),
        peer("torchdata, threads", peers.nodes_batches),
        peer("SPDL, threads", peers.spdl_batches),
        peer("Grain, threads", peers.grain_batches),
    ]


def cases(settings):
    size = settings.size(SAMPLES)
    return [
        Case(
            "python",
            f"{size:,} samples that each take {ROUNDS:,} rounds of pure Python, shuffled, batch "
            f"{BATCH}, on {WORKERS} worker processes. The bound is a bare loop on one core, so "
            f"{WORKERS} times its rate is the ceiling.",
            size,
            Rows,
            reference,
            [Contestant(BOUND, bare), *_contestants()],
            [faster(f"at least 1.3 times torch with {WORKERS} workers", 1.3, ["torch usual"])],
            rounds=5,
        )
    ]


def overlap_cases(settings):
    steps = settings.size(STEPS)
    return [
        Case(
            "overlap-gil",
            f"{steps} steps that each compute in pure Python for {STEP_SECONDS * 1e3:.0f} ms of "
            f"CPU time, on the batches of `python`, with {WORKERS} worker processes. The bound has "
            "its batches made beforehand.",
            steps * BATCH,
            Rows,
            reference,
            [Contestant(BOUND, lambda dataset: list(bare(dataset))), *_contestants()],
            [Target("consumer at least 90% busy", [OURS], lambda r: r.busy, 0.9, form="{:.1%}")],
            step_seconds=STEP_SECONDS,
            step_computes=True,
        )
    ]
