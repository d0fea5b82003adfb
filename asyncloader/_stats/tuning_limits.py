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


def limits(stages: StepBuilder, segments: Sequence[Segment]) -> Limits:
    options, widths = stages.options, {}
    for segment in segments:
        # A width of 1 is how code that is not known to be thread-safe is protected.
        if (width := segment.width or 1) == 1:
            continue
        if segment.runs_on == "threads" and options.num_workers is None:
            widths[segment.first] = max(width, MAX_THREADS)
        elif segment.runs_on == "async" and options.concurrency is None:
            samples = 1 if segment.steps[0].each else stages.source.order.typical_size
            widths[segment.first] = max(width, _samples_awaited() // samples)
    needed, blocks = None if options.prefetch else stages.prefetch, stages.readers.blocks
    return Limits(widths, own_cores(), needed, _weigh, lumpy=bool(blocks and blocks.nbytes))


def _samples_awaited() -> int:
    """Each may hold a socket, and tuning must not use up the process's descriptors."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors == resource.RLIM_INFINITY:
        return MAX_SAMPLES_AWAITED
    return min(MAX_SAMPLES_AWAITED, descriptors // 4)


def _weigh(job: Job) -> int | None:
    values = [part.value for part in job.parts or (job,)]
    batches = [value.batch if type(value) is DeviceBatch else value for value in values]
    try:
        return sum(map(_nbytes, trees.flatten(batches, open_list=lambda _: True)[0]))
    except Exception:  # the batch is the user's, and need not be one that we can measure
        return None


def _nbytes(leaf: Any) -> int:
    if leaf is None or isinstance(leaf, str | bytes | bytearray | int | float):
        return sys.getsizeof(leaf)
    return int(leaf.nbytes)
