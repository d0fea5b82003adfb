"""Reading several small batches as one job, which is called a bundle.

A batch of a few hundred short rows costs less to gather than a job costs to carry. So where a batch
is only a gather, one job reads many. Each batch is converted, if need be, as it is delivered. The
random reads then overlap the conversion on another core, and the consumer finds the result in its
own cache.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import SegmentCounter
from asyncloader._engine.job import ExecutorKind, Job, Step
from asyncloader._engine.job_source import JobSource
from asyncloader._engine.plan import Segment
from asyncloader._engine.prefetcher import Prefetcher
from asyncloader._order.base import OrderIterator, Request
from asyncloader._placement.placement import gpu_names
from asyncloader._placement.steps import bundle_transfer_step
from asyncloader._steps.builder import StepBuilder
from asyncloader._steps.user_calls import blaming
from asyncloader._util.cores import own_cores
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import unlink
from asyncloader.datasets._combine import item_reader

# A batch that is kept keeps its bundle, so these also bound what that can waste.
_MAX_BYTES = 2 << 20
_MAX_STORED_BYTES = 4 << 20  # of batches that are converted, and so do not keep it
_MAX_BATCHES = 64
_MAX_LARGE_BYTES = 8 << 20
_MAX_LARGE_BATCHES = 4

_FETCH = Step("fetch", id, "inline")  # names the stage of a failed read

Bundle = list[Job[Any]]  # the batches, whose values are their rows or their columns once read


@dataclass(frozen=True)
class Bundling:
    """How a loader bundles its batches."""

    builder: StepBuilder
    size: int  # batches in a bundle
    threads: int
    runs_on: ExecutorKind

    def batches(self, jobs: int) -> int:
        """The batches in flight with so many jobs, counting the bundle that is being delivered."""
        return (jobs + 1) * self.size

    def jobs(self, batches: int) -> int:
        """The most jobs that keep to so many batches in flight."""
        return batches // self.size - 1

    def steps(self, order: OrderIterator, limit: int | None, context: RunContext) -> list[Step]:
        """The steps that draw and read bundles, up to `limit` batches in all."""
        builder = self.builder

        def read(job: Job[Bundle]) -> Bundle:
            indices, size = job.request.batch.items, job.value[0].size
            try:
                if builder.get_columns:
                    made = builder.get_columns(indices, size)
                    for batch, columns in zip(job.value, made, strict=True):
                        batch.value = columns
                    return job.value
                views = builder.readers.read_views
                # Views that overlap will do where no batch is delivered as it was read.
                if views and all(p.on_host for p in builder.batch_plan(size).field_plans):
                    return _cut(views(indices), job.value)
                return _cut(builder.read_stored(indices), job.value)
            except Exception as error:
                unlink(error)
            return _read_singly(job.value, builder, context)

        draws_on = self.runs_on if self.threads == 1 else "inline"
        steps = [
            Step("sampler", _drawing(order, self.size, limit), draws_on, 1),
            Step("fetch", read, self.runs_on, self.threads),
        ]
        if (placement := builder.placement).gpus:
            steps.append(bundle_transfer_step(placement, builder.batch_plan, self.size, context))
        return steps

    def delivery(self) -> Segment:
        """The work that follows those steps, which the consumer does as it takes each batch."""
        converters: dict[int, Callable[[list[Any]], Any]] = {}

        def convert(job: Job[Any]) -> Any:
            if self.builder.get_columns:
                batch = self.builder.placement.assemble(job.value)
                return batch.plan.finish(batch)
            if (finish := converters.get(job.size)) is None:
                finish = converters[job.size] = self.builder.batch_plan(job.size).finisher()
            return finish(job.value)

        if self.builder.placement.gpus:  # its batches are finished already
            return Segment((Step("transfer", lambda job: job.value, "inline"),), "inline", 1, 3)

        step = Step("collate", convert, "inline", close=converters.clear)
        return Segment((step,), "inline", 1, 2)

    def __str__(self) -> str:
        if gpus := self.builder.placement.gpus:
            return f"delivery (to {gpu_names(gpus)}, from bundles of {self.size})"
        return f"collate+transfer (on delivery, from bundles of {self.size})"


def choose_bundling(builder: StepBuilder) -> Bundling | None:
    """None where batches must, or had better, be read one by one."""
    options, placement, cores = builder.options, builder.placement, own_cores()
    if not ((builder.only_gathers or builder.brief_transfer) and options.in_order):
        return None
    converted = bool(placement.normalizers) or placement.dtype is not None
    converted |= builder.get_columns is not None
    threads, blocks = builder.threads, builder.readers.blocks
    if options.num_workers == 0 or (builder.small and options.num_workers is None):
        threads = 1
    elif options.num_workers is None and converted and blocks is None:
        # Conversion keeps the consumer's core busy, and a reader on it only gets in the way.
        threads = min(threads, max(1, cores - 1))
    nbytes = max(1, builder.batch_bytes)
    if blocks and blocks.nbytes:  # the reads in flight must not span more blocks than are cached
        share = builder.source.order.typical_size / max(1, int(blocks.bounds[-1]))
        nbytes = max(nbytes, int(share * blocks.nbytes))
    size = min(_MAX_BATCHES, (_MAX_STORED_BYTES if converted else _MAX_BYTES) // nbytes)
    if not converted:
        size = max(size, min(_MAX_LARGE_BATCHES, _MAX_LARGE_BYTES // nbytes))
    if options.prefetch:  # each thread's bundle, two that are ready, and the one being delivered
        size = min(size, options.prefetch // (threads + 3))
    # Conversion takes the consumer's time, so it is moved there only where that is little.
    if size < (_MAX_LARGE_BATCHES if converted else 2):
        return None
    overlaps = options.num_workers != 0 and cores > 1 and len(builder.source.order) > 4 * size
    return Bundling(builder, size, threads, "threads" if overlaps else builder.runs_on("threads"))


class Coalescer(JobSource):
    """Hands over, one at a time, the batches of the bundles that a `Prefetcher` loads."""

    def __init__(self, bundles: Prefetcher, delivery: Segment) -> None:
        super().__init__(bundles.context, bundles.timeout)
        self.chain = bundles.chain
        self.at_hand = self._batches = deque[Job[Any]]()
        self._left = 0  # unlike the length of `_batches`, it is not cleared when the run stops
        self._bundles = bundles
        (self._step,), self._first = delivery.steps, delivery.first
        self._counter = SegmentCounter(self.context.counters, delivery)
        hooks = [self._batches.clear, *(step.close for step in delivery.steps if step.close)]
        self.context.stop_hooks.update(dict.fromkeys(hooks))

    def start(self) -> None:
        self._bundles.start()

    @property
    def exhausted(self) -> bool:
        return self._bundles.exhausted and not self._left

    def has_news(self) -> bool:
        return bool(self._batches) or self._bundles.has_news()

    def poll(self) -> Job[Any] | None:
        if not self._left:
            bundle = self._bundles.poll()
            if bundle is None or bundle.error is not None:
                return bundle
            bundle.value[-1].last = bundle.last
            self._left = len(bundle.value)
            self._batches.extend(bundle.value)
            bundle.value = None  # the thread that read it may hold the job a little longer
        try:
            job = self._batches.popleft()
        except IndexError:
            return None  # another thread has just stopped the run
        if job.error is None:
            if self.context.stopped:
                return None  # likewise
            job.at, began = self._first, perf_counter()
            try:
                job.value = self._step.run(job)
                self._counter.step_done(job, began)
            except Exception as error:
                self.context.fail(job, self._step, error)
        self._left -= 1
        return job


def _drawing(order: OrderIterator, size: int, limit: int | None) -> Callable[[Job[None]], Bundle]:
    step = 0

    def draw(job: Job[None]) -> Bundle:
        nonlocal step
        batches: Bundle = []
        # The first bundles are smaller, since the consumer is waiting for them.
        most = min(size, 4 << min(job.number, 4))
        while len(batches) < most and step != limit:
            batch = order.get(step)
            if batch is None or not len(batch.items):
                break
            batches.append(Job(job.number, None, Request(batch, step, step), len(batch.items)))
            step += 1
            job.last = batch.last or step == limit
        if batches:
            indices = np.concatenate([batch.request.batch.items for batch in batches])
            first = batches[0].request
            job.request = first._replace(batch=first.batch._replace(items=indices))
            job.size, job.batches = len(indices), len(batches)
        job.end = not batches
        return batches

    return draw


def _cut(arrays: list[Array], batches: Bundle) -> Bundle:
    """Give each batch its rows of the arrays."""
    size = batches[0].size
    whole = len(batches) - (batches[-1].size < size)  # only an epoch's last batch can be short
    stacks = [a[: whole * size].reshape(whole, size, *a.shape[1:]) for a in arrays]
    for batch, rows in zip(batches, zip(*stacks, strict=True), strict=False):
        batch.value = list(rows)
    if whole < len(batches):
        batches[-1].value = [array[whole * size :] for array in arrays]
    return batches


def _read_singly(batches: Bundle, builder: StepBuilder, context: RunContext) -> Bundle:
    """Read a bundle that failed batch by batch, so that the error comes at its own batch."""

    def read(job: Job[Any]) -> Any:
        reader = builder.read_columns if builder.get_columns else builder.read_stored
        return reader(job.request.batch.items)

    for number, batch in enumerate(batches):
        try:
            batch.value = blaming(read, item_reader(builder.readers))(batch)
        except Exception as error:
            context.fail(batch, _FETCH, error)
            return batches[: number + 1]
    return batches
