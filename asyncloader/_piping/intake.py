"""The first step of a pipeline, which reads its source."""

import asyncio
import copy
from collections import deque
from collections.abc import AsyncIterable, Iterable, Sequence
from typing import Any

from asyncloader._engine.counters import Counters
from asyncloader._engine.handle import Handle
from asyncloader._engine.job import Job, Lane, Step
from asyncloader._order import closing
from asyncloader._order.pump import Pump
from asyncloader._piping.ledger import Ledger

_END: Any = object()


def is_ours(source: Any) -> bool:
    """Whether it is a loader or a pipeline."""
    return hasattr(source, "_upcoming_state")


def is_stateful(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def is_sequence(source: Any) -> bool:
    """Whether it holds its items, so that a pass can begin at any of them."""
    return isinstance(source, Sequence) or hasattr(source, "__dlpack__")


def upcoming_mark(source: Any) -> Any:
    """The source's state at the start of a new pass."""
    return source._upcoming_state() if is_ours(source) else _mark(source)


def progress(mark: Any) -> list[Any]:
    """How far into its pass the state of a loader or a pipeline is. All false at the start."""
    return [mark.get(key) for key in ("position", "batches", "done")]


def _mark(source: Any) -> Any:
    if is_ours(source):
        return getattr(source, "_present_state", source.state_dict)()
    return copy.deepcopy(source.state_dict()) if is_stateful(source) else None


class Intake:
    """Its `step` gives each job an item as its value, and the item's number as its request."""

    def __init__(self, source: Any, ledger: Ledger, restore: bool) -> None:
        self._source = source
        self._ledger = ledger
        self._restore = restore
        self._iterator: Any = None
        self._ended = False
        self._halted = False

    def step(self) -> Step:
        raise NotImplementedError

    def halt(self) -> None:
        """From now on the source's moves are not this loop's. Safe in a finalizer."""
        self._halted = True
        if isinstance(iterator := self._iterator, Handle) and iterator is not self._source:
            iterator.close()

    def _prepare(self) -> None:
        """Only here has the last read of an earlier loop ended, which moves a user's stream."""
        if is_stateful(self._source) and not is_ours(self._source):
            if self._restore:
                self._source.load_state_dict(copy.deepcopy(self._ledger.mark))
            else:
                self._ledger.mark = _mark(self._source)

    def _enter(self, item: Any) -> int | None:
        """The number of what was just read. None at the end, and for an item to pass over."""
        mark = _mark(self._source)
        if item is _END or self._halted:
            self._ended = True
            if not self._halted:
                self._ledger.end(mark)
            return None
        number = self._ledger.enter(mark)
        if is_ours(self._source) and not any(progress(mark)):
            self._ledger.end(mark)
        return number


def open_intake(
    source: Any, ledger: Ledger, passes: set[asyncio.Task[None]], *, restore: bool
) -> Intake:
    """With `restore`, a user's stream is first taken back to the ledger's mark."""
    awaited = is_ours(source) or isinstance(source, Handle) or not isinstance(source, Iterable)
    if awaited and isinstance(source, AsyncIterable):
        return _AsyncIntake(source, ledger, restore, passes)
    if is_sequence(source) and not is_stateful(source):
        return _SequenceIntake(source, ledger, restore)
    return _PlainIntake(source, ledger, restore)


class _SequenceIntake(Intake):
    def step(self) -> Step:
        lane: Lane = "inline" if type(self._source) in (list, tuple, range) else "threads"
        return Step("fetch", self._run, lane, 1)

    def _run(self, job: Job) -> None:
        source, ledger = self._source, self._ledger
        while job.request is None and not self._ended:
            item = source[ledger.read] if ledger.read < len(source) else _END
            if (number := self._enter(item)) is not None:
                job.value, job.request, job.size = item, [number], 1
            if not self._ended and ledger.read >= len(source):
                self._enter(_END)
        job.end = job.request is None


class _PlainIntake(Intake):
    def step(self) -> Step:
        return Step("fetch", self._run, "threads", 1, close=self._close)

    def _run(self, job: Job) -> None:
        if self._iterator is None:
            self._prepare()
            self._iterator = iter(self._source)
        while not self._ended:
            item = next(self._iterator, _END)
            if (number := self._enter(item)) is not None:
                job.value, job.request, job.size = item, [number], 1
                return
        job.end = True

    def _close(self) -> None:
        iterator, self._iterator = self._iterator, None
        closing.close(iterator, self._source)


class _AsyncIntake(Intake):
    """One task drives the iterator from start to end, for the reasons that `Pump` gives."""

    def __init__(
        self, source: Any, ledger: Ledger, restore: bool, passes: set[asyncio.Task[None]]
    ) -> None:
        super().__init__(source, ledger, restore)
        self._passes = passes
        self._pump: Pump | None = None
        self._items: deque[tuple[int, Any]] = deque()
        self._count = 0
        self._errors: list[BaseException] = []  # not kept once raised: it leads to the pipeline

    def step(self) -> Step:
        return Step("fetch", self._run, "async", 1, close=self._close)

    async def _run(self, job: Job) -> None:
        if self._pump is None:
            self._pump = Pump(self._wants, self._pull, self._finish, self._passes, Counters())
        while not self._items and not self._ended:
            await self._pump.ask(self._count)
        if self._items:
            number, job.value = self._items.popleft()
            job.request, job.size = [number], 1
        elif self._errors:
            raise self._errors.pop()
        else:
            job.end = True

    async def _close(self) -> None:
        if self._pump:
            self._pump.stop()
            await asyncio.wait([self._pump.task])
        self._items.clear()

    def _wants(self, target: int) -> bool:
        return self._count <= target and not self._halted

    async def _pull(self) -> bool:
        try:
            if self._iterator is None:
                self._prepare()
                self._iterator = aiter(self._source)
            item = await anext(self._iterator, _END)
            if (number := self._enter(item)) is not None:
                self._items.append((number, item))
                self._count += 1
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            self._errors, self._ended = [error], True
        return not self._ended

    async def _finish(self, cancellation: asyncio.CancelledError | None) -> None:
        iterator, self._iterator = self._iterator, None
        if isinstance(iterator, Handle) and iterator is not self._source:
            await iterator.aclose()
        error = await closing.aclose(iterator, self._source)
        if error is not None and (self._ended or self._halted):
            closing.report(error)
        elif not self._ended:
            self._errors = [e for e in (cancellation, error) if e is not None][-1:]
        self._ended = True
