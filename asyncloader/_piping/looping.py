"""One loop over a pipeline."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import Any

from asyncloader._engine.handle import cancellation_check, no_interrupt
from asyncloader._engine.job import Job
from asyncloader._engine.lanes import GRACE, Lanes
from asyncloader._engine.run import Run
from asyncloader._errors import UsageError
from asyncloader._piping.intake import intake_step, upcoming_mark
from asyncloader._piping.ledger import Ledger
from asyncloader._piping.sections import DROPPED, Operation, next_kept, start_runs
from asyncloader._placement.steps import receive


class Works:
    """A pipeline's working parts. They hold no reference to it, so dropping it ends them."""

    def __init__(self, source: Any, operations: Sequence[Operation]) -> None:
        self.source = source
        self.operations = operations
        self.lanes = Lanes()
        self.current: Loop | None = None
        self.planned: Ledger | None = None  # restored, for the next loop
        self.ledger: Ledger | None = None  # of the latest loop

    def upcoming(self) -> Ledger:
        return self.planned or Ledger(upcoming_mark(self.source))

    def end(self, reason: str) -> None:
        current, self.current = self.current, None
        if current:
            current.stop(reason)

    def release(self) -> list[threading.Thread]:
        placements = [op.placement for op in self.operations if hasattr(op, "placement")]
        return [thread for placement in placements for thread in placement.release()]

    def abandon(self) -> None:
        self.end("the pipeline was dropped")
        self.lanes.dismiss()


class Loop:
    def __init__(self, works: Works) -> None:
        self._works = works
        self._runs: list[Run] = []
        self._ledger = Ledger(None)
        self._finished = False
        self._closed_by = "its event loop ended"
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] = no_interrupt

    async def next(self, token: object) -> Any:
        try:
            loop = asyncio.get_running_loop()
            if not self._runs:
                self._begin(loop, StopAsyncIteration)
            self._check_host(loop)
            job = await next_kept(self._runs[-1], self._ledger)
            if job is None and self._conclude():
                await self.wind_down()
            return self._deliver(job, StopAsyncIteration)
        finally:
            del token

    def next_blocking(self) -> Any:
        with self._lock:
            if not self._runs:
                self._interrupt = cancellation_check()
                self._begin(None, StopIteration)
            self._check_host(None)
            while job := self._runs[-1].next_blocking(self._interrupt):
                if job.value is not DROPPED or job.error is not None:
                    return self._deliver(job, StopIteration)
                self._ledger.settle(job.request)
            self._conclude()
            return self._deliver(None, StopIteration)

    def close(self) -> None:
        self._finished = True
        self.stop("")

    def stop(self, reason: str) -> None:
        if self._runs and not self._runs[-1].flow.stopped:
            self._closed_by = reason
        # The last first: a run that saw its upstream stop would take that for the end.
        for run in reversed(self._runs):
            run.stop()

    async def wind_down(self) -> None:
        loop = asyncio.get_running_loop()
        tasks = [run.task for run in self._runs if run.task and run.task.get_loop() is loop]
        if tasks:
            await asyncio.wait(tasks, timeout=GRACE)

    def _begin(self, caller: asyncio.AbstractEventLoop | None, stop: type[Exception]) -> None:
        if self._finished:
            raise stop
        works = self._works
        works.end("a newer loop over the pipeline began")
        self._ledger = works.ledger = works.upcoming()
        works.planned, works.current = None, self
        intake = intake_step(works.source, self._ledger, works.lanes.streams)
        host = caller or works.lanes.background_loop()
        self._runs = start_runs(
            intake, works.operations, self._ledger, works.lanes, host, on_loop=host is caller
        )

    def _check_host(self, caller: asyncio.AbstractEventLoop | None) -> None:
        run = self._runs[-1]
        if run.on_callers_loop and run.loop is not caller and not run.flow.stopped:
            raise UsageError(
                "This iterator was started with `async for` or anext(), so its stages run on that "
                "event loop. Go on awaiting it there."
            )

    def _conclude(self) -> bool:
        """Whether the source was used up, and no run was cut off on the way."""
        if not any(run.flow.stopped for run in self._runs):
            self.close()
        return self._finished

    def _deliver(self, job: Job | None, stop: type[Exception]) -> Any:
        if job is None:
            if self._finished:
                raise stop
            raise UsageError(f"This iterator is closed, because {self._closed_by}.")
        if job.error is not None:
            error, job.error, job.value = job.error, None, None
            self.stop("it raised an error; loop over the pipeline again")
            try:
                raise error
            finally:
                del error
        self._ledger.settle(job.request)
        return receive(job)
