"""A pipeline's operations as runs of the engine.

One run carries each item through as many steps as it can, so that lanes hand it on without the
loop. A new run begins where items change their order or are merged into a batch.
"""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import Job, Step
from asyncloader._engine.plan import plan
from asyncloader._engine.prefetcher import Prefetcher
from asyncloader._engine.wakeup import turn
from asyncloader._pipeline.checkpoint import Checkpoint
from asyncloader._placement.placement import Placement
from asyncloader._placement.steps import collate_steps, receive, transfer_step
from asyncloader._steps import skip_policy
from asyncloader._steps.skip_policy import Skip
from asyncloader._util.exceptions import unlink
from asyncloader.datasets._readers import is_async
from asyncloader.errors import OptionTypeError

DROPPED: Any = object()  # the value of a job whose item a filter dropped
_TURNS = 16  # of the loop: enough for an item that is waiting to get through a few async steps
_MAX_SPARE = 64  # items that may lie ready in front of a batch, beyond the steps' own queues


@dataclass(frozen=True)
class Call:
    """`map`, or `filter`."""

    function: Callable[[Any], Any]
    concurrency: int
    in_order: bool
    filters: bool
    skip: Skip | None

    def __str__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{'filter' if self.filters else 'map'}({repr(name)[1:-1]})"


@dataclass(frozen=True)
class Batch:
    size: int
    max_delay: float | None
    drop_last: bool
    collate_fn: Any
    placement: Placement  # that of a `to` right after it, so that each item is written once

    def __str__(self) -> str:
        return f"batch({self.size})"


@dataclass(frozen=True)
class Move:
    placement: Placement

    def __str__(self) -> str:
        return "to(...)"


Operation = Call | Batch | Move


def start_runs(
    reader: Step,
    operations: Sequence[Operation],
    checkpoint: Checkpoint,
    executors: Executors,
    loop: asyncio.AbstractEventLoop,
    *,
    on_loop: bool,
) -> list[Prefetcher]:
    """The runs, source first. Each but the first takes its items from the one before."""
    runs: list[Prefetcher] = []
    names = {id(reader): "reading"}
    steps, in_order = [reader], True

    def explain(job: Job, step: Step, offset: int | None) -> str:
        if id(step) not in names:
            return ""  # it passes on an error that has its note
        numbers = job.request or [checkpoint.read]
        items = f"item {numbers[0]}" + f" and {len(numbers) - 1} more" * (len(numbers) > 1)
        return f"in the pipeline's {names[id(step)]}, at {items} of its source"

    def finish_run(spare: int = 1) -> Prefetcher:
        context = RunContext(Counters(), explain, in_order, one_window=False)
        room = spare + sum(2 * (step.width or 0) for step in steps if step.runs_on != "inline")
        segments = plan(steps, 1, fuse=False)
        runs.append(
            Prefetcher(
                segments, context, executors, loop, prefetch=room, timeout=None, number=len(runs)
            )
        )
        return runs[-1]

    for number, operation in enumerate(operations, 1):
        if isinstance(operation, Batch):
            upstream = finish_run(min(operation.size, _MAX_SPARE))
            steps, in_order = [_gathering(upstream, operation, checkpoint)], True
        elif isinstance(operation, Call) and not (in_order and operation.in_order):
            # An unordered step gets a run to itself, so that it reorders no other step's items.
            if len(steps) > 1 or not in_order:
                steps = [_passing(finish_run(), checkpoint)]
            in_order = operation.in_order
        added = _steps(operation)
        names |= dict.fromkeys(map(id, added), f"step {number}, {operation}")
        steps += added
    finish_run()
    for run in runs:
        run.start(on_loop=on_loop)
    return runs


def _steps(operation: Operation) -> list[Step]:
    if isinstance(operation, Call):
        step = _calling(operation)
        return _skipping(step, operation.skip) if operation.skip else [step]
    placement = operation.placement
    placement.refresh()
    if isinstance(operation, Batch):
        return collate_steps(placement, operation.collate_fn, 1, _name_item)
    transfer = transfer_step(placement)

    def adopt(job: Job) -> None:
        if job.value is not DROPPED:
            job.value = placement.adopt(receive(job), numbers=True)

    def move(job: Job) -> None:
        if job.value is not DROPPED:
            transfer.run(job)

    onward = Step("transfer", move, transfer.runs_on, transfer.width, where=transfer.where)
    return [Step("collate", adopt, "threads", 1), onward]


