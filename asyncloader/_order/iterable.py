"""One pass over a user's iterable, which keeps the steps that were read but not delivered.

That lets `peek` look at a step without taking it from the loop that follows. A unit is whatever the
iterable yields: a sample, an index or a list of indices.
"""

import asyncio
import contextlib
import copy
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sized
from typing import Any

from asyncloader._engine import closing
from asyncloader._engine.counters import Counters
from asyncloader._engine.stream_task import StreamTask
from asyncloader._order import restart, third_party
from asyncloader._order.base import (
    BatchItems,
    Order,
    OrderIterator,
    Position,
    SourceState,
    check_within_epoch,
)
from asyncloader._util.exceptions import raisable
from asyncloader._util.rng import RngScope, current_scope
from asyncloader.errors import OptionTypeError, StateError, UsageError
from asyncloader.samplers._shard import ShardSplitter

END: Any = object()


class IterableOrder(Order):
    """An order that comes from iterating over a user's object."""

    name: str  # as messages call it

    def __init__(self, source: Any, splitter: ShardSplitter) -> None:
        self.source = source
        self.splitter = splitter
        self.runs_on = "threads"
        self.typical_size = splitter.per_rank
        self.stateful = third_party.has_state(source)
        self.from_epoch = third_party.starts_from_epoch(source)
        self.one_shot = isinstance(source, Iterator | AsyncIterator)
        self.has_yielded = False
        self.rank_info: dict[str, int] = {}  # is saved with every source state
        self._fresh: list[SourceState] = []  # holds `fresh_state()` once that is known
        self._start_states: dict[int, SourceState] = {}  # of the latest passes, by their epochs
        self.end_state: SourceState = None  # after the latest pass, unless that was broken off
        self.source_lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self.stream_tasks: set[asyncio.Task[None]] = set()  # those that run an async source
        self.counters = Counters()  # record how long those tasks block the loop

    def __len__(self) -> int:
        if not isinstance(self.source, Sized):
            raise OptionTypeError(
                f"The loader has no length, because its {self.name} "
                f"({type(self.source).__name__}) has no __len__."
            )
        return self.splitter.steps(len(self.source))

    def identity(self) -> dict[str, Any]:
        return {"kind": self.name}

    def check_rewindable(self) -> None:
        if self.one_shot and self.has_yielded:
            raise UsageError(
                f"The loader cannot seek, because its {self.name} is an iterator that has already "
                "been read from. Pass an object whose __iter__ or __aiter__ starts afresh."
            )

    def fresh_state(self) -> SourceState:
        if not self._fresh:
            self._fresh = [self._snapshot() if self.stateful and not self.from_epoch else None]
        return self._fresh[0]

    def state_at_start(self, epoch: int) -> SourceState:
        if self.from_epoch:
            return None
        if self.stateful and not self._start_states:
            return self._snapshot()
        # During a pass the source has been read ahead, so its current state is of no use.
        return self._start_states.get(epoch, self.end_state)

    def begin_pass(self, start: Position) -> None:
        """Remember the source's state before a pass begins."""
        self.fresh_state()
        before = {e: saved for e, saved in self._start_states.items() if e == start.epoch - 1}
        if start.position or start.source_state:
            at_start = None if start.position else start.source_state
        else:
            at_start = self.end_state if self._start_states else self.state_at_start(start.epoch)
        self._start_states, self.end_state = before | {start.epoch: at_start}, None

    def saved_with_state(self, saved: dict[str, Any]) -> bool:
        """Whether the source itself gave the saved state, and not only its iterator."""
        return saved.get("state") is not None if "iterator" in saved else "state" in saved

    def _snapshot(self) -> SourceState:
        try:
            return {"state": copy.deepcopy(self.source.state_dict())}
        except Exception:  # some have a state only while they are being iterated
            return None


