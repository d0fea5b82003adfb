"""Runners take the jobs of one segment from their stage's queue, and run its steps on them."""

import gc
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import perf_counter, sleep
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import SegmentCounter
from asyncloader._engine.executors import GRACE, Executors
from asyncloader._engine.job import Job, Progress
from asyncloader._engine.job_queue import JobQueue
from asyncloader._engine.plan import Segment
from asyncloader._engine.run_steps import run_steps
from asyncloader._engine.wakeup import Wakeup
from asyncloader.errors import OutOfMemory


class Runner(ABC):
    def __init__(
        self, segment: Segment, context: RunContext, queue: JobQueue, wakeup: Wakeup
    ) -> None:
        """`wakeup` wakes the stage's task."""
        self.segment = segment
        self.first = segment.first
        self.after = segment.first + len(segment.steps)
        self.width = segment.width
        self.onward: Callable[[Job[Any]], None] = _discard  # takes each job that is through
        self._context = context
        self._queue = queue
        self._wakeup = wakeup
        self._lock = threading.Lock()
        self._in_turn = self.width == 1 and context.in_order
        self._active = 0  # workers
        self._counter = SegmentCounter(context.counters, segment)
        self._closers = [step.close for step in reversed(segment.steps) if step.close]

    @abstractmethod
    def put(self, job: Job[Any]) -> None:
        """Queue a job, from any thread."""

    def resize(self, width: int) -> None:
        """Change the number of workers. Those beyond it finish what they have in hand."""
        self.width = self._counter.width = width

    def attend(self) -> bool:
        """Do a little of the work that belongs to the stage's task. True if there was any."""
        return False

    def stop(self) -> None:
        """The run has stopped. It may be called from a finalizer, so it takes no lock."""
        self.onward = _discard  # opens the cycle through the run, so that it is freed at once

    async def finish(self) -> None:  # noqa: B027
        """End what runs on the loop. The stage's task calls it last."""

    def _pass_on(self, job: Job[Any]) -> None:
        if job.end:
            self._context.ends_at = min(self._context.ends_at, job.number)
        job.at, job.progress = self.after, Progress
        self.onward(job)


class ThreadRunner(Runner):
    """Runs plain functions on a thread pool, or inline in the thread that brings the job."""

    def __init__(
        self,
        segment: Segment,
        context: RunContext,
        queue: JobQueue,
        wakeup: Wakeup,
        executors: Executors,
        run_number: int,
    ) -> None:
        super().__init__(segment, context, queue, wakeup)
        pooled = segment.runs_on not in ("inline", "loop")
        self._pool = executors.pool(segment, run_number) if pooled else None
        self._abandoned = executors.abandoned
        self._timer = self._counter if context.counters.of_steps else None
        self._stalled: Job[Any] | None = None  # waits for memory, and holds up the queue
        self._last_try = False  # waiting cannot free any more memory for it

    def put(self, job: Job[Any]) -> None:
        with self._lock:
            self._queue.put(job)
            if self._active >= self.width or self._stalled is not None:
                return
            self._active += 1
        self._start_worker()

    def resize(self, width: int) -> None:
        assert self._pool is not None
        with self._lock:
            super().resize(width)
            self._pool.size = width
            more = max(0, min(self._queue.waiting_for(self.first), width - self._active))
            self._active += more
        for _ in range(more):
            self._start_worker()

    @property
    def out_of_memory(self) -> bool:
        """Whether a job waits for memory, and is not being tried again."""
        return self._stalled is not None and not self._active

    def retry(self, *, last: bool = False) -> None:
        """Let a job that found no memory try again. The `last` try raises if there is none."""
        with self._lock:
            if not self.out_of_memory:
                return
            self._active, self._last_try = 1, last
        self._start_worker()

    def stop(self) -> None:
        running, self._stalled = self.onward is not _discard, None
        super().stop()
        if running and self._closers:
            self._close_soon()

    def _start_worker(self) -> None:
        if self._pool:
            self._pool.post(self._drain)
        else:
            self._drain()

    def _close_soon(self) -> None:
        if self._pool:
            self._pool.post(self._close)
        else:
            self._close()

    def _close(self) -> None:
        while self._closers:
            self._closers.pop()()

    def _drain(self) -> None:
        try:
            while self._work_once():
                pass
        except Exception as error:
            self._context.abort(error)

    def _work_once(self) -> bool:
        """Work on one job. On False the worker has been signed off."""
        with self._lock:
            job, self._stalled = self._stalled, None
            if job is None and self._active <= self.width:
                job = self._queue.take(self.first, in_turn=self._in_turn)
            if job is None or self._context.stopped:
                self._active -= 1
                return False
        if self._timer.sampling_cpu(self._work, job) if self._timer else self._work(job):
            self._pass_on(job)
            return True
        with self._lock:
            self._stalled = job
            self._active -= 1
        self._context.wake_consumers()
        return False

    def _work(self, job: Job[Any]) -> bool:
        """Run the job's remaining steps. False means that it must wait for memory."""
        steps, last_try, self._last_try = self.segment.steps, self._last_try, False
        if last_try:
            self._reclaim(job.at)
        try:
            run_steps(steps[job.at - self.first :], job, self._context, self._timer)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and _on_main_thread():
                raise
            step = steps[job.at - self.first]
            if step.awaits_memory and isinstance(error, OutOfMemory) and not last_try:
                return False
            self._context.fail(job, step, error)
        return True

    def _reclaim(self, step: int) -> None:
        """Free what no consumer holds, before a job's last try for memory at this step."""
        deadline = perf_counter() + GRACE
        # The calls of a loop that was left have their memory until they return.
        while perf_counter() < deadline and self._abandoned_past(step):
            sleep(0.001)
        gc.collect()  # a dropped batch may be lying in a dead cycle

    def _abandoned_past(self, step: int) -> bool:
        jobs = (reference() for reference in self._abandoned.keyrefs())
        return any(job and job.at > step and job.error is None for job in jobs)


class LoopRunner(ThreadRunner):
    """Runs plain functions in the stage's task, one job in each turn of the loop.

    A plain `for` that has no loop calls `attend` itself.
    """

    _attending = False

    def attend(self) -> bool:
        with self._lock:
            if self._attending or not self._active:
                return False
            self._attending = True
        began = perf_counter()
        if self._work_once():
            with self._lock:
                self._active = int(self._queue.waiting_for(self.first) > 0)
        self._attending = False
        if self._active:
            self._start_worker()
        if self._context.on_callers_loop:
            self._context.counters.stalled(perf_counter() - began)
        return True

    @property
    def has_work(self) -> bool:
        return bool(self._active) and not self._attending

    async def finish(self) -> None:
        self._close()

    def _start_worker(self) -> None:
        if self._context.loop:
            self._wakeup.wake()
        else:
            self._context.wake_consumers()

    def _close_soon(self) -> None:
        if not self._context.loop:
            self._close()


def _discard(job: Job[Any]) -> None:
    pass


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
