"""The runner of async steps. All batches share its workers, so a slow call holds up no other."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job, Progress
from asyncloader._engine.job_queue import JobQueue
from asyncloader._engine.plan import Segment
from asyncloader._engine.run_steps import run_steps_async
from asyncloader._engine.runners import Runner
from asyncloader._engine.wakeup import Wakeup, is_being_destroyed, resolve


class _PendingCalls:
    """The calls of one job: one for each sample, or one for the whole batch."""

    __slots__ = ("began", "failed", "job", "left")

    def __init__(self, job: Job[Any], count: int) -> None:
        self.job = job
        self.began = 0.0  # when the first one did
        self.left = count
        self.failed = count  # the lowest offset that has failed


class CoroutineRunner(Runner):
    """Runs coroutine functions in up to `width` child tasks of the stage's task.

    The workers are plain asyncio tasks, each cancelled at most once. Under a cancel scope, the
    awaits in the `finally` blocks of the user's code would be cancelled as well.
    """

    def __init__(
        self,
        segment: Segment,
        context: RunContext,
        queue: JobQueue,
        wakeup: Wakeup,
        limiter: asyncio.Semaphore | None,
    ) -> None:
        """`limiter` bounds the calls of several runners together."""
        super().__init__(segment, context, queue, wakeup)
        self._limiter = limiter or contextlib.nullcontext()
        self._each = segment.steps[0].each
        self._calls: deque[tuple[_PendingCalls, int]] = deque()
        self._workers: set[asyncio.Task[None]] = set()
        self._idle: list[asyncio.Future[None]] = []  # each wakes a worker that has no call
        self._running: dict[asyncio.Task[Any], tuple[_PendingCalls, int]] = {}  # not cancelled

    def put(self, job: Job[Any]) -> None:
        with self._lock:
            self._queue.put(job)
        self._wakeup.wake()

    def resize(self, width: int) -> None:
        super().resize(width)
        self._wakeup.wake()

    def attend(self) -> bool:
        if self._context.failed_at < float("inf"):
            self._cancel_unwanted()
        while job := self._take():
            if not self._context.wanted(job) or (self._each and not job.size):
                self._pass_on(job)
                continue
            pending = _PendingCalls(job, job.size if self._each else 1)
            if self._each:
                job.progress = _progress(self._running, job.number)
            self._calls.extend([(pending, offset) for offset in range(pending.left)])
        count = min(len(self._calls), self.width - self._active)
        for _ in range(count):
            self._active += 1
            self._start_worker()
        return count > 0

    async def finish(self) -> None:
        self._calls.clear()
        self._cancel_unwanted()
        while self._idle:
            resolve(self._idle.pop())
        if self._workers:
            await asyncio.wait(self._workers)
        while self._closers:
            await self._closers.pop()()

    def _start_worker(self) -> None:
        """Waking an idle worker costs far less than a new task."""
        while self._idle:
            if not (idle := self._idle.pop()).cancelled():
                idle.set_result(None)
                return
        worker = asyncio.create_task(self._serve(), name=f"asyncloader.{self.segment.name}.worker")
        self._workers.add(worker)
        worker.add_done_callback(self._workers.discard)

    def _take(self) -> Job[Any] | None:
        with self._lock:
            return self._queue.take(self.first, in_turn=self._in_turn)

    def _wanted(self, pending: _PendingCalls, offset: int) -> bool:
        """Samples before a failed one still run, so that the same error always wins."""
        context = self._context
        return not (
            context.stopped or pending.job.number > context.failed_at or offset > pending.failed
        )

    def _cancel_unwanted(self) -> None:
        for worker, call in list(self._running.items()):
            if not self._wanted(*call):
                del self._running[worker]
                worker.cancel()

    async def _serve(self) -> None:
        context, worker = self._context, asyncio.current_task()
        assert worker is not None
        try:
            while True:
                await context.counters.watching(self._work(worker))
                if context.stopped or worker.cancelling():
                    return
                self._idle.append(idle := worker.get_loop().create_future())
                await idle
        except Exception as error:
            context.abort(error)

    async def _work(self, worker: asyncio.Task[None]) -> None:
        context, calls, steps = self._context, self._calls, self.segment.steps
        cancelled = False
        while calls and self._active <= self.width and not (cancelled or context.stopped):
            pending, offset = self._running[worker] = calls.popleft()
            job = pending.job
            try:
                if self._wanted(pending, offset):
                    async with self._limiter:
                        pending.began = pending.began or perf_counter()
                        await run_steps_async(steps, job, context, offset, self._counter)
            except BaseException as error:
                if is_being_destroyed(worker):
                    raise
                if self._wanted(pending, offset):
                    pending.failed = offset
                    context.fail(job, steps[0], error, Progress(offset) if self._each else None)
            cancelled = self._running.pop(worker, None) is None
            pending.left -= 1
            if not pending.left:
                if context.wanted(job):
                    self._counter.calls_done(job, pending.began)
                self._pass_on(job)
        self._active -= 1
        if cancelled:
            self._wakeup.wake()  # another worker takes its place


def _progress(running: dict[Any, tuple[_PendingCalls, int]], number: int) -> Callable[[], Progress]:
    """Names the first of a job's samples that is being awaited."""

    def progress() -> Progress:
        offsets = (at for pending, at in list(running.values()) if pending.job.number == number)
        return Progress(min(offsets, default=None))

    return progress
