"""One loop over a pipeline."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import Any

from asyncloader._engine.executors import GRACE, Executors
from asyncloader._engine.iterator import cancellation_check, no_interrupt
from asyncloader._engine.job import Job
from asyncloader._engine.prefetcher import Prefetcher
from asyncloader._pipeline.checkpoint import Checkpoint, Place
from asyncloader._pipeline.operations import Operation, is_dropped, next_kept, start_runs
from asyncloader._pipeline.source import SourceReader, is_ours, open_reader, progress, upcoming_mark
from asyncloader._placement.cuda.frameworks import current_streams
from asyncloader._placement.cuda.leases import record_stream
from asyncloader._placement.placement import Placement
from asyncloader._placement.steps import DeviceBatch, receive
from asyncloader.errors import UsageError
from asyncloader.memory._driver import cuda


class PipelineCore:
    """A pipeline's working parts. They hold no reference to it, so dropping it ends them."""

    def __init__(self, source: Any, operations: Sequence[Operation]) -> None:
        self.source = source
        self.operations = operations
        self.executors = Executors()
        self.current: Loop | None = None
        self.planned: Place | None = None  # restored, for the next loop
        self.checkpoint: Checkpoint | None = None  # of the latest loop, unless that came to its end
        self.used = False

    def upcoming(self) -> Checkpoint:
        """The place where a new loop would begin."""
        if self.planned and not is_ours(self.source):
            return Checkpoint(*self.planned)
        mark = upcoming_mark(self.source)
        if self.planned:
            loaded, position, done = self.planned
            # The loader may have been moved since, by set_epoch() for one.
            if (progress(loaded), loaded.get("epoch")) == (progress(mark), mark.get("epoch")):
                return Checkpoint(mark, position, done)
        return Checkpoint(mark)

    def end(self, reason: str) -> None:
        current, self.current = self.current, None
        if current:
            current.stop(reason)

    def release(self) -> list[threading.Thread]:
        return [thread for placement in self._placements() for thread in placement.release()]

    def abandon(self) -> None:
        self.end("the pipeline was dropped")
        self.executors.dismiss()
        if self.used:  # otherwise the placements are those of a longer pipeline, made from this
            for placement in self._placements():
                placement.abandon()

    def gpus(self) -> set[int]:
        """Those on which an item's arrays may lie."""
        gpus = {index for placement in self._placements() for index in placement.gpus}
        return gpus | self.source._gpus() if is_ours(self.source) else gpus

    def _placements(self) -> list[Placement]:
        return [op.placement for op in self.operations if hasattr(op, "placement")]


class Loop:
    def __init__(self, core: PipelineCore) -> None:
        self._core = core
        self._runs: list[Prefetcher] = []
        self._checkpoint = Checkpoint(None)
        self._reader: SourceReader | None = None
        self._gpus = core.gpus()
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
            job = await next_kept(self._runs[-1], self._checkpoint)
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
            try:
                while (job := self._runs[-1].next_blocking(self._interrupt)) and is_dropped(job):
                    self._checkpoint.settle(job.request)
            except KeyboardInterrupt:
                # It can strike between any two instructions, so the run cannot be trusted.
                self.stop("it was interrupted; loop over the pipeline again")
                raise
            if job is None:
                self._conclude()
            return self._deliver(job, StopIteration)

    def close(self) -> None:
        self._finished = True
        self.stop("")

    def stop(self, reason: str) -> None:
        if self._runs and not self._runs[-1].context.stopped:
            self._closed_by = reason
        # The last first: a run that saw its upstream stop would take that for the end.
        for run in reversed(self._runs):
            run.stop()
        if self._reader:
            self._reader.halt()

    async def wind_down(self) -> None:
        loop = asyncio.get_running_loop()
        tasks = [run.task for run in self._runs if run.task and run.task.get_loop() is loop]
        if tasks:
            await asyncio.wait(tasks, timeout=GRACE)

    def _begin(self, caller: asyncio.AbstractEventLoop | None, stop: type[Exception]) -> None:
        if self._finished:
            raise stop
        core = self._core
        core.end("a newer loop over the pipeline began")
        self._checkpoint = core.checkpoint = core.upcoming()
        self._reader = open_reader(
            core.source, self._checkpoint, core.executors.streams, restore=core.planned is not None
        )
        core.planned, core.current, core.used = None, self, True
        reader = self._reader.step()
        host = caller or core.executors.background_loop()
        self._runs = start_runs(
            reader, core.operations, self._checkpoint, core.executors, host, on_loop=host is caller
        )

    def _check_host(self, caller: asyncio.AbstractEventLoop | None) -> None:
        run = self._runs[-1]
        if run.on_callers_loop and run.loop is not caller and not run.context.stopped:
            raise UsageError(
                "This iterator was started with `async for` or anext(), so its stages run on that "
                "event loop. Go on awaiting it there."
            )

    def _conclude(self) -> bool:
        """Whether the source was used up, and no run was cut off on the way."""
        if not any(run.context.stopped for run in self._runs):
            self.close()
            self._core.checkpoint = None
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
        if type(job.value) is not DeviceBatch:
            # An earlier step took the batch over, on its own thread and so for its own streams.
            for index in self._gpus:
                for stream in current_streams(cuda(), index).values():
                    record_stream(job.value, stream)
        self._checkpoint.settle(job.request)
        return receive(job)
