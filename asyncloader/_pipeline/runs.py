"""A pipeline's operations as runs of the engine.

One run carries each item through as many steps as it can, so that threads hand it on without the
loop. A new run begins where items change their order or are merged into a batch.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import Job, Progress, Step
from asyncloader._engine.plan import plan
from asyncloader._engine.prefetcher import Prefetcher
from asyncloader._engine.wakeup import turn
from asyncloader._pipeline.checkpoint import Checkpoint
from asyncloader._pipeline.operations import Batch, Call, Operation
from asyncloader._placement.steps import receive

_TURNS = 16  # of the loop: enough for an item that is waiting to get through a few async steps
_MAX_SPARE = 64  # items that may lie ready in front of a batch, beyond the steps' own queues


def build_runs(
    read: Step,
    operations: Sequence[Operation],
    checkpoint: Checkpoint,
    executors: Executors,
    caller: asyncio.AbstractEventLoop | None,
) -> list[Prefetcher]:
    """The runs, source first. Each but the first takes its items from the one before."""
    runs: list[Prefetcher] = []
    steps, in_order = [replace(read, label="reading")], True
    loop = caller or executors.background_loop()

    def explain(job: Job[Any], step: Step, progress: Progress) -> str:
        if not step.label:
            return ""  # it passes on an error that has its note
        numbers = job.request or [checkpoint.read]
        items = f"item {numbers[0]}" + f" and {len(numbers) - 1} more" * (len(numbers) > 1)
        return f"in the pipeline's {step.label}, at {items} of its source"

    def end_run(spare: int = 1) -> Prefetcher:
        counters, own_loop = Counters(of_steps=False), loop is caller
        context = RunContext(counters, explain, loop, on_callers_loop=own_loop, in_order=in_order)
        room = spare + sum(2 * (step.width or 0) for step in steps if step.runs_on != "inline")
        segments = plan(steps, 1, fuse=False)
        runs.append(Prefetcher(segments, context, executors, prefetch=room, run_number=len(runs)))
        return runs[-1]

    for number, operation in enumerate(operations, 1):
        if isinstance(operation, Batch):
            upstream = end_run(min(operation.size, _MAX_SPARE))
            steps, in_order = [_gathering(upstream, operation, checkpoint)], True
        elif isinstance(operation, Call) and not (in_order and operation.in_order):
            # An unordered step gets a run to itself, so that it reorders no other step's items.
            if len(steps) > 1 or not in_order:
                steps = [_forwarding(end_run(), checkpoint)]
            in_order = operation.in_order
        steps += [replace(s, label=f"step {number}, {operation}") for s in operation.steps()]
    end_run()
    return runs


async def _next_kept(run: Prefetcher, checkpoint: Checkpoint) -> Job[Any] | None:
    """The run's next job that was not dropped. Cancelling it loses nothing."""
    while (job := await run.next()) is not None and job.dropped and job.error is None:
        checkpoint.mark_done(job.request)
    return job


def _forwarding(upstream: Prefetcher, checkpoint: Checkpoint) -> Step:
    async def run(job: Job[None]) -> Any:
        taken = await _next_kept(upstream, checkpoint)
        if taken is None:
            job.end = True
            return None
        if taken.error is not None:
            raise taken.error
        job.request, job.size = taken.request, 1
        return receive(taken)

    return Step("fetch", run, "async", 1)


def _gathering(upstream: Prefetcher, batch: Batch, checkpoint: Checkpoint) -> Step:
    # It comes after the items gathered before it. Not kept once raised: it leads to the pipeline.
    failure: list[BaseException] = []

    async def run(job: Job[None]) -> list[Any]:
        taken: list[Job[Any]] = []
        ended = delayed = False
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as limit:
                while len(taken) < batch.size and not failure and not ended:
                    if (part := await _next_kept(upstream, checkpoint)) is None:
                        ended = True
                    elif part.error is not None:
                        failure.append(part.error)
                    else:
                        taken.append(part)
                        if len(taken) == 1 and batch.max_delay is not None:
                            limit.reschedule(loop.time() + batch.max_delay)
        except TimeoutError:
            delayed = True
            taken += await _backlog(upstream, batch.size - len(taken), checkpoint, failure)
        numbers = [number for part in taken for number in part.request]
        if upstream.context.stopped or (batch.drop_last and failure and not delayed):
            taken = []
        elif batch.drop_last and ended:
            checkpoint.mark_done(numbers)
            taken = []
        if failure and not taken:
            raise failure.pop()
        job.request, job.size, job.end = numbers, len(taken), not taken
        return list(map(receive, taken))

    return Step("fetch", run, "async", 1)


async def _backlog(
    upstream: Prefetcher, limit: int, checkpoint: Checkpoint, failure: list[BaseException]
) -> list[Job[Any]]:
    """The jobs that need no wait, only turns of the loop.

    A training step that blocks the loop lets the delay pass while the source is full.
    """
    taken: list[Job[Any]] = []
    for _ in range(limit):  # dropped items count too, or an endless run of them would never end
        turns = _TURNS
        while (job := upstream.poll()) is None and turns:
            turns -= 1
            await turn()
        if job is None:
            break
        if job.error is not None:
            failure.append(job.error)
            break
        if job.dropped:
            checkpoint.mark_done(job.request)
        else:
            taken.append(job)
    return taken
