"""A loader's working parts. They hold no reference to the loader, so dropping it ends them."""

import asyncio
import functools
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from asyncloader._engine import plan as planning
from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import ExecutorKind, Job, Step
from asyncloader._engine.plan import Segment
from asyncloader._engine.prefetcher import Prefetcher
from asyncloader._engine.wakeup import run_on
from asyncloader._order.base import OrderIterator, Position
from asyncloader._order.cursor import Cursor
from asyncloader._order.iterable import BufferedIterator, IterableOrder
from asyncloader._placement.placement import Placement
from asyncloader._placement.steps import receive
from asyncloader._stats import tuning_limits
from asyncloader._stats.advice import verdict
from asyncloader._stats.report import Stats, stage_stats
from asyncloader._stats.tuner import Tuner
from asyncloader._steps import coalesce, sampling
from asyncloader._steps.options import Options
from asyncloader._steps.skip import BadSample
from asyncloader._steps.skip_log import SkipLog
from asyncloader._steps.skip_policy import Skip
from asyncloader._steps.source import open_source
from asyncloader._steps.user_calls import UserCalls
from asyncloader._workers.steps import choose
from asyncloader.errors import UsageError


class Pass:
    """One loop over the loader, from its first request on."""

    def __init__(
        self, run: Prefetcher, reader: OrderIterator, start: Position, limit: int | None
    ) -> None:
        self.run = run
        self.limit = limit  # of batches
        self.reader = reader
        self.start = start
        self.finished = False
        self.closed_by = "its event loop ended"


