"""The first step of a run, which gives each job its part of the order."""

import copy
from collections.abc import Callable

import numpy as np

from asyncloader._engine.job import Job, Step
from asyncloader._order.base import BatchItems, OrderIterator, Request
from asyncloader._order.iterable import BufferedIterator
from asyncloader._steps.builder import StepBuilder


def epoch_step(
    stages: StepBuilder, reader: OrderIterator, done: frozenset[int], step: int = 0
) -> Step:
    """Draws step after step, passing over those in `done`."""
    fill = _filler(stages)
    buffered = isinstance(reader, BufferedIterator)

    def reach() -> int:
        through = step
        while through + 1 in done:
            through += 1
        return through

    def run(job: Job) -> None:
        nonlocal step
        if buffered:
            job.progress = reader
        through = reach() if done else step
        draw = reader.get(step)
        if draw and through > step and (later := reader.get(through)):
            draw = draw._replace(
                after=later.after, last=later.last, source_state=later.source_state
            )
        fill(job, draw, step, through)
        step = through + 1

    async def run_async(job: Job) -> None:
        job.progress = reader
        await reader.fill(reach())
        run(job)

    order = stages.source.order
    if order.runs_on == "async":
        assert isinstance(reader, BufferedIterator)
        return Step(order.stage, run_async, "async", 1, close=reader.aclose)
    close = reader.close if isinstance(reader, BufferedIterator) else None
    return Step(order.stage, run, stages.runs_on(order.runs_on), 1, close=close)


def peek_step(stages: StepBuilder, reader: OrderIterator, first: int, size: int | None) -> Step:
    """Draws the step `first`, or `size` samples from there on, and leaves them in the reader."""
    draws: list[BatchItems] = []

    def take() -> bool:
        """Add the next step. False when no more are needed, or there are none."""
        draw = reader.get(first + len(draws))
        if draw is None or not len(draw.items):
            return False
        draws.append(draw)
        return sum(len(draw.items) for draw in draws) < (size or 0)

    def finish(job: Job) -> None:
        draw = None
        if draws and isinstance(draws[0].items, list):
            # A transform may change a sample in place, and the loop will transform it again.
            samples = [sample for draw in draws for sample in draw.items][:size]
            draw = draws[0]._replace(items=copy.deepcopy(samples))
        elif draws:
            draw = draws[0]._replace(items=np.concatenate([d.items for d in draws])[:size])
        _filler(stages)(job, draw, first, first)

    def run(job: Job) -> None:
        while take():
            pass
        finish(job)

    async def run_async(job: Job) -> None:
        await reader.fill(first)
        while take():
            await reader.fill(first + len(draws))
        finish(job)

    order = stages.source.order
    return Step(
        order.stage,
        run_async if order.runs_on == "async" else run,
        stages.runs_on(order.runs_on),
        1,
    )


def _filler(stages: StepBuilder) -> Callable[[Job, BatchItems | None, int, int], None]:
    prepare = stages.prepare

    def fill(job: Job, draw: BatchItems | None, step: int, through: int) -> None:
        if draw is None or not (size := len(draw.items)):
            job.end = True
            return
        job.request = Request(draw, step, through)
        job.size = size
        job.last = draw.last
        job.value = prepare(draw.items)

    return fill
