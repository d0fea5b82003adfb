"""A plan set up for work: its stations joined end to end, and the tasks that serve them."""

import asyncio
import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from asyncloader._engine.context import Explain, RunContext
from asyncloader._engine.coroutine_runner import CoroutineRunner
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import Job, Step
from asyncloader._engine.plan import Segment
from asyncloader._engine.runners import LoopRunner, Runner, ThreadRunner
from asyncloader._engine.supervisor import Supervisor


class StageChain:
    """A job that is put in reaches `arrive` when it is through or has failed, on any thread.

    Whoever puts jobs in also bounds them. `number` tells apart lines that run on the same lanes.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        context: RunContext,
        executors: Executors,
        loop: asyncio.AbstractEventLoop | None,
        arrive: Callable[[Job], None],
        *,
        number: int = 0,
    ) -> None:
        steps = [step for segment in segments for step in segment.steps]
        self.where = functools.partial(_where, context.explain, steps)
        self.supervisor = Supervisor(loop, executors.supervisors) if loop else None
        self.runners: list[Runner] = []
        self._strays = executors.strays
        widths = [segment.width or 1 for segment in segments if segment.runs_on == "async"]
        shared = context.one_window and sum(width > 1 for width in widths) > 1
        limiter = asyncio.Semaphore(max(widths)) if shared else None
        onward = arrive
        for segment in reversed(segments):
            after = segment.first + len(segment.steps)
            following = steps[after].stage if after < len(steps) else None
            if segment.runs_on == "delivery":
                continue
            parts = (segment, context, segment.steps[-1].stage != following, onward)
            stage = segment.steps[0].stage
            ring = self.supervisor.wakeups[stage].ring if self.supervisor else _nobody
            runner: Runner
            if segment.runs_on == "async":
                runner = CoroutineRunner(*parts)
                runner.open()
                runner.ring, runner.limiter = ring, limiter if runner.width > 1 else None
            elif segment.runs_on == "loop":
                runner = LoopRunner(*parts)
                runner.ring, runner.hosted, runner.strays = ring, bool(loop), executors.strays
            else:
                runner = ThreadRunner(*parts)
                runner.strays, runner.summon = executors.strays, operator.call
                if segment.runs_on != "inline":
                    runner.pool = executors.pool(segment.name, segment.first, runner.width, number)
                    runner.summon = runner.pool.post
            self.runners.insert(0, runner)
            onward = runner.put
        self.put = onward

    def start(self, stop: Callable[[], None], *, on_loop: bool) -> None:
        """Create the tasks. They call `stop` if something else ends them, such as their loop."""
        if self.supervisor and on_loop:
            self.supervisor.start(self.runners, stop)
        elif self.supervisor:
            self.supervisor.loop.call_soon_threadsafe(self.supervisor.start, self.runners, stop)

    def stop(self, in_flight: Iterable[Job]) -> None:
        """Drop the queues and end the tasks, once the flow is stopped. Safe in a finalizer."""
        self._strays.update(dict.fromkeys(in_flight, self.where))
        for runner in self.runners:
            runner.stop()
        if self.supervisor:
            self.supervisor.stop()


def _nobody() -> None:
    pass


def _where(explain: Explain, steps: Sequence[Step], job: Job) -> str:
    """The step and the sample that a job is at. Empty for one that is through."""
    if (at := job.at) >= len(steps) or job.error is not None:
        return ""
    return explain(job, steps[at], getattr(job.progress, "offset", None))