def _name_item(job: Job, offset: int) -> str:
    return f"item {job.request[offset]}" if len(job.request) == job.size else f"entry {offset}"


def _calling(call: Call) -> Step:
    function, filters = call.function, call.filters

    def run(job: Job) -> None:
        if job.value is not DROPPED:
            item = receive(job)
            result = function(item)
            if inspect.iscoroutine(result):
                result.close()
                raise OptionTypeError(
                    "The function returned a coroutine but is not `async def` itself, so it was "
                    "called on a thread. Define it with `async def`, and await the call inside."
                )
            job.value = (item if result else DROPPED) if filters else result

    async def run_async(job: Job) -> None:
        if job.value is not DROPPED:
            item = receive(job)
            result = await function(item)
            job.value = (item if result else DROPPED) if filters else result

    if is_async(function):
        return Step("fetch", run_async, "async", call.concurrency)
    return Step("fetch", run, "threads", call.concurrency)


def _skipping(step: Step, skip: Skip) -> list[Step]:
    """`step`, and one that counts its failures in the items' order, so timing decides nothing."""
    count = 0

    def drop(job: Job, error: Exception) -> None:
        if not skip_policy.is_skippable(error):
            raise error
        job.value, job.skipped = DROPPED, [error]

    def run(job: Job) -> None:
        try:
            step.run(job)
        except Exception as error:
            drop(job, error)

    async def run_async(job: Job) -> None:
        try:
            await step.run(job)
        except Exception as error:
            drop(job, error)

    def report(job: Job) -> None:
        nonlocal count
        errors, job.skipped = job.skipped, ()
        for error in errors:
            if (count := count + 1) > skip.max_errors:
                raise skip_policy.over_limit(skip, error)
            skip_policy.log(f"item {job.request[0]} of the pipeline's source", error)
            unlink(error)

    tolerant = replace(step, run=run_async if step.runs_on == "async" else run)
    return [tolerant, Step("fetch", report, "inline", 1)]


def is_dropped(job: Job) -> bool:
    return job.value is DROPPED and job.error is None


async def next_kept(run: Prefetcher, checkpoint: Checkpoint) -> Job | None:
    """The run's next job that was not dropped. Cancelling it loses nothing."""
    while (job := await run.next()) is not None and is_dropped(job):
        checkpoint.settle(job.request)
    return job


def _passing(upstream: Prefetcher, checkpoint: Checkpoint) -> Step:
    async def run(job: Job) -> None:
        taken = await next_kept(upstream, checkpoint)
        if taken is None:
            job.end = True
        elif taken.error is not None:
            raise taken.error
        else:
            job.value, job.request, job.size = receive(taken), taken.request, 1

    return Step("fetch", run, "async", 1)


def _gathering(upstream: Prefetcher, batch: Batch, checkpoint: Checkpoint) -> Step:
    # It comes after the items gathered before it. Not kept once raised: it leads to the pipeline.
    failure: list[BaseException] = []

    async def run(job: Job) -> None:
        taken: list[Job] = []
        ended = False
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as limit:
                while len(taken) < batch.size and not failure and not ended:
                    if (part := await next_kept(upstream, checkpoint)) is None:
                        ended = True
                    elif part.error is not None:
                        failure.append(part.error)
                    else:
                        taken.append(part)
                        if len(taken) == 1 and batch.max_delay is not None:
                            limit.reschedule(loop.time() + batch.max_delay)
        except TimeoutError:
            taken += await _backlog(upstream, batch.size - len(taken), checkpoint)
        numbers = [number for part in taken for number in part.request]
        if batch.drop_last and (ended or failure):
            if ended and not upstream.context.stopped:
                checkpoint.settle(numbers)
            taken = []
        if taken:
            job.value, job.request, job.size = list(map(receive, taken)), numbers, len(taken)
        elif failure:
            raise failure.pop()
        else:
            job.end = True

    return Step("fetch", run, "async", 1)


async def _backlog(upstream: Prefetcher, limit: int, checkpoint: Checkpoint) -> list[Job]:
    """The jobs that need no wait, only turns of the loop.

    A training step that blocks the loop lets the delay pass while the source is full.
    """
    taken: list[Job] = []
    for _ in range(limit):  # dropped items count too, or an endless run of them would never end
        turns = _TURNS
        while (job := upstream.next_ready()) is None and turns:
            turns -= 1
            await turn()
        if job is None:
            break
        if is_dropped(job):
            checkpoint.settle(job.request)
        else:
            taken.append(job)
    return taken
