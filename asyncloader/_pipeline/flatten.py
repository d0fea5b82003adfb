"""`flat_map`: a step that draws the pieces of each item, and the run that hands them on."""

import asyncio
import contextvars
import queue
from collections import deque
from collections.abc import AsyncIterable, Callable, Mapping
from time import perf_counter
from types import CoroutineType
from typing import Any

from asyncloader._engine import closing
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import Job, Step
from asyncloader._engine.plan import Segment
from asyncloader._engine.prefetcher import Prefetcher
from asyncloader._engine.wakeup import Wakeup, turn
from asyncloader._pipeline.checkpoint import Checkpoint
from asyncloader._pipeline.operations import FlatMap
from asyncloader._pipeline.step_context import StepContext
from asyncloader._placement.steps import receive
from asyncloader._steps.user_calls import unawaited
from asyncloader._util.buffers import Contents, contents, unshared
from asyncloader.datasets._readers import is_async
from asyncloader.errors import OptionTypeError
from asyncloader.transforms._bare_torchvision import watched

AHEAD = 16  # pieces that are drawn from each open iterable before they are wanted
_END: Any = object()


class _Pieces:
    """Those of one job that wait to be handed on."""

    def __init__(self, job: Job[Any]) -> None:
        self.job = job
        self.parent = tuple(job.request)
        self.waiting: deque[Job[Any]] = deque()
        self.wake: Callable[[], None] = lambda: None  # whoever draws them
        self.resumed = perf_counter()  # when that one last had room


