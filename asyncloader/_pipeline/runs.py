"""A pipeline's operations as runs of the engine.

One run carries each item through as many steps as it can, so that threads hand it on without the
loop. A new run begins where items change their order, are merged into a batch, or were split.
"""

import asyncio
from dataclasses import replace
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job, Progress, Step
from asyncloader._engine.plan import plan
from asyncloader._engine.prefetcher import Prefetcher
from asyncloader._engine.wakeup import turn
from asyncloader._pipeline.checkpoint import Checkpoint
from asyncloader._pipeline.core import PipelineCore
from asyncloader._pipeline.flatten import FlatPrefetcher, Flattener
from asyncloader._pipeline.items import ItemId, describe
from asyncloader._pipeline.limit import InFlightLimit
from asyncloader._pipeline.operations import Batch, Call, FlatMap, Operation, is_unordered
from asyncloader._pipeline.stats import StepCounter
from asyncloader._pipeline.step_context import StepContext
from asyncloader._placement.steps import receive

_TURNS = 16  # of the loop: enough for an item that is waiting to get through a few async steps
_MAX_SPARE = 64  # items that may lie ready in front of a batch, beyond the steps' own queues


class RunBuilder:
    """Makes the runs of one loop. Each but the first takes its items from the one before."""

    _flattener: Flattener | None  # of the run in the making, which then ends with its steps

    def __init__(
        self,
        core: PipelineCore,
        checkpoint: Checkpoint,
        limit: InFlightLimit | None,
        caller: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._core = core
        self._checkpoint = checkpoint
        self._limit = limit
        self._caller = caller
        self._runs: list[Prefetcher] = []
        self._begin_run()

    def build(self, read: Step) -> list[Prefetcher]:
        """The runs, source first."""
        core = self._core
        source, *rows = core.counters.rows.values()
        core.counters.prefetch = 0
        self._steps = source.counting([replace(read, label="reading")])
        if self._limit:
            self._steps = self._limit.around(self._steps, self._context, core.counters)
        for number, (operation, row) in enumerate(zip(core.operations, rows, strict=True), 1):
            self._choose_run(operation)
            self._add(number, operation, row)
        self._end_run(last=True)
        return self._runs

    def _choose_run(self, operation: Operation) -> None:
        """Begin a new run, unless the present one can take the operation."""
        in_order = not is_unordered(operation)
        # An unordered step gets a run to itself, so that it reorders no other step's items.
        reorders = isinstance(operation, Call | FlatMap) and not self._context.in_order
        if isinstance(operation, Batch):
            upstream = self._end_run(min(operation.size, _MAX_SPARE))
            gathered: list[ItemId] = []
            if self._limit and operation.max_delay is None:
                self._limit.unfilled.append(gathered)
            self._begin_run(_gathering(upstream, operation, self._checkpoint, gathered))
        elif self._flattener or reorders or (not in_order and len(self._steps) > 1):
            self._begin_run(_forwarding(self._end_run(), self._checkpoint))
        self._context.in_order &= in_order

    def _add(self, number: int, operation: Operation, row: StepCounter) -> None:
        core, checkpoint = self._core, self._checkpoint
        context = StepContext(
            number, self._context, row, core.seed(number), checkpoint.epoch, core.pools.get(number)
        )
        if isinstance(operation, FlatMap):
            self._flattener = Flattener(operation, context, checkpoint, core.executors)
            steps = row.counting(self._flattener.steps(), outputs=False)
        else:
            steps = row.counting(operation.steps(context))
        for step in steps:
            self._rows[len(self._steps)] = row
            self._steps.append(replace(step, label=f"step {number}, {operation}"))

    def _begin_run(self, *first: Step) -> None:
        checkpoint, caller = self._checkpoint, self._caller

        def explain(job: Job[Any], step: Step, progress: Progress) -> str:
            if not (label := step.label or "worker process" * (step.runs_on == "remote")):
                return ""  # it passes on an error that has its note
            first, *others = job.request or [checkpoint.read]
            items = describe(first) + f" and {len(others)} more" * bool(others)
            return f"in the pipeline's {label}, at {items} of its source"

        loop, counters = caller or self._core.executors.background_loop(), self._core.counters.inner
        self._context = RunContext(counters, explain, loop, on_callers_loop=loop is caller)
        self._steps = [*first]
        self._rows: dict[int, StepCounter] = {}  # by the place in `_steps`
        self._flattener = None

    def _end_run(self, spare: int = 1, *, last: bool = False) -> Prefetcher:
        core, steps = self._core, self._steps
        if last:
            self._context.counters = core.counters.consumer
        room = spare + sum(2 * (step.width or 0) for step in steps if step.runs_on != "inline")
        core.counters.prefetch += room
        kind, segments = (
            FlatPrefetcher if self._flattener else Prefetcher,
            plan(steps, 1, fuse=False),
        )
        run = kind(
            segments, self._context, core.executors, prefetch=room, run_number=len(self._runs)
        )
        if self._flattener and isinstance(run, FlatPrefetcher):
            run.open = self._flattener.open
        queues = {stage.name: stage.queue for stage in run.chain.stages}
        for place, row in self._rows.items():
            row.watch(queues[steps[place].stage], place)
        self._runs.append(run)
        return run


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
        job.request, job.size = taken.request, taken.size
        return receive(taken)

    return Step("fetch", run, "async", 1)


def _gathering(
    upstream: Prefetcher, batch: Batch, checkpoint: Checkpoint, gathered: list[ItemId]
) -> Step:
    """`gathered` shows other threads the ids in the batch for as long as it lacks items."""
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
                        if len(taken) < batch.size:
                            gathered.extend(part.request)
                        if len(taken) == 1 and batch.max_delay is not None:
                            limit.reschedule(loop.time() + batch.max_delay)
        except TimeoutError:
            delayed = True
            taken += await _backlog(upstream, batch.size - len(taken), checkpoint, failure)
        gathered.clear()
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
