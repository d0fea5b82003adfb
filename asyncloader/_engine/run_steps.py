"""The one way to run steps, on a thread, on a loop or in a worker process."""

import asyncio
import functools
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import SegmentCounter
from asyncloader._engine.job import Job, Progress, Step


def run_steps(
    steps: Sequence[Step], job: Job[Any], context: RunContext, counter: SegmentCounter | None = None
) -> None:
    """Take the job through the steps while it is wanted. An error leaves `job.at` at its step."""
    began = perf_counter()
    for step in steps:
        if not context.wanted(job):
            return
        if step.runs_on == "async":
            context.wait_for(functools.partial(_all_calls, step, job, context))
        else:
            job.value = step.run(job)
        if counter:
            began = counter.step_done(job, began)
        job.progress = Progress
        job.at += 1


async def run_steps_async(
    steps: Sequence[Step],
    job: Job[Any],
    context: RunContext,
    offset: int,
    counter: SegmentCounter | None = None,
) -> None:
    """Await async steps on the whole job, or on the sample at `offset` if they take `each`."""
    for number, step in enumerate(steps):
        if context.stopped or job.end or job.dropped or job.number > context.failed_at:
            return
        began = perf_counter()
        if step.each:
            await step.run(job, offset)
        else:
            job.value = await step.run(job)
        if counter:
            counter.call_done(number, began)


async def _all_calls(step: Step, job: Job[Any], context: RunContext) -> None:
    """Up to `step.width` at once. Of several errors, that of the first sample is raised."""
    count = job.size if step.each else 1
    offsets, errors = iter(range(count)), dict[int, BaseException]()

    async def work() -> None:
        while not errors and (offset := next(offsets, None)) is not None:
            try:
                await run_steps_async([step], job, context, offset)
            except Exception as error:
                errors[offset] = error

    await asyncio.gather(*(work() for _ in range(min(count, step.width or 1))))
    if errors:
        if step.each:
            job.progress = functools.partial(Progress, min(errors))
        raise errors[min(errors)]