class LoaderCore:
    def __init__(self, dataset: Any, options: Options) -> None:
        self.source = open_source(dataset, options)
        self.order = self.source.order
        placement = Placement(
            dtype=options.dtype,
            device=options.device,
            backend=options.backend,
            memory=options.memory,
            device_memory=options.device_memory,
        )
        self.stages = choose(self.source, options, placement)
        self._explain = self.stages.names.explain
        self.options = options
        self._buffered = isinstance(self.order, IterableOrder)
        self.cursor = Cursor()
        self.counters = Counters()
        self.executors = Executors()
        if isinstance(self.order, IterableOrder):
            self.order.stream_tasks, self.order.counters = self.executors.streams, self.counters
        self.current: Pass | None = None
        self._parked: BufferedIterator | None = None  # begun by peek, for the next loop
        self._peeks: set[Prefetcher] = set()
        bundled = self.stages.bundle > 1
        first = Step(self.order.stage, len, self.stages.first_runs_on(bundled), 1)
        context = RunContext(self.counters, self._explain, True)
        self._segments = self._plan(first, 0, context, None, bundled)
        self._credits = self.stages.prefetch(self._segments)
        limits = tuning_limits.limits(self.stages, self._segments)
        self._tuner = Tuner(self._segments, self._credits, limits, self.counters)
        self.skips = SkipLog(options.on_error or Skip(), self.stages.names)
        self.needs_loop = options.background or any(s.runs_on == "async" for s in self._segments)
        self.options = self._resolved(options, placement)

    def _resolved(self, options: Options, placement: Placement) -> Options:
        def widest(runs_on: ExecutorKind, default: int) -> int:
            return max(
                (s.width or 1 for s in self._segments if s.runs_on == runs_on), default=default
            )

        threads, workers = widest("threads", 0), self.stages.options.num_workers
        return replace(
            options,
            num_workers=threads if self.stages.executor == "thread" else workers,
            concurrency=options.concurrency or widest("async", 1),
            executor=self.stages.executor,
            prefetch=self._in_batches(self._credits),
            dtype=placement.dtype,
            device=placement.device,
            backend=placement.backend,
            memory=placement.pinned or placement.host,
        )

    def _in_batches(self, credits: int) -> int:
        bundle = self.stages.bundle
        return credits if bundle == 1 else (credits + 1) * bundle

    def _plan(
        self, first: Step, epoch: int, context: RunContext, host: Any, bundled: bool
    ) -> list[Segment]:
        options, complete = self.options, functools.partial(run_on, host, lambda: context.stopped)
        replaces = options.on_error and options.on_error.replace
        calls = UserCalls(
            options.seed, epoch, context, complete, self.order.substitutes if replaces else None
        )
        return planning.plan(
            [first, *self.stages.steps(calls, bundled=bundled)], self.stages.threads
        )

    @property
    def live(self) -> Pass | None:
        current = self.current
        return current if current and not current.run.context.stopped else None

    def settled(self) -> Cursor:
        """The cursor, with the moves that were asked for while a loop ran or of the sampler."""
        if self.live is None:
            self.cursor.apply_set_epoch()
            if place := self.order.user_position():
                epoch, position = place
                if position:
                    self.cursor.move_to(
                        Position(epoch, position, position // self.order.typical_size)
                    )
                else:
                    self.cursor.set_epoch(epoch, live=False)
        return self.cursor

    def begin(self, caller: asyncio.AbstractEventLoop | None, num_batches: int | None) -> Pass:
        """Start the next epoch. `caller` is None for a plain loop."""
        self.end("a newer loop over the loader began")
        start, host = self.settled().next_start(), self._host(caller)
        reader = self._reader(start, host)
        self._parked = None
        limit = None if num_batches is None else max(0, num_batches - start.batches)
        if isinstance(reader, BufferedIterator):
            reader.limit = None if limit is None else limit + len(start.done)
        bounded = self.stages.options.concurrency is not None
        context = RunContext(
            self.counters, self._explain, self.options.in_order, one_window=bounded
        )
        if self.stages.bundle > 1:
            draw = coalesce.drawer(reader, self.stages.bundle, limit)
            first = Step("sampler", draw, self.stages.first_runs_on(True), 1)
            run = self._run(first, start, context, host, None, bundled=True, tuner=self._tuner)
        else:
            first = sampling.epoch_step(self.stages, reader, start.done)
            run = self._run(first, start, context, host, limit, tuner=self._tuner)
        self.current = current = Pass(run, reader, start, limit)
        self.cursor.begin(start)
        current.run.start(on_loop=host is caller)
        return current

    def unbundle(self, current: Pass) -> None:
        """A bundle failed. Go on batch by batch, so that the error comes at its own batch."""
        failed, step = current.run, self.cursor.step
        first = sampling.epoch_step(self.stages, current.reader, frozenset(), step)
        limit = None if current.limit is None else current.limit - step
        context = RunContext(self.counters, self._explain, True)
        current.run = self._run(first, current.start, context, failed.loop, limit)
        failed.stop()
        current.run.start(on_loop=failed.on_callers_loop)

    def deliver(self, current: Pass, job: Job) -> Any:
        """Count a finished job as delivered, and return its batch."""
        batch = receive(job)
        draw, step, through, _ = job.request
        self.cursor.advance(step, through, draw)
        if self._buffered:
            for forgotten in range(step, through + 1):
                current.reader.forget(forgotten)
        if current.run.delivered_last:
            self.finish(current, self.cursor.source_state)
        return batch

    def finish(self, current: Pass, mark: Any) -> None:
        current.finished = True
        self.cursor.finish(mark)
        current.run.stop()

    def end(self, reason: str) -> None:
        """Close the loop in progress, if there is one."""
        if current := self.live:
            current.closed_by = reason
            current.run.stop()

    async def peek(self, size: int | None, ahead: int = 0, bad: Sequence[BadSample] = ()) -> Any:
        """`ahead` steps have been passed over, which held only the `bad` samples."""
        caller, live = asyncio.get_running_loop(), self.live
        if live:
            start, reader, step = live.start, live.reader, self.cursor.step
            host = live.run.loop or self._host(caller)
            if not isinstance(reader, BufferedIterator):
                start = self.cursor.current()
                reader, step = self.order.iterator(start), 0
        else:
            start, host, step = self.settled().next_start(), self._host(caller), 0
            reader = self._reader(start, host)
            self._parked = reader if isinstance(reader, BufferedIterator) else None
        context = RunContext(Counters(), self._explain, True)
        first = sampling.peek_step(self.stages, reader, step + ahead, size)
        run = self._run(first, start, context, host, 1)
        self._peeks.add(run)
        try:
            run.start(on_loop=host is caller)
            job = await run.next()
            if live and reader is live.reader and live.run.context.stopped and not context.stopped:
                return await self.peek(size)  # the loop ended meanwhile, and its pass with it
            if job is None:
                raise UsageError(
                    "The loader was closed during peek()."
                    if context.stopped
                    else "There is no batch to peek at: the epoch is empty."
                )
            if job.error is not None:
                raise job.error
            bad = [*bad, *job.skipped]
            if len(bad) > (most := self.skips.skip.max_errors):
                raise self.skips.one_too_many(bad[most])
            return await self.peek(size, ahead + 1, bad) if job.void else receive(job)
        finally:
            run.stop()
            self._peeks.discard(run)

    def stop(self) -> None:
        """Stop all work, without waiting."""
        self.end("the loader was closed")
        for run in list(self._peeks):
            run.stop()
        self._close_parked()

    def release(self) -> list[threading.Thread]:
        """Let go of files and idle memory. Returns threads for joining."""
        return [*self.order.release(), *self.stages.release()]

    def abandon(self) -> None:
        """The loader is gone."""
        self.stop()
        self.executors.dismiss()
        self.stages.abandon()

    def stats(self) -> Stats:
        depths = self.current.run.depths() if self.current else {}
        counters, segments = self.counters, self._tuner.segments()
        prefetch = self._in_batches(self._tuner.setting.credits)
        return Stats(
            stage_stats(counters, depths),
            planning.describe(segments),
            prefetch,
            counters.items,
            counters.batches,
            counters.consumer_busy,
            counters.consumer_waited,
            counters.worst_stall,
            *verdict(counters, segments, self.stages, prefetch),
            tuple(self.skips.listed),
        )

    def _host(self, caller: asyncio.AbstractEventLoop | None) -> asyncio.AbstractEventLoop | None:
        if self.options.background or (caller is None and self.needs_loop):
            return self.executors.background_loop()
        return caller

    def _reader(self, start: Position, host: asyncio.AbstractEventLoop | None) -> OrderIterator:
        """A pass from `start`: the one that peek began, if that can serve."""
        if iterator := self._parked:
            elsewhere = iterator.stream_task is not None and iterator.stream_task.loop is not host
            if iterator.order.one_shot and start.source_state == iterator.start.source_state:
                # What peek drew from an iterator cannot be drawn again, whichever epoch this is.
                if elsewhere:
                    raise UsageError(
                        "peek() took samples from this async iterator on another event loop. "
                        "Iterate on that loop, or pass background=True."
                    )
                iterator.start = start
                return iterator
            if iterator.start == start and not elsewhere and not iterator.failed:
                return iterator
            self._close_parked()
        return self.order.iterator(start)

    def _close_parked(self) -> None:
        iterator, self._parked = self._parked, None
        if iterator is None:
            return
        if (segment := self._segments[0]).runs_on == "threads":
            self.executors.pool(segment.name, 0, 1).post(iterator.close)
        else:
            iterator.close()

    def _run(
        self,
        first: Step,
        start: Position,
        context: RunContext,
        host: asyncio.AbstractEventLoop | None,
        limit: int | None,
        *,
        bundled: bool = False,
        tuner: Tuner | None = None,
    ) -> Prefetcher:
        return Prefetcher(
            self._plan(first, start.epoch, context, host, bundled),
            context,
            self.executors,
            host,
            prefetch=self._credits,
            timeout=self.options.timeout,
            limit=limit,
            tuner=tuner,
        )