class Flattener:
    """A call has its thread or task until its iterable ends, so `concurrency` bounds open ones."""

    def __init__(
        self, operation: FlatMap, step: StepContext, checkpoint: Checkpoint, executors: Executors
    ) -> None:
        self.open: dict[int, _Pieces] = {}  # by the number of their job
        self._function = watched(operation.function)
        self._operation = operation
        self._step = step
        self._run = step.run
        self._checkpoint = checkpoint
        self._executors = executors
        self._run.stop_hooks[self._stop] = None

    def steps(self) -> list[Step]:
        width, awaited = self._operation.concurrency, self._operation.is_async
        run = self._call_async if awaited else self._call
        draw = Step("fetch", run, "async" if awaited else "threads", width, timed_elsewhere=True)
        # Otherwise later items could take every worker, and wait for ever behind an earlier one.
        in_turn = Step("fetch", lambda job: job.value, "inline", 1)
        return [in_turn, self._step.seeded(draw)]

    def _call(self, job: Job[Any]) -> None:
        pieces, item = self._begin(job), receive(job)
        iterable = self._checked(contents(item), [self._function(item)])
        if isinstance(iterable, AsyncIterable) and not hasattr(iterable, "__iter__"):
            self._run.wait_for(lambda: self._draw_in_own_task(iterable, pieces))
        else:
            self._draw(iterable, pieces)

    async def _call_async(self, job: Job[Any]) -> None:
        pieces, item = self._begin(job), receive(job)
        given, box = contents(item), [self._function(item)]
        if is_async(self._function):
            box = [await box.pop()]
        iterable = self._checked(given, box)
        if isinstance(iterable, AsyncIterable):
            await self._draw_async(iterable, pieces)
        else:  # it may block
            threads = Segment((*self.steps(),), "threads", self._operation.concurrency, -1)
            pool = self._executors.pool(threads, self._step.number)
            drawn = pool.submit(contextvars.copy_context().run, self._draw, iterable, pieces)
            await asyncio.wrap_future(drawn)

    def _begin(self, job: Job[Any]) -> _Pieces:
        pieces = _Pieces(job)
        self._checkpoint.begin_pieces(pieces.parent)
        self.open[job.number] = pieces
        return pieces

    def _checked(self, given: Contents, box: list[Any]) -> Any:
        kind = type(box[0])
        if kind is CoroutineType:
            raise unawaited(self._operation.function, box)
        if issubclass(kind, Mapping):
            raise OptionTypeError(
                f"{self._operation} got a {kind.__name__} from its function, which would give only "
                "its keys. Yield one for each item, or return its values()."
            )
        if not any(hasattr(kind, name) for name in ("__iter__", "__aiter__", "__getitem__")):
            raise OptionTypeError(
                f"{self._operation} needs an iterable from its function, not a {kind.__name__}. "
                "Return a list or yield the items, or use map."
            )
        return unshared(box, given) if kind in (list, tuple) else box[0]

    def _draw(self, iterable: Any, pieces: _Pieces) -> None:
        wakeups = queue.SimpleQueue[None]()
        pieces.wake = lambda: wakeups.put(None) if wakeups.empty() else None
        iterator, own = iter(iterable), type(iterable) in (list, tuple)
        try:
            while self._run.wanted(pieces.job):
                if len(pieces.waiting) >= AHEAD:
                    wakeups.get()
                    pieces.resumed = perf_counter()
                elif not self._add([next(iterator, _END)], pieces, own=own):
                    return
        finally:
            closing.close(iterator, None)

    async def _draw_async(self, iterable: Any, pieces: _Pieces) -> None:
        wakeup, iterator = Wakeup(), aiter(iterable)
        pieces.wake = wakeup.wake
        try:
            while self._run.wanted(pieces.job):
                if len(pieces.waiting) >= AHEAD:
                    await wakeup.wait(asyncio.get_running_loop())
                elif self._add([await anext(iterator, _END)], pieces, own=False):
                    await turn()  # a resume may pass over many, from code that never waits
                else:
                    return
                pieces.resumed = perf_counter()
        finally:
            if (error := await closing.aclose(iterator, None)) is not None:
                closing.report(error)

    async def _draw_in_own_task(self, iterable: Any, pieces: _Pieces) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._executors.tasks.add(task)  # so that `aclose` waits for the iterable's clean-up
        task.add_done_callback(self._executors.tasks.discard)
        await self._draw_async(iterable, pieces)

    def _add(self, box: list[Any], pieces: _Pieces, *, own: bool) -> bool:
        """Queue what was just drawn, unless it left before a resume. False at the end."""
        row, before, pieces.resumed = self._step.row, pieces.resumed, perf_counter()
        row.busy += pieces.resumed - before
        if not self._run.wanted(pieces.job):  # an end that a cancellation brought about is none
            return False
        if box[0] is _END:
            self._checkpoint.end_pieces(pieces.parent)
            return False
        if (number := self._checkpoint.enter_piece(pieces.parent)) is not None:
            value = box.pop() if own else unshared(box)
            pieces.waiting.append(Job(pieces.job.number, value, [(pieces.parent, number)], 1))
            row.items += 1
            row.batches += 1
            if self._run.consumers:
                self._run.wake_consumers()
        return True

    def _stop(self) -> None:
        for pieces in list(self.open.values()):
            pieces.waiting.clear()
            pieces.wake()
        self.open.clear()


class FlatPrefetcher(Prefetcher):
    """A run that ends with a flattener's steps. It hands on the pieces in place of their jobs."""

    open: dict[int, _Pieces]  # the flattener's

    def poll(self) -> Job[Any] | None:
        while True:
            through = self._next_ready()  # first, as it may make its last pieces at any moment
            if piece := self._next_piece():
                return piece
            if through is None or (job := super().poll()) is None:
                return None
            if self.open.pop(job.number, None) is None or job.error is not None:
                return None if self.context.stopped else job

    def has_news(self) -> bool:
        pieces = self.open.get(self._taken)
        return bool(pieces and pieces.waiting) or super().has_news()

    def _next_piece(self) -> Job[Any] | None:
        if (pieces := self.open.get(self._taken)) is None:
            return None
        try:
            piece = pieces.waiting.popleft()
        except IndexError:
            return None
        if len(pieces.waiting) == AHEAD // 2:
            pieces.wake()
        if self.context.consumers:
            self.context.wake_consumers()
        return piece
