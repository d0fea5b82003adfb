"""Keeps up to `prefetch` batches loading, and hands finished ones to the caller."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from asyncloader._engine.chain import StageChain
from asyncloader._engine.context import RunContext
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import Job
from asyncloader._engine.job_source import JobSource
from asyncloader._engine.plan import Segment
from asyncloader._engine.runners import LoopRunner, ThreadRunner

_BURST = 4096  # jobs that are issued at once, so that a huge `prefetch` costs only what is loaded


class Prefetcher(JobSource):
    def __init__(
        self,
        segments: Sequence[Segment],
        context: RunContext,
        executors: Executors,
        *,
        prefetch: int,
        timeout: float | None = None,
        limit: int | None = None,
        on_job: Callable[[Job[Any], StageChain], None] | None = None,
        shared_limit: bool = False,
        run_number: int = 0,
    ) -> None:
        """It ends after `limit` jobs. `on_job` sees each good job just before it is handed over."""
        super().__init__(context, timeout)
        self._total: float = math.inf if limit is None else limit
        # Otherwise it depends on timing whether the total is known when the last job is taken.
        self._total_is_exact = limit is not None
        self._issued = self._taken = 0
        self._ready: dict[int, Job[Any]] = {}
        self._on_job = on_job
        self.chain = StageChain(
            segments,
            context,
            executors,
            self._arrive,
            capacity=prefetch,
            shared_limit=shared_limit,
            run_number=run_number,
        )
        runners = [runner for runner in self.chain.runners if isinstance(runner, ThreadRunner)]
        self._allocating = [r for r in runners if any(s.awaits_memory for s in r.segment.steps)]
        # Without a loop there are no tasks, and the consumer does their work while it waits.
        self._unattended = [r for r in runners if isinstance(r, LoopRunner) and not context.loop]
        context.stop_hooks[self._ready.clear] = None

    def start(self) -> None:
        self._counters.start_clock(on_callers_loop=self.context.on_callers_loop)
        self.context.stop_hooks[self._counters.stop_clock] = None
        self.chain.start()
        self._issue()

    @property
    def exhausted(self) -> bool:
        return self._taken >= self._total

    def poll(self) -> Job[Any] | None:
        while (job := self._next_ready()) is None:
            if runner := self._short_of_memory():
                runner.retry(last=True)
            elif not any(runner.attend() for runner in self._unattended):
                return None
        if self._ready.pop(job.number, None) is None:
            return None  # another thread has just stopped the run
        self.chain.release(job)
        if job.error is None:
            self._taken += 1
            job.last = self._total_is_exact and self._taken >= self._total
            if self._on_job:
                self._on_job(job, self.chain)
            self._issue()  # now, because the consumer's step may block the loop
            if self.context.consumers:
                self.context.wake_consumers()
        return job

    def has_news(self) -> bool:
        return bool(
            self._next_ready()
            or self.context.stopped
            or self.exhausted
            or self._short_of_memory()
            or any(runner.has_work for runner in self._unattended)
        )

    def _asked(self) -> float:
        for runner in self._allocating:  # the consumer may have dropped a batch
            runner.retry()
        return super()._asked()

    def _issue(self) -> None:
        context, chain, most = self.context, self.chain, min(self._total, self._issued + _BURST)
        while self._issued < min(most, context.failed_at, context.ends_at) and chain.has_room:
            self._issued += 1
            chain.issue(Job(self._issued - 1, None))

    def _arrive(self, job: Job[Any]) -> None:
        """The last hop is a dict and a wake-up. A queue with an `await` could lose a job."""
        context = self.context
        if job.end:
            if job.number < self._total:
                self._total, self._total_is_exact = job.number, False
        elif job.number <= context.failed_at:
            if job.last and job.error is None:
                self._total, self._total_is_exact = job.number + 1, True
            self._ready[job.number] = job
        if context.stopped:
            self._ready.clear()
        if context.consumers and self.has_news():
            context.wake_consumers()
        for runner in self._allocating:
            runner.retry()

    def _next_ready(self) -> Job[Any] | None:
        """Out of order, a failed job still waits for all that were issued before it."""
        if self.context.in_order:
            return self._ready.get(self._taken)
        oldest = min(self.chain.jobs, default=None)
        ready = list(self._ready.values())
        failed = [job for job in ready if job.error is not None and job.number == oldest]
        return next(iter(failed or [job for job in ready if job.error is None]), None)

    def _short_of_memory(self) -> ThreadRunner | None:
        """A runner whose job waits for memory that no job ahead of it will give back."""
        for runner in self._allocating:
            if runner.out_of_memory and not any(
                job.at >= runner.after and self.context.wanted(job)
                for job in list(self.chain.jobs.values())
            ):
                return runner
        return None
