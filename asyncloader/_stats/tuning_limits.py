"""How far a loader may tune itself: only what the user left unset, and only where it is safe."""

import resource
import sys
from collections.abc import Sequence
from typing import Any

from asyncloader._engine.job import Job
from asyncloader._engine.plan import Segment
from asyncloader._placement.steps import DeviceBatch
from asyncloader._stats.tuner import Limits
from asyncloader._steps.builder import StepBuilder
from asyncloader._util import trees
from asyncloader._util.cores import own_cores

MAX_THREADS = 64
MAX_SAMPLES_AWAITED = 1024


def limits(builder: StepBuilder, segments: Sequence[Segment]) -> Limits:
    options, widths = builder.options, {}
    for segment in segments:
        # A width of 1 is how code that is not known to be thread-safe is protected.
        if (width := segment.width) == 1:
            continue
        if segment.runs_on == "threads" and options.num_workers is None:
            widths[segment.first] = max(width, MAX_THREADS)
        elif segment.runs_on == "async" and options.concurrency is None:
            samples = 1 if segment.steps[0].each else builder.source.order.typical_size
            widths[segment.first] = max(width, _samples_awaited() // samples)
    needed, blocks = None if options.prefetch else builder.jobs_needed, builder.readers.blocks
    return Limits(widths, own_cores(), needed, _weigh, lumpy=bool(blocks and blocks.nbytes))


def _samples_awaited() -> int:
    """Each may hold a socket, and tuning must not use up the process's descriptors."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors == resource.RLIM_INFINITY:
        return MAX_SAMPLES_AWAITED
    return min(MAX_SAMPLES_AWAITED, descriptors // 4)


def _weigh(job: Job[Any]) -> int | None:
    batch = job.value.batch if type(job.value) is DeviceBatch else job.value
    try:
        return _nbytes(batch)
    except Exception:  # the batch is the user's, and need not be one that we can measure
        return None


def _nbytes(batch: Any) -> int:
    total = 0
    for leaf in trees.flatten(batch, open_list=lambda _: True)[0]:
        if isinstance(leaf, Job):  # one batch of a bundle
            total += _nbytes(leaf.value)
        elif leaf is None or isinstance(leaf, str | bytes | bytearray | int | float):
            total += sys.getsizeof(leaf)
        else:
            total += int(leaf.nbytes)
    return total
