"""The first step of a run, which gives each job its part of the order."""

import copy
from typing import Any

import numpy as np

from asyncloader._engine.job import Job, Progress, Step
from asyncloader._order.base import BatchItems, OrderIterator, Request
from asyncloader._order.iterable import BufferedIterator
from asyncloader._steps.builder import StepBuilder
from asyncloader._steps.skip import BadSample


def epoch_step(builder: StepBuilder, order: OrderIterator, done: frozenset[int]) -> Step:
    """Draws batch after batch, passing over the steps in `done`."""
    step = 0
    buffered = order if isinstance(order, BufferedIterator) else None
    progress = (lambda: _progress(buffered)) if buffered else Progress

    def reach() -> int:
        through = step
        while through + 1 in done:
            through += 1
        return through

    def run(job: Job[None]) -> Any:
        nonlocal step
        job.progress = progress
        first, through = step, reach() if done else step
        batch = order.get(first)
        if batch and through > first and (later := order.get(through)):
            batch = batch._replace(
                after=later.after, last=later.last, source_state=later.source_state
            )
        step = through + 1
        return _assign(builder, job, batch, first, through)

    async def run_async(job: Job[None]) -> Any:
        job.progress = progress
        await order.fill(reach())
        return run(job)

    if builder.source.order.runs_on == "async":
        return _step(builder, run_async, buffered and buffered.aclose)
    return _step(builder, run, buffered and buffered.close)


def peek_step(builder: StepBuilder, order: OrderIterator, first: int, size: int | None) -> Step:
    """Draws the step `first`, or `size` samples from there on, and leaves them in the order."""
    batches: list[BatchItems] = []

    def take() -> bool:
        """Add the next step. False when no more are needed, or there are none."""
        batch = order.get(first + len(batches))
        if batch is None or not (len(batch.items) or batch.drawn_empty):
            return False
        batches.append(batch)
        return sum(len(batch.items) for batch in batches) < (size or 0)

    def joined() -> BatchItems:
        positions = [position for batch in batches for position in batch.positions]
        if isinstance(batches[0].items, list):
            # A transform may change a sample in place, and the loop will transform it again.
            samples = [sample for batch in batches for sample in batch.items][:size]
            return batches[0]._replace(items=copy.deepcopy(samples), positions=positions)
        indices = np.concatenate([batch.items for batch in batches])[:size]
        return batches[0]._replace(items=indices, positions=positions)

    def run(job: Job[None]) -> Any:
        while take():
            pass
        return _assign(builder, job, joined() if batches else None, first, first)

    async def run_async(job: Job[None]) -> Any:
        await order.fill(first)
        while take():
            await order.fill(first + len(batches))
        return _assign(builder, job, joined() if batches else None, first, first)

    return _step(builder, run_async if builder.source.order.runs_on == "async" else run)


def _step(builder: StepBuilder, run: Any, close: Any = None) -> Step:
    order = builder.source.order
    runs_on = builder.runs_on(order.runs_on)
    reads = order.stage == "fetch" and runs_on == "threads"  # from the user's stream
    return Step(order.stage, run, runs_on, 1, user_code=reads, close=close)


def _assign(
    builder: StepBuilder, job: Job[None], batch: BatchItems | None, step: int, through: int
) -> Any:
    """Make the batch the job's request. Returns what the next step takes."""
    if batch is None or not (len(batch.items) or batch.drawn_empty):
        job.end = True
        return None
    job.request, job.size, job.last = Request(batch, step, through), len(batch.items), batch.last
    if batch.skipped:
        job.skipped = [BadSample(-1, batch.position, *bad) for bad in batch.skipped]
    return builder.prepare(batch.items)


def _progress(order: BufferedIterator) -> Progress:
    if order.activity or (scope := order.scope) is None:
        return Progress(activity=order.activity)
    position = scope.position + scope.offset * scope.stride
    return Progress(activity=f"at sample {position} of the stream")
