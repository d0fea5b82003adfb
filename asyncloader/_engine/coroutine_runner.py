"""The async lane: one window of calls shared by all batches, so a slow one drains nothing."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import perf_counter

from asyncloader._engine.job import Job
from asyncloader._engine.runners import Runner


class _PendingCalls:
    """The calls of one job. It is also the job's `progress`."""

    __slots__ = ("began", "failed", "job", "left", "running")

    def __init__(self, job: Job, calls: int) -> None:
        self.job = job
        self.began = 0.0  # its first call
        self.left = calls
        self.failed = calls  # the lowest offset that failed
        self.running: set[int] = set()

    @property
    def offset(self) -> int | None:
        return min(self.running.copy(), default=None)


class CoroutineRunner(Runner):
    """Runs coroutine functions on up to `width` worker tasks.

    The workers are plain asyncio tasks, cancelled once: under a cancel scope, the awaits in the
    `finally` blocks of the user's code would be cancelled as well.
    """

    ring: Callable[[], None]  # wakes the stage's task
    limiter: asyncio.Semaphore | None = None  # shared when a run has several windows

    def open(self) -> None:
        self._calls: deque[tuple[_PendingCalls, int]] = deque()
        self._workers: set[asyncio.Task[None]] = set()
        self._each = self.segment.steps[0].each

    def put(self, job: Job) -> None:
        with self._lock:
            self._enqueue(job)
        self.ring()

    def resize(self, width: int) -> None:
        self.width = width
        self.ring()

    def attend(self) -> None:
        while True:
            with self._lock:
                job = self._dequeue()
            if job is None:
                break
            self._counter.waited += perf_counter() - job.queued
            if not self._context.wanted(job):
                self._pass_on(job)
                continue
            tally = _PendingCalls(job, job.size if self._each else 1)
            if self._each:
                job.progress = tally
            self._calls.extend([(tally, offset) for offset in range(tally.left)])
        for _ in range(min(len(self._calls), self.width - self._active)):
            self._active += 1
            name = f"asyncloader.{self.segment.name}.worker"
            worker = asyncio.create_task(self._watched(), name=name)
            self._workers.add(worker)
            worker.add_done_callback(self._workers.discard)

    async def finish(self) -> None:
        self._calls.clear()
        for worker in self._workers:
            worker.cancel()
        if self._workers:
            await asyncio.wait(self._workers)
        for step in self.segment.steps:
            if step.close:
                await step.close()

    async def _watched(self) -> None:
        await self._context.counters.watching(self._work())

    async def _work(self) -> None:
        context, calls, each, limiter = self._context, self._calls, self._each, self.limiter
        occupied = self._meter.occupied
        while calls and not context.stopped and self._active <= self.width:
            tally, offset = calls.popleft()
            job = tally.job
            if limiter:
                await limiter.acquire()
            tally.running.add(offset)
            for number, (step, counter, _) in enumerate(self._steps):
                # Samples before a failed one still run, so that the same error always wins.
                if job.number > context.failed_at or offset >= tally.failed or job.end:
                    break
                began = perf_counter()
                tally.began = tally.began or began
                try:
                    await (step.run(job, offset) if each else step.run(job))
                except GeneratorExit:
                    raise
                except BaseException as error:
                    if context.stopped:
                        return
                    if offset < tally.failed:
                        tally.failed = offset
                        at = offset if each else getattr(job.progress, "offset", None)
                        context.fail(job, step, at, error)
                seconds = perf_counter() - began
                counter.busy += seconds
                occupied[number] += seconds / self.width
            self._meter.calls += 1
            tally.running.discard(offset)
            if limiter:
                limiter.release()
            tally.left -= 1
            if not tally.left:
                if context.counters.spans is not None and context.wanted(job):
                    name = self.segment.name
                    context.counters.span(
                        name, tally.began, perf_counter(), job, f"{name} coroutines"
                    )
                self._pass_on(job)
        self._active -= 1

    def _pass_on(self, job: Job) -> None:
        if self._context.wanted(job):
            for _, counter, ends_stage in self._steps:
                if ends_stage:
                    counter.items += job.size
                    counter.batches += 1
        job.progress = None
        job.at = self.after
        self._onward(job)
