"""What `stats()` costs on the arrays workload: `python -m benchmarks.counting`.

Counting cannot be switched off, and 2% is lost in the noise of two whole runs. So this times the
engine's functions that count, on steps that do nothing. They do other work too, which makes the
result an upper bound. Both sides of the ratio are the best of their rounds.
"""

import time
from dataclasses import replace

import numpy as np

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import Job
from asyncloader._engine.prefetcher import Prefetcher
from asyncloader._engine.runners import _CPU_EVERY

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
    hollow = [
        replace(segment, steps=tuple(replace(step, run=id) for step in segment.steps))
        for segment in core._segments
    ]
    run = Prefetcher(
        hollow, RunContext(Counters(), None, True), Executors(), None, prefetch=1, timeout=None
    )
    job = Job(0)

    def deliver():
        run._parts.extend([job] * CALLS)
        for _ in range(CALLS):
            run._next_part(run._ask())

    def work():
        for number in range(CALLS):
            for runner in run._runners:
                job.at = runner.first
                (runner._work if number % _CPU_EVERY else runner._work_clocked)(job)
            core._tuner.observe(job)

    return best(deliver, CALLS) + best(work, CALLS) / core.stages.bundle


def main():
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(FASHION_MNIST_SIZE, 1, 28, 28), dtype=np.uint8)
    with arrays.ours(arrays.Images(images, rng.integers(10, size=len(images)))) as loader:
        whole = best(lambda: sum(1 for _ in loader), len(loader))
        counting = counting_seconds(loader._core)
    share = counting / whole
    print(
        f"A batch takes {whole * 1e6:.1f} µs, and counting at most {counting * 1e6:.2f} µs: "
        f"{share:.1%}, against a target of 2% ({'met' if share < 0.02 else 'MISSED'})."
    )


if __name__ == "__main__":
    main()
