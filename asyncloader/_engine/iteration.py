"""One loop over a loader or a pipeline, from its first request to its end."""

import asyncio
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn

from asyncloader._engine.executors import GRACE
from asyncloader._engine.job import Job
from asyncloader._engine.job_source import JobSource
from asyncloader.errors import UsageError

_NOTHING = object()


class Iteration(ABC):
    """It must not refer to its `BatchIterator` or to that one's owner, or they would never die."""

    owner: str  # "loader" or "pipeline", for messages
    other_loop_advice = ""
    closed_advice = ""

    def __init__(self) -> None:
        self.sources: list[JobSource] = []  # the consumer takes from the last
        self._finished = False
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] | None = None
        self._savepoint: Any = None  # while a job is being delivered

    @abstractmethod
    def prepare(self, caller: asyncio.AbstractEventLoop | None) -> None:
        """Set `sources`, without starting them. `caller` is None for a plain loop."""

    @abstractmethod
    def note_left_out(self, job: Job[Any]) -> None:
        """Account for a job that was dropped or has skipped samples. This may fail the job."""

    @abstractmethod
    def deliver(self, job: Job[Any]) -> Any:
        """Count a good job as delivered, and return what the consumer gets."""

    @abstractmethod
    def savepoint(self, job: Job[Any]) -> Any:
        """What `roll_back` needs in order to undo the delivery of this job."""

    @abstractmethod
    def roll_back(self, savepoint: Any) -> None:
        """Take back a delivery, however far it got."""

    @abstractmethod
    def conclude(self) -> None:
        """The source has come to its end."""

    async def next(self, token: object) -> Any:
        """The next item. It holds `token` while it waits, but not in a traceback."""
        self._savepoint = None
        try:
            source = self._source(asyncio.get_running_loop())
            while source and (job := await source.next()) is not None:
                if (item := self._take(job)) is not _NOTHING:
                    return item
            self._end()
            await self.wait_closed()
            raise StopAsyncIteration
        except KeyboardInterrupt:
            self._interrupted()
            raise
        finally:
            del token

    def next_blocking(self) -> Any:
        self._savepoint = None
        try:
            with self._lock:
                source = self._source(None)
                while source and (job := source.next_blocking(self._interrupt)) is not None:
                    if (item := self._take(job)) is not _NOTHING:
                        return item
                self._end()
                raise StopIteration
        except KeyboardInterrupt:
            self._interrupted()
            raise

    def stop(self, reason: str) -> None:
        """Stop the work, from any thread or finalizer. A further request raises, with `reason`."""
        for source in reversed(self.sources):
            source.context.stop(reason)

    def close(self) -> None:
        """Stop the work. A further request finds the loop at its end."""
        self._finished = True
        self.stop("")

    async def wait_closed(self) -> None:
        """Wait for the stopped stages' tasks, so that none is left when the event loop ends."""
        loop = asyncio.get_running_loop()
        tasks = [t for s in self.sources if s.context.loop is loop for t in s.chain.tasks]
        if not all(task.done() for task in tasks):
            await asyncio.wait(tasks, timeout=GRACE)

    def _source(self, caller: asyncio.AbstractEventLoop | None) -> JobSource | None:
        """What to take jobs from. The first request starts the work."""
        if not self.sources:
            if self._finished:
                return None
            began = perf_counter()
            self._interrupt = None if caller else _cancellation_check()
            self.prepare(caller)
            for source in self.sources:
                source.start()
            if caller:
                self.sources[-1].context.counters.stalled(perf_counter() - began)
        source = self.sources[-1]
        context = source.context
        if context.loop is not caller and context.on_callers_loop and not context.stopped:
            raise UsageError(
                "This iterator was started with `async for` or anext(), so its stages run on that "
                f"event loop. Go on awaiting it there{self.other_loop_advice}."
            )
        return source

    def _take(self, job: Job[Any]) -> Any:
        self._savepoint = self.savepoint(job)
        if job.skipped or job.dropped:
            self.note_left_out(job)
        if job.error is not None:
            self._savepoint = None
            self._raise(job)
        if job.dropped:
            self._savepoint = None
            return _NOTHING
        return self.deliver(job)

    def _interrupted(self) -> None:
        """Ctrl-C can strike between any two calls, so the run cannot be trusted."""
        if self._savepoint is not None:  # the consumer never got that item
            self.roll_back(self._savepoint)
            self._finished = False
        self.stop(f"it was interrupted; loop over the {self.owner} again")

    def _raise(self, job: Job[Any]) -> NoReturn:
        error, job.error, job.value = job.error, None, None
        assert error is not None
        self.stop(f"it raised an error; loop over the {self.owner} again")
        try:
            raise error
        finally:
            del error

    def _end(self) -> None:
        """No job is left. That is an error if the work was cut off."""
        if self._finished:
            return
        if stopped := [source.context for source in self.sources if source.context.stopped]:
            self.stop(reason := stopped[0].stop_reason)
            raise UsageError(
                f"This iterator is closed, because {reason}.{self.closed_advice}"
            ) from stopped[0].stop_cause
        self.conclude()
        self.close()


def _cancellation_check() -> Callable[[], None] | None:
    """Under `asyncio.run`, Ctrl-C cancels the main task, which a plain loop would never notice."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return None
    if task is None:
        return None
    reference, before = weakref.ref(task), task.cancelling()

    def check() -> None:
        if (task := reference()) and not task.done() and task.cancelling() > before:
            raise asyncio.CancelledError

    return check
