"""One loop over a pipeline."""

import asyncio
from typing import Any

from asyncloader._engine.iteration import Iteration
from asyncloader._engine.job import Job
from asyncloader._pipeline.core import PipelineCore
from asyncloader._pipeline.runs import build_runs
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

    def prepare(self, caller: asyncio.AbstractEventLoop | None) -> None:
        core = self._core
        core.end("a newer loop over the pipeline began")
        self._checkpoint = checkpoint = core.next_checkpoint()
        restore = core.restored is not None
        self._reader = open_reader(core.source, checkpoint, core.executors.streams, restore=restore)
        core.checkpoint, core.restored, core.current, core.used = checkpoint, None, self, True
        first = self._reader.step()
        self.sources = [*build_runs(first, core.operations, checkpoint, core.executors, caller)]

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
        self._checkpoint.mark_done(job.request)
        return item

    def savepoint(self, job: Job[Any]) -> dict[int, Any]:
        return self._checkpoint.savepoint(job.request if job.error is None else ())

    def roll_back(self, savepoint: dict[int, Any]) -> None:
        self._checkpoint.roll_back(savepoint)

    def conclude(self) -> None:
        self._core.checkpoint = None