class BufferedIterator(OrderIterator):
    looks_ahead = True  # by one step, so that the last batch is known to be the last
    activity = ""  # for messages, if it can say more than a sample's position

    def __init__(self, order: IterableOrder, start: Position) -> None:
        self.order = order
        self.start = start
        self.position = start.position
        self.limit: int | None = None  # steps that the loop will ask for
        self.stream_task: StreamTask | None = None  # once an async pass has begun
        self.scope: RngScope | None = None
        self._iterator: Any = None
        self._batches: dict[int, BatchItems] = {}
        self._pulled = 0
        self._ended = False
        self._error: BaseException | None = None
        self._length: int | None = None
        self._iterator_has_state = False
        # A state saved at an epoch's end may leave the object at the end of that pass.
        self._may_restart = False
        self._began: dict[str, int] = {}  # the digest of the state after the pass's first unit

    @abstractmethod
    def cut(self, chunk: list[Any], share: tuple[int, int]) -> BatchItems:
        """Take this rank's share of one step's units, and advance `position`."""

    def units(self) -> Any:
        """What this pass iterates over."""
        return self.order.source

    def skip(self, iterator: Iterator[Any]) -> None:
        """Advance a new iterator to `start`, for a source that has no state methods."""

    def begin_chunk(self) -> RngScope | None:
        """The scope of `al.rng()` while the next step's units are pulled."""
        return None

    def keep(self, chunk: list[Any], unit: Any) -> None:
        chunk.append(unit)

    def units_read(self) -> int | None:
        """How many units have been read from the source, if that is known."""
        return self.position

    @property
    def failed(self) -> bool:
        return self._error is not None

    def get(self, step: int) -> BatchItems | None:
        if self.order.runs_on != "async":
            while self._wants(step):
                with self.order.source_lock:
                    self._pull()
        batch = self._batches.get(step)
        if batch is None and self._error is not None:
            raise raisable(self._error)
        if batch and self._ended and self._error is None and step == self._pulled - 1:
            return batch._replace(last=True, source_state=self.final_state)
        return batch

    async def fill(self, step: int) -> None:
        while self._wants(step):
            if self.stream_task is None:
                self.stream_task = StreamTask(
                    self._wants,
                    self._pull_async,
                    self._finish,
                    self.order.stream_tasks,
                    self.order.counters,
                )
            elif self.stream_task.task.done():
                raise asyncio.CancelledError  # the task was cancelled before it began
            await self.stream_task.ask(step)

    def forget(self, step: int) -> None:
        self._batches.pop(step, None)

    def pass_over(self, steps: int) -> None:
        """Draw and drop the first steps of an epoch, so that the pass now starts after them."""
        for step in range(steps):
            if self.get(step) is None:
                check_within_epoch(steps, step)
            last = self._batches.pop(step)
        self.start = Position(self.start.epoch, last.after, steps, last.source_state)
        self._batches = {step - steps: batch for step, batch in self._batches.items()}
        self._pulled -= steps

    def interrupt(self) -> None:
        """Make a read in progress give up soon, before `close`. Safe from any thread."""

    def close(self) -> None:
        """Close a generator that we made. For an async one, this does not wait."""
        iterator, self._ended = self._iterator, True
        self._batches.clear()
        if self.stream_task:
            self.stream_task.stop()
        else:
            closing.close(iterator, self.order.source)

    async def aclose(self) -> None:
        self.close()
        if self.stream_task:
            await asyncio.wait([self.stream_task.task])

    async def _finish(self, cancellation: asyncio.CancelledError | None) -> None:
        """The stream task's last call. A cancellation that is not ours is the stream's error."""
        iterator = self._iterator
        error = await closing.aclose(iterator, self.order.source)
        if not self._ended:
            self._error, self._ended = error or cancellation, True
        elif error:
            closing.report(error)

    def _wants(self, step: int) -> bool:
        if self._ended or self._pulled > step + 1:
            return False
        if self._pulled <= step:
            return True
        read = self.units_read()
        if self._pulled == self.limit:
            return False
        if self._length is None or read is None:
            return self.looks_ahead or self._iterator_has_state
        return self._length - read < self.order.splitter.per_step

    def _open(self, iterate: Callable[[Any], Any]) -> None:
        """Make the iterator, at `start`. `iterate` is `iter` or `aiter`."""
        source = self.order.source
        self._length = len(source) if isinstance(source, Sized) else None
        self.order.begin_pass(self.start)
        third_party.set_epoch(source, self.start.epoch)
        at_epoch_start = self.start.position == 0  # then the state is from the pass before
        fresh = at_epoch_start and self.order.from_epoch
        saved = {} if fresh else copy.deepcopy(self.start.source_state or {})
        if self.order.stateful and saved:
            source.load_state_dict(saved["state"])
            self._may_restart = at_epoch_start
            if at_epoch_start and hasattr(source, "set_epoch"):
                third_party.set_epoch(source, self.start.epoch)
        self._iterator = iterate(self.units())
        self._iterator_has_state = third_party.iterator_has_state(source, self._iterator)
        if "iterator" in saved:
            if not self._iterator_has_state:
                raise StateError(
                    f"The state holds the place of the {self.order.name}'s iterator, but that of "
                    f"{type(source).__name__} has no state_dict and load_state_dict."
                )
            self._iterator.load_state_dict(saved["iterator"])
            if at_epoch_start:  # loading restored what iterators share, such as a generator
                self._iterator = iterate(self.units())
        elif not self.order.stateful:
            self.skip(self._iterator)

    def _keep_first(self, chunk: list[Any], unit: Any) -> None:
        """`keep` for the first step, whose first unit shows whether the source has resumed."""
        if not chunk and (state := self._source_state()):
            if not self.start.position:
                self._began = {"began": restart.digest(state)}
            elif "began" in (saved := self.start.source_state or {}):
                self._began = {"began": saved["began"]}
                name = f"{self.order.name} {type(self.order.source).__name__}"
                restart.warn_if_restarted(name, state, saved["began"])
        self.keep(chunk, unit)

    def _pull(self) -> None:
        chunk: list[Any] = []
        scope = self.scope = self.begin_chunk()
        token, first = current_scope.set(scope), self._iterator is None
        try:
            if first:
                self._open(iter)
            iterator, keep = self._iterator, self.keep if self._pulled else self._keep_first
            for offset in range(self.order.splitter.per_step):
                if scope:
                    scope.offset = offset
                if (unit := next(iterator, END)) is END:
                    break
                keep(chunk, unit)
            if self._restarts(chunk):
                self._iterator = iter(self.units())
            else:
                self._record(chunk)
        except BaseException as error:
            self._error, self._ended = error, True
        finally:
            current_scope.reset(token)
            if first and self.start.position:
                third_party.forget_loaded_state(self.order.source)

    async def _pull_async(self) -> bool:
        chunk: list[Any] = []
        scope = self.scope = self.begin_chunk()
        current_scope.set(scope)
        try:
            if self._iterator is None:
                self._open(aiter)
            keep = self.keep if self._pulled else self._keep_first
            for offset in range(self.order.splitter.per_step):
                if scope:
                    scope.offset = offset
                if (unit := await anext(self._iterator, END)) is END:
                    break
                keep(chunk, unit)
            if self._restarts(chunk):
                self._iterator = aiter(self.units())
            else:
                self._record(chunk)
        except BaseException as error:
            if not self._ended:
                self._error, self._ended = error, True
        return not self._ended

    def _restarts(self, chunk: list[Any]) -> bool:
        restart, self._may_restart = self._may_restart and not chunk, False
        return restart

    def _record(self, chunk: list[Any]) -> None:
        order = self.order
        if not chunk and not self.position and order.one_shot and order.has_yielded:
            raise UsageError(
                f"The {order.name} is an iterator that an earlier epoch used up. For several "
                "epochs, pass an object whose __iter__ or __aiter__ starts afresh."
            )
        order.has_yielded |= bool(chunk)
        if state := self._source_state():
            state = copy.deepcopy(state) | order.rank_info | self._began
        if (share := order.splitter.share(len(chunk))) is not None:
            batch = self.cut(chunk, share)
            self._batches[self._pulled] = batch._replace(source_state=state) if state else batch
            self._pulled += 1
        if len(chunk) < order.splitter.per_step:
            self.final_state: SourceState = None if order.from_epoch else state
            self._ended = True
        if len(chunk) < order.splitter.per_step or self._pulled == self.limit:
            order.end_state = state

    def _source_state(self) -> SourceState:
        order = self.order
        if not (order.stateful or self._iterator_has_state):
            return None
        state = {"state": order.source.state_dict() if order.stateful else None}
        if self._iterator_has_state:
            state["iterator"] = self._iterator.state_dict()
        return state
