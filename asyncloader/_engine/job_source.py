"""Waiting for the next finished job, with or without an event loop."""

import asyncio
import contextlib
import functools
import math
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import perf_counter
from typing import Any

from asyncloader._engine.chain import StageChain
from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job
from asyncloader._engine.wakeup import resolve, turn, wake
from asyncloader.errors import BatchTimeoutError

_SIGNAL_CHECK = 0.05  # seconds between looks at a blocked task's pending cancellation
_QUANTUM = 0.001  # seconds for which jobs that are at hand may follow each other without a turn


class JobSource(ABC):
    """Hands finished jobs to a consumer, and counts the consumer's time.

    Taking a job has no await in it, so a cancelled wait consumes nothing. `next` and
    `next_blocking` return None when the source is exhausted or the run has stopped.
    """

    chain: StageChain
    at_hand: object = False  # true while the next job can be had without a turn of the loop

    def __init__(self, context: RunContext, timeout: float | None) -> None:
        self.context = context
        self.timeout = timeout
        self._counters = context.counters
        self._handed_at = 0.0  # when the consumer got the job that it is working on
        self._latest: tuple[int, int] | None = None  # the number and the size of that job
        # Since when we have kept the consumer's event loop from its other tasks, if it has one.
        self._held_since = math.inf
        self._turn_due = 0.0
        # What asyncio's own loop is about to run. Any other loop always gets its turn.
        self._callbacks = getattr(context.loop, "_ready", True) if context.on_callers_loop else True

    @abstractmethod
    def start(self) -> None:
        """Begin loading."""

    @abstractmethod
    def poll(self) -> Job[Any] | None:
        """Take the next job if it is finished. Its `last` says whether another follows."""

    @abstractmethod
    def has_news(self) -> bool:
        """Whether `poll` has anything to do, or the run is over."""

    @property
    @abstractmethod
    def exhausted(self) -> bool:
        """Whether every job has been taken."""

    async def next(self) -> Job[Any] | None:
        self._held_since = asked = self._asked()
        is_due = not self.at_hand or self._callbacks or asked > self._turn_due
        if is_due and self.has_news():  # a wait gives the loop its turn too
            await turn()
            self._held_since = perf_counter()
            self._turn_due = self._held_since + _QUANTUM
        while (job := self.poll()) is None:
            if self.context.stopped or self.exhausted:
                return None
            began = perf_counter()
            await self._wait(self._time_left(asked))
            self._held_since = self._starved_since(began)
        return self._handed(job, asked)

    def next_blocking(self, interrupt: Callable[[], None] | None) -> Job[Any] | None:
        """`next` for a plain loop. Inside a task, `interrupt` is called now and then."""
        asked = self._asked()
        self._held_since = asked if interrupt else math.inf
        while True:
            if interrupt:
                interrupt()
            if (job := self.poll()) is not None:
                return self._handed(job, asked)
            if self.context.stopped or self.exhausted:
                return None
            self._block(asked)

    def _asked(self) -> float:
        now = perf_counter()
        if self._handed_at and self._latest:
            self._counters.consumer_busy += now - self._handed_at
            if self._counters.spans is not None:
                self._counters.span("step", self._handed_at, now, *self._latest, "consumer")
            self._handed_at = 0.0
        return now

    def _handed(self, job: Job[Any], asked: float) -> Job[Any]:
        if job.error is None:
            self._handed_at = now = perf_counter()
            self._latest = job.number, job.size
            counters = self._counters
            counters.consumer_waited += now - asked
            if not counters.items:
                counters.first_wait = counters.consumer_waited
            counters.items += job.size
            counters.batches += not job.dropped
            if now - self._held_since > counters.worst_stall:
                counters.worst_stall = now - self._held_since
            if counters.spans is not None:
                counters.span("wait", asked, now, job.number, job.size, "consumer")
        return job

    def _starved_since(self, began: float) -> float:
        now = perf_counter()
        if self._latest:
            self._counters.starved += now - began
        return now

    def _time_left(self, asked: float) -> float:
        if self.timeout is None:
            return math.inf
        if (waited := perf_counter() - asked) < self.timeout:
            return self.timeout - waited
        self._counters.consumer_waited += waited
        places = map(self.chain.where, list(self.chain.jobs.values()))
        raise BatchTimeoutError(
            f"No batch arrived within timeout={self.timeout:g} s. "
            f"It is stuck {next(filter(None, places), '')}."
        )

    async def _wait(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()
        waker = functools.partial(wake, future, threading.get_ident())
        timer = loop.call_later(seconds, resolve, future) if seconds < math.inf else None
        self.context.consumers.add(waker)
        try:
            if not self.has_news():
                await future
        finally:
            self.context.consumers.discard(waker)
            if timer:
                timer.cancel()

    def _block(self, asked: float) -> None:
        wakeups = queue.SimpleQueue[None]()
        waker = functools.partial(wakeups.put, None)
        self.context.consumers.add(waker)
        try:
            if not self.has_news():
                began = perf_counter()
                with contextlib.suppress(queue.Empty):
                    wakeups.get(timeout=min(self._time_left(asked), _SIGNAL_CHECK))
                self._starved_since(began)
        finally:
            self.context.consumers.discard(waker)
