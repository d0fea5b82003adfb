"""The first step of a pipeline, which reads its source."""

import asyncio
import copy
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterable, Iterable, Sequence
from typing import Any

from asyncloader._engine import closing
from asyncloader._engine.counters import Counters
from asyncloader._engine.iterator import BatchIterator
from asyncloader._engine.job import ExecutorKind, Job, Step
from asyncloader._engine.stream_task import StreamTask
from asyncloader._engine.wakeup import is_being_destroyed
from asyncloader._pipeline.checkpoint import Checkpoint
from asyncloader._util.buffers import unshared

_END: Any = object()
_WALKERS = {type(iter(items)) for items in ([0], (0,), range(0), "", "é", {0: 0}, {0: 0}.values())}


def is_ours(source: Any) -> bool:
    """Whether it is a loader or a pipeline."""
    return hasattr(source, "_upcoming_state")


def is_stateful(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def is_sequence(source: Any) -> bool:
    """Whether it holds its items, so that a pass can begin at any of them."""
    return isinstance(source, Sequence) or hasattr(source, "__dlpack__")


def next_pass_state(source: Any) -> Any:
    """The source's state at the start of a new pass."""
    return source._upcoming_state() if is_ours(source) else _state_of(source)


def progress(source_state: Any) -> list[Any]:
    """How far into its pass the state of a loader or a pipeline is. All false at the start."""
    return [source_state.get(key) for key in ("position", "batches", "done", "pieces")]


def _state_of(source: Any) -> Any:
    if is_ours(source):
        return source._present_state()
    return copy.deepcopy(source.state_dict()) if is_stateful(source) else None


def _only_walks(iterator: Any) -> bool:
    """Whether it goes over items that exist already, with no code that could overwrite them."""
    kind = type(iterator)
    if kind in (zip, enumerate):
        return all(_only_walks(part) for part in iterator.__reduce__()[1] if type(part) is not int)
    if kind.__name__ == "iterator":  # Python's own, which indexes any object
        return all(hasattr(indexed, "__dlpack__") for indexed in iterator.__reduce__()[1])
    return kind in _WALKERS


class SourceReader(ABC):
    """Its `step` gives each job an item as its value, and the item's number as its request."""

    def __init__(self, source: Any, checkpoint: Checkpoint, restore: bool) -> None:
        self._source = source
        self._checkpoint = checkpoint
        self._restore = restore
        self._iterator: Any = None
        self._ended = False
        self._halted = False

    @abstractmethod
    def step(self) -> Step: ...

    def halt(self) -> None:
        """From now on the source's moves are not this loop's. Safe in a finalizer."""
        self._halted = True
        if isinstance(iterator := self._iterator, BatchIterator) and iterator is not self._source:
            iterator.close()

    def _prepare(self) -> None:
        """Only here has the last read of an earlier loop ended, which moves a user's stream."""
        if is_stateful(self._source) and not is_ours(self._source):
            if self._restore:
                self._source.load_state_dict(copy.deepcopy(self._checkpoint.source_state))
            else:
                self._checkpoint.source_state = _state_of(self._source)

    def _enter(self, item: Any) -> int | None:
        """The number of what was just read. None at the end, and for an item to pass over."""
        source_state = _state_of(self._source)
        if item is _END or self._halted:
            self._ended = True
            if not self._halted:
                self._checkpoint.end(source_state)
            return None
        number = self._checkpoint.enter(source_state)
        if is_ours(self._source) and not any(progress(source_state)):
            self._checkpoint.end(source_state)
        return number


def open_reader(
    source: Any, checkpoint: Checkpoint, stream_tasks: set[asyncio.Task[None]], *, restore: bool
) -> SourceReader:
    """With `restore`, a user's stream is first taken back to the checkpoint's state."""
    awaited = (
        is_ours(source) or isinstance(source, BatchIterator) or not isinstance(source, Iterable)
    )
    if awaited and isinstance(source, AsyncIterable):
        return _AsyncIteratorReader(source, checkpoint, restore, stream_tasks)
    if is_sequence(source) and not is_stateful(source):
        return _SequenceReader(source, checkpoint, restore)
    return _IteratorReader(source, checkpoint, restore)


class _SequenceReader(SourceReader):
    def step(self) -> Step:
        runs_on: ExecutorKind = (
            "inline" if type(self._source) in (list, tuple, range) else "threads"
        )
        return Step("fetch", self._run, runs_on, 1)

    def _run(self, job: Job[None]) -> Any:
        source, checkpoint, item = self._source, self._checkpoint, None
        while job.request is None and not self._ended:
            item = source[checkpoint.read] if checkpoint.read < len(source) else _END
            if (number := self._enter(item)) is not None:
                job.request, job.size = [number], 1
            if not self._ended and checkpoint.read >= len(source):
                self._enter(_END)
        job.end = job.request is None
        return item


class _IteratorReader(SourceReader):
    def step(self) -> Step:
        return Step("fetch", self._run, "threads", 1, close=self._close)

    def _run(self, job: Job[None]) -> Any:
        if self._iterator is None:
            self._prepare()
            self._iterator = iter(self._source)
            self._is_passive = _only_walks(self._iterator)
        while not self._ended:
            box = [next(self._iterator, _END)]
            item = box.pop() if self._is_passive else unshared(box)
            if (number := self._enter(item)) is not None:
                job.request, job.size = [number], 1
                return item
        job.end = True
        return None

    def _close(self) -> None:
        iterator, self._iterator = self._iterator, None
        closing.close(iterator, self._source)


class _AsyncIteratorReader(SourceReader):
    """One task drives the iterator from start to end, for the reasons that `StreamTask` gives."""

    def __init__(
        self,
        source: Any,
        checkpoint: Checkpoint,
        restore: bool,
        stream_tasks: set[asyncio.Task[None]],
    ) -> None:
        super().__init__(source, checkpoint, restore)
        self._stream_tasks = stream_tasks
        self._stream_task: StreamTask | None = None
        self._items: deque[tuple[int, Any]] = deque()
        self._count = 0
        self._errors: list[BaseException] = []  # not kept once raised: it leads to the pipeline

    def step(self) -> Step:
        return Step("fetch", self._run, "async", 1, close=self._close)

    async def _run(self, job: Job[None]) -> Any:
        if self._stream_task is None:
            self._stream_task = StreamTask(
                self._wants, self._pull, self._finish, self._stream_tasks, Counters()
            )
        while not self._items and not self._ended:
            await self._stream_task.ask(self._count)
        if self._items:
            number, item = self._items.popleft()
            job.request, job.size = [number], 1
            return item
        if self._errors:
            raise self._errors.pop()
        job.end = True
        return None

    async def _close(self) -> None:
        if self._stream_task:
            self._stream_task.stop()
            await asyncio.wait([self._stream_task.task])
        self._items.clear()

    def _wants(self, target: int) -> bool:
        return self._count <= target and not self._halted

    async def _pull(self) -> bool:
        try:
            if self._iterator is None:
                self._prepare()
                self._iterator = aiter(self._source)
            box = [await anext(self._iterator, _END)]
            item = box.pop() if isinstance(self._iterator, BatchIterator) else unshared(box)
            if (number := self._enter(item)) is not None:
                self._items.append((number, item))
                self._count += 1
        except BaseException as error:
            assert self._stream_task is not None
            if isinstance(error, asyncio.CancelledError) or is_being_destroyed(
                self._stream_task.task
            ):
                raise
            self._errors, self._ended = [error], True
        return not self._ended

    async def _finish(self, cancellation: asyncio.CancelledError | None) -> None:
        iterator, self._iterator = self._iterator, None
        if isinstance(iterator, BatchIterator) and iterator is not self._source:
            await iterator.aclose()
        error = await closing.aclose(iterator, self._source)
        if error is not None and (self._ended or self._halted):
            closing.report(error)
        elif not self._ended:
            self._errors = [e for e in (cancellation, error) if e is not None][-1:]
        self._ended = True
