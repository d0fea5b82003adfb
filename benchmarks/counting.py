"""What `stats()` costs on the arrays workload: `python -m benchmarks.counting`.

Counting cannot be switched off, and 2% is lost in the noise of two whole runs. So this times the
engine's functions that count, by themselves. Both sides of the ratio are the best of their rounds.
"""

import time

import numpy as np

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters, SegmentCounter
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import Job
from asyncloader._engine.prefetcher import Prefetcher

from .data import FASHION_MNIST_SIZE
from .workloads import arrays

ROUNDS = 30
CALLS = 2000


def best(work, count):
    """Seconds for each of the `count` things that `work` does."""
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times) / count


def counting_seconds(core):
    """For one batch: its delivery, and its share of the job that read it."""
    context, job = RunContext(Counters(), None), Job(0, None)
    source = Prefetcher(core._segments, context, Executors(), prefetch=1)
    delivery = core.bundling.delivery()
    delivered = SegmentCounter(context.counters, delivery)
    counters = [(segment, SegmentCounter(context.counters, segment)) for segment in core._segments]

    def deliver():
        job.at = delivery.first
        for _ in range(CALLS):
            asked = source._asked()
            delivered.step_done(job, time.perf_counter())
            source._handed(job, asked)

    def work():
        for job.number in range(CALLS):
            for segment, counter in counters:
                counter.sampling_cpu(bool, job)
                for job.at in range(segment.first, segment.first + len(segment.steps)):
                    counter.step_done(job, time.perf_counter())
            core._tuner.observe(job)

    return best(deliver, CALLS) + best(work, CALLS) / core.bundling.size


def main():
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(FASHION_MNIST_SIZE, 1, 28, 28), dtype=np.uint8)
    with arrays.ours(arrays.Images(images, rng.integers(10, size=len(images)))) as loader:
        whole = best(lambda: sum(1 for _ in loader), len(loader))
        counting = counting_seconds(loader._core)
    share = counting / whole
    print(
        f"A batch takes {whole * 1e6:.1f} µs, and counting {counting * 1e6:.2f} µs: "
        f"{share:.1%}, against a target of 2% ({'met' if share < 0.02 else 'MISSED'})."
    )


if __name__ == "__main__":
    main()
