"""Reading several small batches as one job.

A batch of a few hundred short rows costs less to gather than a job costs to carry. So where only
our own code runs, a job reads a bundle of batches at once. Each is cut from it, and converted if
need be, as it is delivered: the random reads then overlap the conversion on another core, and the
consumer finds the result in its own cache.
"""

from collections.abc import Callable

import numpy as np

from asyncloader._engine.job import Job
from asyncloader._order.base import OrderIterator, Request

# A batch that is kept keeps its bundle, so these also bound what that can waste.
_MAX_BYTES = 2 << 20
_MAX_BATCHES = 64
_MAX_LARGE_BYTES = 8 << 20
_MAX_LARGE_BATCHES = 4


def bundle_size(batch_bytes: int, *, converted: bool) -> int:
    """How many batches of this stored size make a bundle."""
    small = min(_MAX_BATCHES, _MAX_BYTES // max(1, batch_bytes))
    if converted:  # in the consumer's time, so only where that is little
        return small if small >= _MAX_LARGE_BATCHES else 1
    return max(1, small, min(_MAX_LARGE_BATCHES, _MAX_LARGE_BYTES // max(1, batch_bytes)))


def drawer(reader: OrderIterator, size: int, limit: int | None) -> Callable[[Job], None]:
    """The sampler's step: up to `size` steps a job, and `limit` in all."""
    step = 0

    def run(job: Job) -> None:
        nonlocal step
        parts: list[Job] = []
        while len(parts) < size and step != limit:
            draw = reader.get(step)
            if draw is None or not len(draw.items):
                break
            part = Job(job.number)
            part.request, part.size = Request(draw, step, step), len(draw.items)
            parts.append(part)
            step += 1
            job.last = draw.last or step == limit
        if not parts:
            job.end = True
            return
        job.value = np.concatenate([part.request.batch.items for part in parts])
        first = parts[0].request
        job.request = first._replace(batch=first.batch._replace(items=job.value))
        job.parts, job.size = parts, len(job.value)

    return run


def split(job: Job) -> None:
    """Give each part its rows of the job's arrays."""
    arrays, job.value, parts = job.value, None, job.parts
    size = parts[0].size
    whole = job.size // size  # only an epoch's last batch can be short
    stacks = [a[: whole * size].reshape(whole, size, *a.shape[1:]) for a in arrays]
    for part, rows in zip(parts, zip(*stacks, strict=True), strict=False):
        part.value = list(rows)
    if whole < len(parts):
        parts[-1].value = [array[whole * size :] for array in arrays]
