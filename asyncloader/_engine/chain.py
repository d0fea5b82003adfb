"""The four stages of one run, joined end to end."""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncloader._engine.context import Explain, RunContext
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import STAGES, Job, Step
from asyncloader._engine.plan import Segment
from asyncloader._engine.stage import Stage


class StageChain:
    """A job that is issued reaches `arrive` when it is through or has failed, on any thread."""

    def __init__(
        self,
        segments: Sequence[Segment],
        context: RunContext,
        executors: Executors,
        arrive: Callable[[Job[Any]], None],
        *,
        capacity: int,
        shared_limit: bool = False,
        run_number: int = 0,
    ) -> None:
        """With `shared_limit`, the async steps together keep to the width of the widest.

        `run_number` tells apart chains that use the same executors at the same time.
        """
        widths = [s.width for s in segments if s.runs_on == "async" and s.width > 1]
        limiter = asyncio.Semaphore(max(widths)) if shared_limit and len(widths) > 1 else None
        self.stages = [
            Stage(
                name,
                [segment for segment in segments if segment.stage == name],
                context,
                executors,
                capacity=capacity,
                limiter=limiter,
                run_number=run_number,
            )
            for name in STAGES
        ]
        self.runners = sorted((r for s in self.stages for r in s.runners), key=lambda r: r.first)
        self.jobs: dict[int, Job[Any]] = {}  # in flight, oldest first
        self.tasks: list[asyncio.Task[None]] = []
        steps = [step for segment in segments for step in segment.steps]
        self.where = functools.partial(_where, context.explain, steps)
        self._queues = [stage.queue for stage in self.stages if stage.runners]
        self._context = context
        self._abandoned = executors.abandoned
        receivers = [*(runner.put for runner in self.runners[1:]), arrive]
        for runner, receiver in zip(self.runners, receivers, strict=True):
            runner.onward = receiver
        context.stop_hooks[self._stop] = None
        context.on_failure = self._wake

    def start(self) -> None:
        """Create the stages' tasks, if the run has a loop."""
        if self._context.on_callers_loop:
            self._create_tasks()
        elif self._context.loop:
            self._context.loop.call_soon_threadsafe(self._create_tasks)

    @property
    def has_room(self) -> bool:
        for queue in self._queues:
            if queue.reserved >= queue.capacity:
                return False
        return not self._context.stopped

    def issue(self, job: Job[Any]) -> None:
        """Reserve the job's place in every queue, and send it on its way. It needs `has_room`."""
        for queue in self._queues:
            queue.reserved += 1
        self.jobs[job.number] = job
        try:
            self.runners[0].put(job)
        except Exception as error:
            self._context.abort(error)

    def release(self, job: Job[Any]) -> None:
        """The job has been delivered, so its places are free for another."""
        self.jobs.pop(job.number, None)
        for queue in self._queues:
            queue.reserved -= 1

    def abandon(self, job: Job[Any]) -> None:
        """Release a job that a call still holds. It goes through no step after its present one."""
        job.dropped = True
        self._abandoned[job] = self.where
        self.release(job)

    def resize(self, capacity: int, widths: Mapping[int, int]) -> None:
        for stage in self.stages:
            stage.resize(capacity, widths)

    def _create_tasks(self) -> None:
        self.tasks = [stage.start() for stage in self.stages]

    def _wake(self) -> None:
        for stage in self.stages:
            stage.wakeup.wake()

    def _stop(self) -> None:
        self._abandoned.update(dict.fromkeys(list(self.jobs.values()), self.where))
        self.jobs.clear()
        for stage in self.stages:
            stage.stop()


def _where(explain: Explain, steps: Sequence[Step], job: Job[Any]) -> str:
    """The step and the sample that a job is at. Empty for one that is through."""
    if (at := job.at) >= len(steps) or job.error is not None:
        return ""
    return explain(job, steps[at], job.progress())
