"""A segment at work: its queue, and the workers that serve it."""

import gc
import threading
from collections.abc import Callable
from itertools import pairwise
from time import perf_counter, sleep, thread_time
from typing import Any
from weakref import WeakKeyDictionary

from asyncloader._engine.context import RunContext
from asyncloader._engine.executors import GRACE
from asyncloader._engine.job import Job
from asyncloader._engine.plan import Segment
from asyncloader._util.threads import ThreadPool
from asyncloader.errors import OutOfMemory

_CPU_EVERY = 4  # jobs; reading a thread's CPU time is a system call


class Runner:
    """The queue in front of a segment. The run's credits bound it."""

    def __init__(
        self,
        segment: Segment,
        context: RunContext,
        ends_stage: bool,
        onward: Callable[[Job], None],
    ) -> None:
        self.segment = segment
        self.first = segment.first
        self.after = segment.first + len(segment.steps)
        self.width = segment.width or 1
        self.queue: dict[int, Job] = {}
        self.stalled: Job | None = None  # waits for memory, and holds up the queue
        self._context = context
        self._onward = onward
        self._lock = threading.Lock()
        self._ordered = self.width == 1 and context.in_order
        self._next = 0
        self._active = 0
        steps = segment.steps
        ends = [a.stage != b.stage for a, b in pairwise(steps)] + [ends_stage]
        counters = [context.counters.stages[step.stage] for step in steps]
        self._steps = list(zip(steps, counters, ends, strict=True))
        self._counter = counters[0]
        self._meter = context.counters.meter(segment)

    def put(self, job: Job) -> None:
        """Queue a job, from any thread."""
        raise NotImplementedError

    def resize(self, width: int) -> None:
        """Change the number of workers. Those beyond it finish what they have in hand."""
        raise NotImplementedError

    def attend(self) -> None:
        """Do the work that needs the loop. Called by the stage's task."""

    def stop(self) -> None:
        """Drop the queue. May be called from a finalizer, so it takes no lock."""
        self._onward = _discard  # opens the cycle through the run, so it is freed at once
        self.queue.clear()
        self.stalled = None

    async def finish(self) -> None:
        """End what runs on the loop. Called by the stage's task after `stop`."""

    def _enqueue(self, job: Job) -> None:
        job.queued = perf_counter()
        self.queue[job.number] = job
        if len(self.queue) > self._counter.peak_depth:
            self._counter.peak_depth = len(self.queue)

    def _dequeue(self) -> Job | None:
        try:
            number = self._next if self._ordered else next(iter(self.queue), -1)
        except RuntimeError:  # `stop` cleared it meanwhile
            return None
        job = self.queue.pop(number, None)
        if job is not None:
            self._next += 1
        return job


