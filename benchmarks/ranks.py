"""What ordering costs one rank of a large job, by simulation.

    python -m benchmarks.ranks

One process plays the ranks, one after another. A sample is its own index, so no storage,
network or model takes part. Each rank resumes from one state, saved half way through an epoch by
a job of half as many ranks.
"""

import argparse
import json
import statistics
import time
import tracemalloc
from itertools import islice
from typing import NamedTuple

import numpy as np

import asyncloader as al

EPOCH = 3


class Indices:
    """Samples from `first` on."""

    thread_safe = True

    def __init__(self, length, first=0):
        self.length, self.first = length, first

    def __len__(self):
        return self.length

    def get_batch(self, indices):
        return indices + self.first


def mix(samples):
    size = samples // 8
    return al.datasets.Mix([Indices(size, k * size) for k in range(8)], range(1, 9), samples)


ORDERS = {
    "in order": (Indices, False),
    "`shuffle=True`": (Indices, True),
    "shuffled `Mix` of 8": (mix, True),
}


class Job(NamedTuple):
    order: str
    samples: int
    ranks: int
    batch_size: int

    def loader(self, rank, state=None):
        make, shuffle = ORDERS[self.order]
        shard = al.Shard(rank, self.ranks)
        loader = al.DataLoader(make(self.samples), self.batch_size, shuffle=shuffle, shard=shard)
        if state:
            loader.load_state_dict(state)
        return loader

    def half_way(self):
        """A real state, moved to the middle of an epoch rather than run there."""
        step = self.batch_size * self.ranks
        steps = self.samples // 2 // step
        place = {"epoch": EPOCH, "position": steps * step, "batches": steps}
        return self.loader(0).state_dict() | place


def play(job, rank, state, steps):
    """Seconds to the first batch and for each later one, the first batch, and the last state."""
    began = time.perf_counter()
    with job.loader(rank, state) as loader:
        batches = iter(loader)
        first = next(batches)
        arrived = time.perf_counter()
        taken = sum(1 for _ in islice(batches, steps))
        each = (time.perf_counter() - arrived) / taken
        return arrived - began, each, first, loader.state_dict()


def check(job, state, firsts):
    """Each rank must have got its slice of the order that a single rank follows."""
    with job._replace(ranks=1, batch_size=job.batch_size * job.ranks).loader(0, state) as loader:
        step = next(iter(loader)).reshape(job.ranks, -1)
    for rank, first in firsts.items():
        if not np.array_equal(first, step[rank]):
            raise SystemExit(f"{job}: rank {rank} did not get its slice of the step.")


def measure(job, played, steps):
    state = job._replace(ranks=max(1, job.ranks // 2)).half_way()
    ranks = sorted(set(np.linspace(0, job.ranks - 1, played, dtype=int).tolist()))
    play(job, 0, state, 1)  # imports what is loaded on first use
    runs = [play(job, rank, state, steps) for rank in ranks]
    starts, costs, firsts, states = zip(*runs, strict=True)
    check(job, state, dict(zip(ranks, firsts, strict=True)))
    tracemalloc.start()
    play(job, ranks[-1], state, steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (
        f"| {job.order} | {job.samples:,} | {job.ranks:,} | {statistics.median(starts) * 1e3:.1f} "
        f"({max(starts) * 1e3:.1f}) | {statistics.median(costs) * 1e6:.0f} | {peak / 1e3:.0f} | "
        f"{max(len(json.dumps(state)) for state in states)} |"
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=10**10)
    parser.add_argument("--ranks", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--played", type=int, default=1000, help="ranks at most, evenly spread")
    parser.add_argument("--steps", type=int, default=50, help="timed on each, at most")
    options = parser.parse_args(arguments)
    if min(vars(options).values()) < 1:
        parser.error("every option must be at least 1")
    if options.samples < (least := max(40 * options.ranks * options.batch_size, 80)):
        parser.error(f"--samples must be at least {least:,} for these ranks and batches")
    print(
        "| order | samples | ranks | first batch, ms: median (worst) | a batch, µs | peak kB | "
        "state, bytes |\n|---|---|---|---|---|---|---|"
    )
    for order in ORDERS:
        job = Job(order, options.samples, options.ranks, options.batch_size)
        smaller = job._replace(samples=job.samples // 10, ranks=max(1, job.ranks // 10))
        for each in (smaller, job):
            print(measure(each, options.played, options.steps), flush=True)


if __name__ == "__main__":
    main()
