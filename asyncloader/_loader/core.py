"""A loader's long-lived parts. They hold no reference to the loader, so dropping it ends them."""

import asyncio
import functools
import threading
from dataclasses import replace
from typing import Any, NamedTuple

from asyncloader._engine import plan as planning
from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import ExecutorKind, Step
from asyncloader._engine.job_source import JobSource
from asyncloader._engine.plan import Segment
from asyncloader._engine.prefetcher import Prefetcher
from asyncloader._order.base import OrderIterator, Position
from asyncloader._order.cursor import Cursor
from asyncloader._order.iterable import BufferedIterator, IterableOrder
from asyncloader._order.partition_pass import PartitionPass
from asyncloader._order.partitions import PartitionOrder
from asyncloader._order.stream import StreamOrder
from asyncloader._placement.copies import secure
from asyncloader._placement.placement import Placement
from asyncloader._stats import tuning_limits
from asyncloader._stats.advice import verdict
from asyncloader._stats.report import Stats, stage_stats
from asyncloader._stats.tuner import Tuner
from asyncloader._steps import plan_checks, sampling
from asyncloader._steps.coalesce import Coalescer, choose_bundling
from asyncloader._steps.global_draws import GlobalDrawCheck
from asyncloader._steps.options import Options
from asyncloader._steps.skip import SkipLog
from asyncloader._steps.source import open_source
from asyncloader._steps.user_calls import UserCalls
from asyncloader._util.accelerators import has_accelerate_ranks, has_accelerator
from asyncloader._util.exceptions import warn
from asyncloader._workers.steps import choose_builder
from asyncloader._workers.streams import StreamExecutor
from asyncloader.errors import UsageError
from asyncloader.samplers._shard import launched_ranks

Loop = asyncio.AbstractEventLoop | None  # None stands for a plain `for`, or for no loop at all


