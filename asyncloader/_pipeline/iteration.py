"""One loop over a pipeline."""

import asyncio
from typing import Any

from asyncloader._engine.iteration import Iteration
from asyncloader._engine.job import Job
from asyncloader._engine.job_source import JobSource
from asyncloader._pipeline.checkpoint import Savepoint
from asyncloader._pipeline.core import PipelineCore
from asyncloader._pipeline.limit import InFlightLimit
from asyncloader._pipeline.runs import RunBuilder
from asyncloader._pipeline.source import SourceReader, open_reader
from asyncloader._placement.cuda.frameworks import current_streams
from asyncloader._placement.cuda.leases import record_stream
from asyncloader._placement.steps import DeviceBatch, receive
from asyncloader.memory._driver import cuda


class PipelineIteration(Iteration):
    owner = "pipeline"

    def __init__(self, core: PipelineCore) -> None:
        super().__init__()
        self._core = core
        self._reader: SourceReader | None = None
        self._gpus = core.gpus()
        self._limit: InFlightLimit | None = None
        self._requests = 0  # that are being awaited

    def prepare(self, caller: asyncio.AbstractEventLoop | None) -> None:
        core = self._core
        core.end("a newer loop over the pipeline began")
        self._checkpoint = checkpoint = core.next_checkpoint()
        restore = core.restored is not None
        self._reader = open_reader(core.source, checkpoint, core.executors.streams, restore=restore)
        core.checkpoint, core.restored, core.current, core.used = checkpoint, None, self, True
        core.next_epoch = checkpoint.epoch + 1
        if core.max_in_flight:
            self._limit = InFlightLimit(core.max_in_flight, core.operations, checkpoint)
            checkpoint.on_left = self._limit.left
        builder = RunBuilder(core, checkpoint, self._limit, caller)
        self.sources = [*builder.build(self._reader.step())]

    async def next(self, token: object) -> Any:
        self._requests += 1
        request = super().next(token)
        del token
        try:
            return await request
        finally:
            self._requests -= 1

    def _source(self, caller: asyncio.AbstractEventLoop | None) -> JobSource | None:
        if self._limit:
            self._limit.release()
        return super()._source(caller)

    def stop(self, reason: str) -> None:
        super().stop(reason)
        if self._reader:
            self._reader.halt()

    def note_left_out(self, job: Job[Any]) -> None:
        if job.error is None:
            self._checkpoint.mark_done(job.request)

    def deliver(self, job: Job[Any]) -> Any:
        if type(job.value) is not DeviceBatch:
            # An earlier step took the batch over, on its own thread and so for its own streams.
            for index in self._gpus:
                for stream in current_streams(cuda(), index).values():
                    record_stream(job.value, stream)
        item = receive(job)
        if self._limit and self._requests <= 1:  # otherwise the next item has been asked for
            self._limit.hold(job.request)
        self._checkpoint.mark_done(job.request)
        return item

    def savepoint(self, job: Job[Any]) -> Savepoint:
        return self._checkpoint.savepoint(job.request if job.error is None else ())

    def roll_back(self, savepoint: Savepoint) -> None:
        self._checkpoint.roll_back(savepoint)

    def conclude(self) -> None:
        self._core.checkpoint = None
