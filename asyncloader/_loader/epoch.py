"""The iterator over one epoch, for either kind of loop."""

import asyncio
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from asyncloader._engine.executors import GRACE
from asyncloader._engine.iterator import cancellation_check, no_interrupt
from asyncloader._engine.job import Job
from asyncloader._loader.core import LoaderCore, Pass
from asyncloader.errors import UsageError


class Epoch:
    """The state behind a loader's iterator."""

    def __init__(self, core: LoaderCore, num_batches: int | None, numbered: bool) -> None:
        self._core = core
        self._num_batches = num_batches
        self._numbered = numbered
        self._pass: Pass | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] = no_interrupt

    def close(self) -> None:
        self._closed = True
        if self._pass:
            self._pass.run.stop()

    async def next(self, token: object) -> Any:
        try:
            loop = asyncio.get_running_loop()
            current = self._pass or self._begin(loop, StopAsyncIteration)
            if current.run.loop is not loop:
                self._check_host(current)
            run = current.run
            job = await run.next()
            while run is not current.run or (
                job and (job.parts or job.skipped) and self._passed_over(current, job)
            ):
                run = current.run
                job = await run.next()
            if job is None and current.run.exhausted:
                self._conclude(current)
                await self.wind_down()
            return self._deliver(current, job, StopAsyncIteration)
        finally:
            del token

    def next_blocking(self) -> Any:
        with self._lock:
            if self._pass is None:
                self._interrupt = cancellation_check()
            current = self._pass or self._begin(None, StopIteration)
            if current.run.loop is not None:
                self._check_host(current)
            try:
                job = current.run.next_blocking(self._interrupt)
                while job and (job.parts or job.skipped) and self._passed_over(current, job):
                    job = current.run.next_blocking(self._interrupt)
            except KeyboardInterrupt:
                # It can strike between any two instructions, so the run cannot be trusted.
                if current is self._core.current:
                    self._core.end("it was interrupted; loop over the loader again")
                raise
            if job is None and current.run.exhausted:
                self._conclude(current)
            return self._deliver(current, job, StopIteration)

    async def wind_down(self) -> None:
        """Wait for the stopped run's tasks, so that none is left when the loop has ended."""
        task = self._pass.run.task if self._pass else None
        if task and not task.done() and task.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([task], timeout=GRACE)

    def _begin(self, loop: asyncio.AbstractEventLoop | None, stop: type[Exception]) -> Pass:
        if self._closed:
            raise stop
        began = perf_counter()
        self._pass = self._core.begin(loop, self._num_batches)
        if loop:
            self._core.counters.stalled(perf_counter() - began)
        return self._pass

    def _check_host(self, current: Pass) -> None:
        run = current.run
        if run.on_callers_loop and not run.context.stopped:
            raise UsageError(
                "This iterator was started with `async for` or anext(), so its stages run on that "
                "event loop. Go on awaiting it there, or pass background=True."
            )

    def _passed_over(self, current: Pass, job: Job) -> bool:
        """Deal with a failed bundle or with bad samples. True if another job is to be taken."""
        if job.parts:
            if retry := isinstance(job.error, Exception):
                self._core.unbundle(current)
            return retry
        self._core.skips.count(job, self._core.cursor)
        if empty := job.void and job.error is None:
            self._core.deliver(current, job)
        return empty

    def _conclude(self, current: Pass) -> None:
        if not current.run.context.stopped:
            core = self._core
            core.finish(current, current.reader.final_state or core.cursor.source_state)

    def _deliver(self, current: Pass, job: Job | None, stop: type[Exception]) -> Any:
        if job is None:
            if current.finished or self._closed:
                raise stop
            raise UsageError(
                f"This iterator is closed, because {current.closed_by}. To look at a batch "
                "without starting a loop, use `await loader.peek()`."
            )
        if job.error is not None:
            error, job.error, job.value = job.error, None, None
            self._core.end("it raised an error; loop over the loader again")
            try:
                raise error
            finally:
                del error
        if self._numbered:
            return self._core.cursor.batches, self._core.deliver(current, job)
        return self._core.deliver(current, job)
