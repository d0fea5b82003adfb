"""One loop over a loader."""

from typing import Any

from asyncloader._engine.iteration import Iteration
from asyncloader._engine.job import Job
from asyncloader._loader.core import LoaderCore, Loop
from asyncloader._order.base import SourceState
from asyncloader._order.iterable import BufferedIterator
from asyncloader._placement.steps import receive


class Epoch(Iteration):
    """Moves the loader's cursor as it delivers. If `numbered`, it yields `(index, batch)`."""

    owner = "loader"
    other_loop_advice = ", or pass background=True"
    closed_advice = " To look at a batch without starting a loop, use `await loader.peek()`."

    def __init__(
        self, core: LoaderCore, num_batches: int | None = None, *, numbered: bool = False
    ) -> None:
        super().__init__()
        self._core = core
        self._num_batches = num_batches
        self._numbered = numbered

    def prepare(self, caller: Loop) -> None:
        jobs, self._order, _ = self._core.prepare_epoch(caller, self._num_batches)
        self._forgets = isinstance(self._order, BufferedIterator)
        self.sources = [jobs]

    def note_left_out(self, job: Job[Any]) -> None:
        cursor = self._core.cursor
        cursor.skipped = self._core.skips.report(job, cursor.epoch, cursor.skipped)
        if job.dropped and job.error is None:
            self.deliver(job)  # it still counts as a step

    def deliver(self, job: Job[Any]) -> Any:
        cursor, batch = self._core.cursor, receive(job)
        item = (cursor.batches, batch) if self._numbered else batch
        items, step, through, _ = job.request
        cursor.advance(step, through, items)
        if self._forgets:
            for delivered in range(step, through + 1):
                self._order.forget(delivered)
        if job.last:
            self._finish(cursor.source_state)
        return item

    def savepoint(self, job: Job[Any]) -> dict[str, Any]:
        return self._core.cursor.savepoint()

    def roll_back(self, savepoint: dict[str, Any]) -> None:
        self._core.cursor.roll_back(savepoint)

    def conclude(self) -> None:
        self._finish(self._order.final_state or self._core.cursor.source_state)

    def _finish(self, source_state: SourceState) -> None:
        self._core.cursor.finish(source_state)
        self.close()
