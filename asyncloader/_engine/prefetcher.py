"""One pass through a plan: credits, and the last hop to the consumer."""

import asyncio
import contextlib
import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from asyncloader._engine.chain import StageChain
from asyncloader._engine.context import RunContext
from asyncloader._engine.executors import Executors
from asyncloader._engine.iterator import no_interrupt
from asyncloader._engine.job import STAGES, Job, StageName
from asyncloader._engine.plan import Segment
from asyncloader._engine.runners import LoopRunner, ThreadRunner
from asyncloader._engine.wakeup import resolve, turn, wake
from asyncloader.errors import BatchTimeoutError

_SIGNAL_CHECK = 0.05  # seconds between looks at a blocked task's pending cancellation
_QUANTUM = 0.001  # seconds for which the parts of a bundle may follow each other without a turn


class Prefetcher:
    """Keeps up to `prefetch` jobs in flight, and hands them over.

    Taking a job has no await in it, so a cancelled wait consumes nothing. `next` and
    `next_blocking` return None when the source is exhausted or the run has been stopped.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        context: RunContext,
        executors: Executors,
        loop: asyncio.AbstractEventLoop | None,
        *,
        prefetch: int,
        timeout: float | None,
        limit: int | None = None,
        number: int = 0,
        tuner: Any = None,
    ) -> None:
        """`loop` hosts the stage tasks. A plan with no async segment can do without one."""
        self.context = context
        self.prefetch = prefetch
        self.loop = loop
        self.on_callers_loop = False
        self._timeout = timeout or math.inf
        self._total: float = math.inf if limit is None else limit
        self._total_is_exact = limit is not None
        self._issued = self._delivered = 0
        self._handed_at = 0.0
        self._last_part = Job(0)  # stands for the batch that the consumer has, on a timeline
        # Since when we have kept the consumer's event loop from its other tasks, if it has one.
        self._held_since = math.inf
        self._tuner = tuner
        self._jobs: dict[int, Job] = {}  # in flight, oldest first
        self._ready: dict[int, Job] = {}
        self._parts: deque[Job] = deque()  # of the bundle being delivered
        self._turn_due = 0.0
        self._callbacks: object = True
        self._line = line = StageChain(
            segments, context, executors, loop, self._arrive, number=number
        )
        self._supervisor, self._runners = line.supervisor, line.runners
        self._finisher = segments[-1].steps[0] if segments[-1].runs_on == "delivery" else None
        # The finisher does the work of its own stage and of those after it.
        finishing = STAGES[STAGES.index(segments[-1].steps[0].stage) :]
        self._finishing = [context.counters.stages[stage] for stage in finishing]
        self._finisher_meter = context.counters.meter(segments[-1]).occupied
        self._benches = [s for s in self._runners if isinstance(s, LoopRunner)]
        self._hungry = [
            runner
            for runner in self._runners
            if isinstance(runner, ThreadRunner)
            and any(step.awaits_memory for step in runner.segment.steps)
        ]

    def start(self, *, on_loop: bool) -> None:
        """Issue the first jobs. `on_loop` says that the caller is running on the hosting loop."""
        if self._supervisor and on_loop:
            self.on_callers_loop = True
            # What asyncio's own loop is about to run. Any other loop always gets its turn.
            self._callbacks = getattr(self.loop, "_ready", True)
        self.context.counters.on_callers_loop = self.on_callers_loop
        self.context.counters.start_clock()
        self._line.start(self.stop, on_loop=on_loop)
        if self._tuner:
            self._apply(self._tuner.setting)
        self._issue()

    def stop(self) -> None:
        """Drop the work in flight, without waiting. Safe from any thread or finalizer."""
        if self.context.stopped:
            return
        self.context.stop()
        self.context.counters.stop_clock()
        self._ready.clear()
        self._parts.clear()
        self._line.stop(list(self._jobs.values()))
        self._jobs.clear()
        if self._finisher and self._finisher.close:
            self._finisher.close()
        self.context.ring()

    @property
    def task(self) -> asyncio.Task[None] | None:
        """The supervisor, once it has been created."""
        return self._supervisor.task if self._supervisor else None

    @property
    def exhausted(self) -> bool:
        """Whether every job has been delivered."""
        return self._delivered >= self._total and not self._parts

    @property
    def delivered_last(self) -> bool:
        """`exhausted`, where that was known from the last job itself and so not from timing."""
        return self._delivered >= self._total and self._total_is_exact and not self._parts

    async def next(self) -> Job | None:
        self._held_since = asked = self._ask()
        if not self._parts or self._callbacks or asked > self._turn_due:
            await turn()
            self._held_since = perf_counter()
            self._turn_due = self._held_since + _QUANTUM
        while not self._parts:
            if (job := self._poll()) is not None:
                return self._hand_over(job, asked)
            if self.context.stopped or self.exhausted:
                return None
            began = perf_counter()
            await self._wait(self._time_left(asked))
            self._held_since = self._starved_since(began)
        return self._next_part(asked)

    def next_blocking(self, interrupt: Callable[[], None]) -> Job | None:
        """`next` for a plain loop. `interrupt` is called now and then, and may raise."""
        asked = self._ask()
        self._held_since = math.inf if interrupt is no_interrupt else asked
        interrupt()
        if self._parts:
            return self._next_part(asked)
        while (job := self._poll()) is None:
            if self.context.stopped or self.exhausted:
                return None
            latch = threading.Lock()
            latch.acquire()
            self.context.waiters.append(latch.release)
            try:
                if not self._has_news():
                    began = perf_counter()
                    latch.acquire(timeout=min(self._time_left(asked), _SIGNAL_CHECK))
                    self._starved_since(began)
            finally:
                self._forget(latch.release)
            interrupt()
        return self._hand_over(job, asked)

    def next_ready(self) -> Job | None:
        """The next job if it is there already, and did not fail."""
        job = self._deliverable()
        return self._hand_over(job, self._ask()) if job and job.error is None else None

    def depths(self) -> dict[StageName, int]:
        """How many jobs are queued in front of each stage."""
        depths: dict[StageName, int] = {}
        for runner in self._runners:
            stage = runner.segment.steps[0].stage
            depths[stage] = depths.get(stage, 0) + len(runner.queue)
        return depths

    def doing(self) -> str:
        """Where the oldest unfinished job is."""
        places = map(self._line.where, list(self._jobs.values()))
        return next(filter(None, places), "")

    def _apply(self, setting: Any) -> None:
        self.prefetch = setting.credits
        for runner in self._runners:
            if setting.widths.get(runner.first, runner.width) != runner.width:
                runner.resize(setting.widths[runner.first])

    def _issue(self) -> None:
        context, put = self.context, self._runners[0].put
        while (
            self._issued < self._total
            and self._issued - self._delivered < self.prefetch
            and self._issued <= context.failed_at
            and not context.stopped
        ):
            job = self._jobs[self._issued] = Job(self._issued)
            self._issued += 1
            put(job)

    def _arrive(self, job: Job) -> None:
        """The last hop: a dict and a wake-up."""
        context = self.context
        if job.end:
            if job.number < self._total:
                self._total, self._total_is_exact = job.number, False
        elif job.number <= context.failed_at and not context.stopped:
            if job.last and job.error is None:
                self._total, self._total_is_exact = job.number + 1, True
            self._ready[job.number] = job
        if context.stopped:
            self._ready.clear()
        if context.waiters and self._has_news():
            context.ring()
        for runner in self._hungry:
            if runner.segment.runs_on != "loop":
                runner.retry()

    def _ask(self) -> float:
        now = perf_counter()
        if self._handed_at:
            counters = self.context.counters
            counters.consumer_busy += now - self._handed_at
            if counters.spans is not None:
                counters.span("step", self._handed_at, now, self._last_part, "consumer")
            self._handed_at = 0.0
        for runner in self._hungry:
            runner.retry()
        return now

    def _deliverable(self) -> Job | None:
        if self.context.in_order:
            return self._ready.get(self._delivered)
        oldest = min(self._jobs.copy(), default=None)
        ready = list(self._ready.values())
        failed = [job for job in ready if job.error is not None and job.number == oldest]
        return next(iter(failed or [job for job in ready if job.error is None]), None)

    def _starving(self) -> ThreadRunner | None:
        """A station whose job waits for memory that no job ahead of it will give back."""
        for runner in self._hungry:
            if runner.starving() and not any(
                job.at >= runner.after and self.context.wanted(job)
                for job in list(self._jobs.values())
            ):
                return runner
        return None

    def _has_news(self) -> bool:
        return bool(
            self._deliverable()
            or self._parts
            or self.context.stopped
            or self.exhausted
            or self._starving()
            or (not self._supervisor and any(bench.has_work() for bench in self._benches))
        )

    def _poll(self) -> Job | None:
        while (job := self._deliverable()) is None:
            if runner := self._starving():
                if stalled := runner.stalled:
                    stalled.last_try = True
                runner.retry()
            elif self._supervisor or not any(bench.step() for bench in self._benches):
                break
        return job

    def _hand_over(self, job: Job, asked: float) -> Job | None:
        if self._ready.pop(job.number, None) is None:
            return None  # another thread has just stopped the run
        self._jobs.pop(job.number, None)
        if job.error is not None:
            return job
        if not (counters := self.context.counters).items:
            counters.first_wait = counters.consumer_waited + perf_counter() - asked
        if self._tuner and self._tuner.observe(job):
            self._apply(self._tuner.setting)
        self._parts.extend(job.parts or (job,))
        job.parts = ()
        self._delivered += 1
        self._issue()  # now, because the consumer's step may block the loop
        if self.context.waiters:
            self.context.ring()
        return self._next_part(asked)

    def _next_part(self, asked: float) -> Job | None:
        try:
            job = self._parts.popleft()
        except IndexError:
            return None  # another thread has just stopped the run
        counters, size = self.context.counters, job.size
        if (step := self._finisher) is None:
            now = perf_counter()
        else:
            began = perf_counter()
            try:
                step.run(job)
            except Exception as error:
                self.context.fail(job, step, None, error)
                return job
            now = perf_counter()
            self._finishing[0].busy += now - began
            self._finisher_meter[0] += now - began
            if counters.spans is not None:
                counters.span(step.stage, began, now, job)
            for counter in self._finishing:
                counter.items += size
                counter.batches += 1
        counters.items += size
        counters.batches += not job.void
        self._handed_at = now
        counters.consumer_waited += now - asked
        if now - self._held_since > counters.worst_stall:
            counters.worst_stall = now - self._held_since
        if counters.spans is not None:
            counters.span("wait", asked, now, job, "consumer")
            self._last_part.number, self._last_part.size = job.number, size
        return job

    def _starved_since(self, began: float) -> float:
        now = perf_counter()
        if self._delivered:
            self.context.counters.starved += now - began
        return now

    def _time_left(self, asked: float) -> float:
        waited = perf_counter() - asked
        if waited >= self._timeout:
            self.context.counters.consumer_waited += waited
            raise BatchTimeoutError(
                f"No batch arrived within timeout={self._timeout:g} s. It is stuck {self.doing()}."
            )
        return self._timeout - waited

    async def _wait(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()
        waiter = functools.partial(wake, future, threading.get_ident())
        timer = loop.call_later(seconds, resolve, future) if seconds < math.inf else None
        self.context.waiters.append(waiter)
        try:
            if not self._has_news():
                await future
        finally:
            self._forget(waiter)
            if timer:
                timer.cancel()

    def _forget(self, waiter: Callable[[], object]) -> None:
        if self.context.waiters:
            with contextlib.suppress(ValueError):
                self.context.waiters.remove(waiter)