class Run(NamedTuple):
    """The work of one epoch."""

    jobs: JobSource
    order: OrderIterator
    start: Position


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
        self.options = options
        self._stream_executor = mapper = (
            StreamExecutor(self.order, options) if isinstance(self.order, PartitionOrder) else None
        )
        batch_options = mapper.batch_options() if mapper else options
        self.builder = builder = choose_builder(self.source, batch_options, placement)
        plan_checks.check_batch_size(builder, options.batch_size)
        plan_checks.check_sharded_rows(builder)
        plan_checks.warn_of_unused_getitem(builder)
        self._draws = GlobalDrawCheck()
        self.bundling = bundling = choose_bundling(builder)
        self.cursor = Cursor()
        self.counters = Counters()
        self.executors = Executors()
        self.skips = SkipLog(options.on_error, builder.labels)
        if isinstance(self.order, IterableOrder):
            self.order.stream_tasks, self.order.counters = self.executors.streams, self.counters
        if type(self.order) is StreamOrder and not options.batched:
            self.order.copy_item = functools.partial(secure, scratch=builder.placement.scratch)
        self.current: Run | None = None
        self._checks_prepared = True
        self.peeks: set[RunContext] = set()
        self.peeked: BufferedIterator | None = None  # begun by peek or seek, for the next loop
        context = RunContext(self.counters, builder.labels.explain)
        context.stop()  # this plan is only looked at, so it must start no workers
        self._segments = self._epoch_plan(self.order.iterator(Position(0)), Position(0), context)
        self._needs_loop = any(s.runs_on == "async" for s in self._segments)
        jobs = builder.jobs_needed(self._segments)
        if options.prefetch:
            jobs = bundling.jobs(options.prefetch) if bundling else options.prefetch
        limits = tuning_limits.limits(builder, self._segments)
        delivery = [bundling.delivery()] if bundling else []
        self._tuner = Tuner([*self._segments, *delivery], jobs, limits, self.counters)
        self.options = replace(
            options,
            num_workers=(
                self._widest("threads", 0)
                if builder.executor == "thread"
                else builder.options.num_workers
            ),
            concurrency=options.concurrency or self._widest("async", 1),
            executor=builder.executor,
            prefetch=self._prefetch(),
            dtype=placement.dtype,
            device=placement.device,
            backend=placement.backend,
            memory=placement.pinned or placement.host,
        )
        if mapper and mapper.count:
            executor = options.executor or "thread"
            self.options = replace(self.options, num_workers=mapper.count, executor=executor)

    @property
    def live(self) -> Run | None:
        current = self.current
        return current if current and not current.jobs.context.stopped else None

    def updated_cursor(self) -> Cursor:
        """The cursor, after the moves that the user asked for during a loop or of the sampler."""
        if self.live is None:
            self.cursor.apply_set_epoch()
            if place := self.order.user_position():
                epoch, position = place
                if position:
                    batches = position // self.order.typical_size
                    self.cursor.move_to(Position(epoch, position, batches))
                else:
                    self.cursor.set_epoch(epoch, live=False)
        return self.cursor

    def prepare_epoch(self, caller: Loop, num_batches: int | None) -> Run:
        """Close the loop in progress, and set up the next one without starting it."""
        self._warn_if_unprepared()
        self.end("a newer loop over the loader began")
        start, loop = self.updated_cursor().next_start(), self.loop_for(caller)
        order = self.order_from(start, loop)
        self.peeked = None
        limit = None if num_batches is None else max(0, num_batches - start.batches)
        if isinstance(order, BufferedIterator):
            order.limit = None if limit is None else limit + len(start.done)
        context = RunContext(
            self.counters,
            self.builder.labels.explain,
            loop,
            on_callers_loop=caller is not None and loop is caller,
            in_order=self.options.in_order,
        )
        if isinstance(order, BufferedIterator):
            context.stop_hooks[order.interrupt] = None
        prefetcher = Prefetcher(
            self._epoch_plan(order, start, context, limit),
            context,
            self.executors,
            prefetch=self._tuner.setting.credits,
            timeout=self.options.timeout,
            limit=None if self.bundling else limit,
            on_job=self._tuner.tune,
            shared_limit=self.builder.options.concurrency is not None,
        )
        self._tuner.apply(prefetcher.chain)
        jobs = Coalescer(prefetcher, self.bundling.delivery()) if self.bundling else prefetcher
        self.current = Run(jobs, order, start)
        self.cursor.begin(start)
        return self.current

    def mark_prepared(self) -> None:
        """A framework runs the loops, and must know the last batch and its padding."""
        self._checks_prepared = False
        if isinstance(self.order, StreamOrder):
            shard = self.order.splitter.shard
            self.order.looks_ahead = True
            # Two ranks, or single samples, have their padding at the end anyway.
            padded = shard.uneven == "pad" and shard.world_size > 2
            self.order.pads_at_end = padded and self.options.batched

    def _warn_if_unprepared(self) -> None:
        if not self._checks_prepared or not has_accelerate_ranks():
            return
        if has_accelerator() or (self.options.shard is None and launched_ranks() > 1):
            self._checks_prepared = False
            warn(
                "Accelerate knows nothing of this al.DataLoader: it does not shard it, sync "
                "gradients on its last batch, or drop its padding from metrics. Loop over "
                "asyncloader.torch.prepare(accelerator, loader), or give your Trainer "
                "asyncloader.torch.TrainerMixin."
            )

    def seek(self, epoch: int, batch: int) -> None:
        """Close the loop in progress, and make the next one begin at that batch."""
        order, start = self.order, self.updated_cursor().next_start()
        there = (start.epoch, start.batches) == (epoch, batch) and not start.done
        # A state from another batch size counts other batches. A stream has no better count.
        if there and (isinstance(order, StreamOrder) or not start.position):
            self.end("seek() was called")
            self.updated_cursor().move_to(start)
            return
        order.check_seekable(batch)
        if isinstance(order, IterableOrder):
            order.check_rewindable()
        self.end("seek() was called")
        self._close_peeked()
        if start.epoch != epoch or start.position or start.done:
            start = Position(epoch, source_state=order.state_at_start(epoch))
        if batch and isinstance(order, IterableOrder) and self._segments[0].runs_on == "threads":
            # On the sampler's own thread, this comes after whatever the closed loop still draws.
            pool = self.executors.pool(self._segments[0])
            start, begun = pool.submit(order.seek, start, batch).result()
        else:
            start, begun = order.seek(start, batch) if batch else (start, None)
        self.updated_cursor().move_to(start)
        self.peeked = begun if isinstance(begun, BufferedIterator) else None

    def plan(self, first: Step, epoch: int, context: RunContext) -> list[Segment]:
        """The segments that load single batches, of which `first` draws the items."""
        self.builder.placement.refresh()
        replaces = self.options.on_error and self.options.on_error.replace
        substitutes = self.order.substitutes if replaces else None
        steps = self.builder.steps(UserCalls(self.options.seed, epoch, context, substitutes))
        return planning.plan(self._draws.watching([first, *steps]), self.builder.threads)

    def loop_for(self, caller: Loop) -> Loop:
        """The event loop that runs the stages' tasks."""
        if self.options.background or (caller is None and self._needs_loop):
            return self.executors.background_loop()
        return caller

    def order_from(self, start: Position, loop: Loop) -> OrderIterator:
        """A pass over the order from `start`: the one that peek began, if that can serve."""
        if peeked := self.peeked:
            elsewhere = peeked.stream_task is not None and peeked.stream_task.loop is not loop
            if peeked.order.one_shot and start.source_state == peeked.start.source_state:
                # What peek drew from an iterator cannot be drawn again, whichever epoch this is.
                if elsewhere:
                    raise UsageError(
                        "peek() took samples from this async iterator on another event loop. "
                        "Iterate on that loop, or pass background=True."
                    )
                peeked.start = start
                return peeked
            if peeked.start == start and not elsewhere and not peeked.failed:
                return peeked
            self._close_peeked()
        order = self.order.iterator(start)
        if self._stream_executor and isinstance(order, PartitionPass):
            order.workers = self._stream_executor.begin(start.skipped)
        return order

    def end(self, reason: str) -> None:
        """Close the loop in progress, if there is one."""
        if self.current:
            self.current.jobs.context.stop(reason)

    def stop(self) -> None:
        """Stop all work, without waiting."""
        self.end("the loader was closed")
        for context in list(self.peeks):
            context.stop("the loader was closed")
        self._close_peeked()

    def release(self) -> list[threading.Thread]:
        """Let go of files and idle memory. Returns threads for joining."""
        streaming = self._stream_executor.release() if self._stream_executor else []
        return [*streaming, *self.order.release(), *self.builder.release()]

    def abandon(self) -> None:
        """The loader is gone."""
        self.stop()
        self.executors.dismiss()
        self.builder.abandon()
        if self._stream_executor:
            self._stream_executor.abandon()

    def stats(self) -> Stats:
        counters, segments, prefetch = self.counters, self._tuner.segments(), self._prefetch()
        plan = planning.describe(segments[: len(self._segments)])
        if self._stream_executor and self._stream_executor.count:
            plan = f"{self._stream_executor} | {plan}"
        return Stats(
            stage_stats(counters, self.current.jobs.chain.stages if self.current else ()),
            f"{plan} | {self.bundling}" if self.bundling else plan,
            prefetch,
            counters.items,
            counters.batches,
            counters.consumer_busy,
            counters.consumer_waited,
            counters.worst_stall,
            *verdict(counters, segments, self.builder, prefetch),
            tuple(self.skips.listed),
            self.builder.placement.kernel(),
            *self.builder.placement.decoded(),
        )

    def _epoch_plan(
        self, order: OrderIterator, start: Position, context: RunContext, limit: int | None = None
    ) -> list[Segment]:
        if self.bundling is None:
            first = sampling.epoch_step(self.builder, order, start.done)
            return self.plan(first, start.epoch, context)
        *segments, last = planning.plan(self.bundling.steps(order, limit, context), 1)
        return [*segments, replace(last, next_stage="collate")]

    def _widest(self, runs_on: ExecutorKind, default: int) -> int:
        return max((s.width for s in self._segments if s.runs_on == runs_on), default=default)

    def _prefetch(self) -> int:
        """How many batches may be in flight."""
        jobs = self._tuner.setting.credits
        tuned = self.bundling.batches(jobs) if self.bundling else jobs
        return self.builder.options.prefetch or tuned

    def _close_peeked(self) -> None:
        peeked, self.peeked = self.peeked, None
        if peeked is None:
            return
        peeked.interrupt()
        if self._segments[0].runs_on == "threads":
            self.executors.pool(self._segments[0]).post(peeked.close)
        else:
            peeked.close()
