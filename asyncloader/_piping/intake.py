"""The first step of a pipeline, which reads its source."""

import asyncio
import copy
from collections import deque
from collections.abc import AsyncIterable, Iterable, Sequence
from typing import Any

from asyncloader._engine.handle import Handle
from asyncloader._engine.job import Job, Lane, Step
from asyncloader._order import closing
from asyncloader._order.pump import Pump
from asyncloader._piping.ledger import Ledger

_END: Any = object()


def is_stateful(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def is_sequence(source: Any) -> bool:
    """Whether it holds its items, so that a pass can begin at any of them."""
    return isinstance(source, Sequence) or hasattr(source, "__dlpack__")


def upcoming_mark(source: Any) -> Any:
    """The source's state at the start of a new pass."""
    if hasattr(source, "_upcoming_state"):
        return source._upcoming_state()
    return _mark(source)


def _mark(source: Any) -> Any:
    if not is_stateful(source):
        return None
    state = source.state_dict()
    return state if hasattr(source, "_upcoming_state") else copy.deepcopy(state)


def intake_step(source: Any, ledger: Ledger, passes: set[asyncio.Task[None]]) -> Step:
    """Gives each job an item as its value, and the item's number as its request."""
    ours = hasattr(source, "_upcoming_state")
    if isinstance(source, AsyncIterable) and (ours or not isinstance(source, Iterable)):
        intake = _AsyncIntake(source, ledger, passes)
        return Step("fetch", intake.run, "async", 1, close=intake.close)
    plain = _PlainIntake(source, ledger)
    lane: Lane = "inline" if type(source) in (list, tuple, range) else "threads"
    return Step("fetch", plain.run, lane, 1, close=plain.close)


class _PlainIntake:
    def __init__(self, source: Any, ledger: Ledger) -> None:
        self._source = source
        self._ledger = ledger
        self._iterator: Any = None
        self._indexed = is_sequence(source) and not is_stateful(source)
        self._ended = False

    def run(self, job: Job) -> None:
        source, ledger = self._source, self._ledger
        if self._iterator is None:
            rest = range(ledger.read, len(source)) if self._indexed else None
            self._iterator = iter(source) if rest is None else map(source.__getitem__, rest)
        while not self._ended:
            item = next(self._iterator, _END)
            number = None if item is _END else ledger.enter(_mark(source))
            if item is _END or (self._indexed and ledger.read == len(source)):
                self._ended = True
                ledger.end(_mark(source))
            if number is not None:
                job.value, job.request, job.size = item, [number], 1
                return
        job.end = True

    def close(self) -> None:
        closing.close(self._iterator, self._source)


class _AsyncIntake:
    """One task drives the iterator from start to end, for the reasons that `Pump` gives."""

    def __init__(self, source: Any, ledger: Ledger, passes: set[asyncio.Task[None]]) -> None:
        self._source = source
        self._ledger = ledger
        self._passes = passes
        self._iterator: Any = None
        self._pump: Pump | None = None
        self._items: deque[tuple[int, Any]] = deque()
        self._count = 0
        self._ended = False
        self._error: BaseException | None = None

    async def run(self, job: Job) -> None:
        if self._pump is None:
            self._pump = Pump(self._wants, self._pull, self._finish, self._passes)
        while not self._items and not self._ended:
            await self._pump.ask(self._count)
        if self._items:
            number, job.value = self._items.popleft()
            job.request, job.size = [number], 1
        elif self._error is not None:
            raise self._error
        else:
            job.end = True

    async def close(self) -> None:
        if self._pump:
            self._pump.stop()
            await asyncio.wait([self._pump.task])

    def _wants(self, target: int) -> bool:
        return self._count <= target

    async def _pull(self) -> bool:
        try:
            if self._iterator is None:
                self._iterator = aiter(self._source)
            item = await anext(self._iterator, _END)
            if item is _END:
                self._ledger.end(_mark(self._source))
                self._ended = True
            elif (number := self._ledger.enter(_mark(self._source))) is not None:
                self._items.append((number, item))
                self._count += 1
        except Exception as error:
            self._error, self._ended = error, True
        return not self._ended

    async def _finish(self, cancellation: asyncio.CancelledError | None) -> None:
        iterator, self._iterator = self._iterator, None
        if isinstance(iterator, Handle) and iterator is not self._source:
            await iterator.aclose()
        error = await closing.aclose(iterator, self._source)
        if not self._ended:
            self._error, self._ended = error or cancellation, True
        elif error:
            closing.report(error)