class ThreadRunner(Runner):
    """Runs plain functions. `summon(drain)` gets a worker in the segment's lane to call `drain`."""

    summon: Callable[[Callable[[], None]], None]
    pool: ThreadPool  # in a lane that has threads
    strays: WeakKeyDictionary[Job, Any]  # the jobs of stopped runs that a call still holds

    def put(self, job: Job) -> None:
        with self._lock:
            self._enqueue(job)
            if self._active >= self.width or self.stalled is not None:
                return
            self._active += 1
        self.summon(self._drain)

    def resize(self, width: int) -> None:
        with self._lock:
            self.width = self.pool.size = width
            more = max(0, min(len(self.queue), width - self._active))
            self._active += more
        for _ in range(more):
            self.summon(self._drain)

    def retry(self) -> None:
        """Let a job that found no memory try again."""
        with self._lock:
            if self.stalled is None or self._active:
                return
            self._active += 1
        self.summon(self._drain)

    def starving(self) -> Job | None:
        """The stalled job, unless it is being tried again."""
        return None if self._active else self.stalled

    def stop(self) -> None:
        super().stop()
        if any(step.close for step in self.segment.steps):
            self.summon(self._close)

    def _close(self) -> None:
        for step in self.segment.steps:
            if step.close:
                step.close()

    def _drain(self) -> None:
        while self._work_once():
            pass

    def _work_once(self) -> bool:
        """Work on one job. On False the worker has been signed off."""
        with self._lock:
            job = self.stalled or (self._dequeue() if self._active <= self.width else None)
            self.stalled = None
            if job is None or self._context.stopped:
                self._active -= 1
                return False
        if self._work(job) if job.number % _CPU_EVERY else self._work_clocked(job):
            job.at = self.after
            self._onward(job)
            return True
        with self._lock:
            self.stalled = job
            self._active -= 1
        self._context.ring()
        return False

    def _reclaim(self, step: int) -> None:
        """Free what no consumer holds, before a job's last try for memory at this step."""
        deadline = perf_counter() + GRACE
        # The calls of a loop that was left have their memory until they return.
        while perf_counter() < deadline and self._has_strays_past(step):
            sleep(0.001)
        gc.collect()  # a dropped batch may be lying in a dead cycle

    def _has_strays_past(self, step: int) -> bool:
        strays = (reference() for reference in self.strays.keyrefs())
        return any(job and job.at > step and job.error is None for job in strays)

    def _work_clocked(self, job: Job) -> bool:
        began, cpu = perf_counter(), thread_time()
        done = self._work(job)
        self._meter.cpu += thread_time() - cpu
        self._meter.sampled += (perf_counter() - began) / self.width
        return done

    def _work(self, job: Job) -> bool:
        """Run the job's remaining steps here. False means that it must wait for memory."""
        context, occupied = self._context, self._meter.occupied
        last_try, job.last_try = job.last_try, False
        if last_try:
            self._reclaim(job.at)
        began = perf_counter()
        self._counter.waited += began - job.queued
        for step, counter, ends_stage in self._steps[job.at - self.first :]:
            if context.stopped or not context.wanted(job):
                break
            try:
                step.run(job)
            except BaseException as error:
                if step.awaits_memory and isinstance(error, OutOfMemory) and not last_try:
                    job.queued = perf_counter()
                    return False
                context.fail(job, step, getattr(job.progress, "offset", None), error)
                if isinstance(error, KeyboardInterrupt) and _on_main_thread():
                    self._onward(job)
                    raise
                break
            ended = perf_counter()
            if not step.times_itself:
                counter.busy += ended - began
                if context.counters.spans is not None and not job.end:
                    context.counters.span(step.stage, began, ended, job)
            occupied[job.at - self.first] += (ended - began) / self.width
            began = ended
            if ends_stage and not job.end:
                counter.items += job.size
                counter.batches += len(job.parts) or 1
            job.progress = None
            job.at += 1
        return True


class LoopRunner(ThreadRunner):
    """Runs plain functions on the loop, one job a turn, or in a consumer that has to wait."""

    ring: Callable[[], None]  # wakes the stage's task
    hosted = False

    def put(self, job: Job) -> None:
        with self._lock:
            self._enqueue(job)
        self.ring()
        if job.at and not self.hosted:
            self._context.ring()  # it came from another lane, and only the consumer can run it

    def retry(self) -> None:
        if self.stalled is not None:
            self.step(retry=True)
            self.ring()

    def attend(self) -> None:
        began = perf_counter()
        if self.step():
            if self._context.counters.on_callers_loop:
                self._context.counters.stalled(perf_counter() - began)
            if self.queue:
                self.ring()

    def has_work(self) -> bool:
        waiting = self._next in self.queue if self._ordered else bool(self.queue)
        return waiting and self.stalled is None and not self._active

    def step(self, *, retry: bool = False) -> bool:
        """Work on one job now, if there is one and nobody else is working."""
        with self._lock:
            if self._active or (self.stalled is not None and not retry):
                return False
            self._active = 1
        if self._work_once():
            self._active = 0
            return True
        return False

    def stop(self) -> None:
        Runner.stop(self)
        if not self.hosted:
            self._close()

    async def finish(self) -> None:
        self._close()


def _discard(job: Job) -> None:
    pass


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
