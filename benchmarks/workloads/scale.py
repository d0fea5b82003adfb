"""The other workloads at two sizes, ten times apart: neither time a sample nor memory may grow."""

from dataclasses import replace

from ..harness.case import BOUND, OURS, Target
from . import arrays, disk, latency, overlap, per_sample

LARGE = ", ten times"
MEMORY_SLACK_MB = 2


def scaled(case, small, names=(BOUND, OURS)):
    """Turn `case` into one that runs `names` on `small` samples and on ten times as many."""
    contestants = [
        replace(contestant, name=contestant.name + suffix, samples=size)
        for contestant in case.contestants
        if contestant.name in names
        for suffix, size in [("", small), (LARGE, 10 * small)]
    ]
    pair = [OURS, OURS + LARGE]
    return replace(
        case,
        name=f"scale: {case.name}",
        description=f"The same work on {small:,} samples and on {10 * small:,}.",
        samples=small,
        contestants=contestants,
        targets=[
            Target("time a sample within 1.2 times", pair, lambda a, b: a.rate / b.rate, 1.2, True),
            Target(
                f"peak memory within {MEMORY_SLACK_MB} MB",
                pair,
                lambda a, b: (b.peak_bytes - a.peak_bytes) / 1e6,
                MEMORY_SLACK_MB,
                at_most=True,
                form="{:+.1f} MB",
            ),
        ],
        rounds=3,
    )


def with_index(case, nbytes, unit, samples):
    """Let a scaled case's memory grow by `nbytes` for each `unit`, which holds `samples`."""
    time, memory = case.targets
    limit = memory.limit + 9 * case.samples / samples * nbytes / 1e6
    text = f"{memory.text} and {nbytes} bytes {unit}"
    return replace(case, targets=[time, replace(memory, text=text, limit=limit)])


def cases(settings):
    (in_ram,), (by_sample,) = arrays.cases(settings), per_sample.cases(settings)
    cold, warm = disk.cases(settings)
    waiting, _ = latency.cases(settings)
    (stepping,) = overlap.cases(settings)
    return [
        scaled(in_ram, in_ram.samples),
        scaled(by_sample, by_sample.samples // 3),
        scaled(cold, cold.samples // 10),
        scaled(warm, warm.samples // 10),
        # These bounds are set by fixed waits, whatever the size.
        scaled(waiting, waiting.samples // 8, [OURS]),
        scaled(stepping, stepping.samples // 4, [OURS]),
    ]
