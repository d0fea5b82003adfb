"""A source and the options as the steps of an epoch, and where each of them runs."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from asyncloader._engine.job import ExecutorKind, Job, StageName, Step
from asyncloader._engine.plan import Segment
from asyncloader._placement.batch_plan import BatchPlan, HostBatch, empty
from asyncloader._placement.copies import copying, protected
from asyncloader._placement.placement import Placement
from asyncloader._placement.steps import transfer_step
from asyncloader._steps.bad_images import handling_bad_images
from asyncloader._steps.labels import SampleLabels
from asyncloader._steps.options import Function, Options
from asyncloader._steps.skip import SkipHandler, marking, tolerant
from asyncloader._steps.source import Source
from asyncloader._steps.user_calls import Stream, UserCalls, blaming, check_batch, check_samples
from asyncloader._util import dtypes, trees
from asyncloader._util.cores import own_cores
from asyncloader._util.dtypes import Array
from asyncloader._util.rng import BATCH_TRANSFORM, COLLATE, READ, TRANSFORM
from asyncloader.collate import _stacking
from asyncloader.collate._pad import Pad
from asyncloader.datasets._combine import item_reader, with_own_buffers
from asyncloader.datasets._readers import Readers, is_async, unsafe_of
from asyncloader.transforms._bare_torchvision import watched
from asyncloader.transforms._normalize import Normalize

_LOOP_BYTES = 512 * 1024  # reading a smaller batch from RAM costs less than a hop to a thread
_MAX_THREADS = 8
_SAMPLE_CONCURRENCY, _BATCH_CONCURRENCY = 64, 4


class StepBuilder:
    """Decides once how a loader works. `steps` then lists the work that follows the sampler's."""

    executor: Any = "thread"

    def __init__(self, source: Source, options: Options, placement: Placement) -> None:
        self.source = source
        self.options = options
        self.readers = readers = source.readers or Readers()
        self.labels = SampleLabels(source.readers)
        self._batch_functions, normalizers = _split_normalizers(options.batch_transform)
        self.placement = placement.with_normalizers(normalizers)
        stacks = options.collate_fn is None or type(options.collate_fn) is Pad
        self.keeps_rows = stacks and not self._batch_functions  # no user code can change them
        sees_samples = options.transform or options.collate_fn is not None or not options.batched
        plain = not (sees_samples or options.on_error or self._batch_functions)
        self.get_columns = readers.get_columns if plain else None
        self._by_samples = bool(
            sees_samples or not (readers.read_into or readers.get_batch or self.get_columns)
        )
        # Our own readers are fastest a batch at a time, also when samples are wanted.
        own_reader = readers.read_into and not readers.unsafe and options.batched
        self.takes_lists = bool(  # whether the reader wants a list of ints, not an array
            self._by_samples and not own_reader and (readers.get_items or readers.get_item)
        )
        # From what the order drew to what the first step takes. get_batch may sort it in place.
        self.prepare: Callable[[Any], Any] = np.ndarray.copy
        if source.readers is None or self.takes_lists:
            self.prepare = np.ndarray.tolist if source.readers else list
        self._locks = source.locks() if options.num_workers in (None, 1) else []
        self.threads = options.num_workers or min(max(2, own_cores()), _MAX_THREADS)
        self._fields, self._structure = trees.flatten(readers.schema if readers.read_into else ())
        self.sample_bytes: int = sum(field.nbytes for field in self._fields)
        self.sample_bytes += readers.columns_bytes
        self.batch_bytes = self.sample_bytes * source.order.typical_size
        self.small = readers.in_memory and self.batch_bytes <= _LOOP_BYTES
        # Whether a batch is only a gather of rows and a conversion, into memory without a limit.
        gathers = (
            (readers.rowwise or bool(readers.columns_bytes))
            and source.order.runs_on == "inline"
            and not (self._by_samples or self._batch_functions or options.on_error)
            and not (placement.host_is_bounded or "jax" in placement.backends)
        )
        self.only_gathers = gathers and not placement.gpus
        brief = gathers and self.small and options.num_workers is None
        self.on_loop = options.num_workers == 0 or (brief and not placement.gpus)
        # Reading and copying such a batch cost less than a hop between threads.
        self.brief_transfer = brief and bool(placement.gpus) and not placement.device_is_bounded

    def release(self) -> list[threading.Thread]:
        """Let go of files, workers and idle memory. Returns threads for joining."""
        return [*self.readers.release(), *self.placement.release()]

    def abandon(self) -> None:
        """The loader is gone."""
        self.placement.abandon()

    def runs_on(self, wanted: ExecutorKind) -> ExecutorKind:
        return "loop" if self.on_loop and wanted == "threads" else wanted

    def jobs_needed(self, segments: Sequence[Segment]) -> int:
        """How many jobs in flight keep these segments busy."""
        size, needed = self.source.order.typical_size, 1
        for s in segments:
            if s.runs_on == "async" and s.steps[0].each:
                needed += 2 * math.ceil(s.width / size)
            elif s.runs_on not in ("inline", "loop"):
                needed += s.width
        if self.placement.gpus:  # reads end in bursts, which then queue for the one bus
            needed += max((s.width for s in segments if s.runs_on == "threads"), default=0) // 2
        return needed + (needed == 2)

    def steps(self, calls: UserCalls) -> list[Step]:
        if self.get_columns:
            assemble = self._allocating(lambda job: self.placement.assemble(job.value))
            steps, placed = [self._read(calls, self.read_columns), assemble], True
        elif self._by_samples:
            steps = [*self._fetch_samples(calls)]
            for number, function in enumerate(self.options.transform):
                steps.append(self._call(calls, "fetch", function, (TRANSFORM, number), each=True))
            collate, placed = self._collate(calls)
            steps = self._skipping(steps, calls) + collate
        elif self.readers.read_into and not (self._batch_functions or self.options.on_error):
            steps, placed = self._read_into_slabs(calls), True
        else:
            steps, placed = self._skipping(self._fetch_batch(calls), calls), False
        for number, function in enumerate(self._batch_functions):
            steps.append(self._call(calls, "collate", function, (BATCH_TRANSFORM, number)))
        if not placed:
            steps.append(self._allocating(self._adopt))
        if any(step.reuses_buffers for step in steps):
            order = self.source.order
            first = Step(order.stage, len, self.runs_on(order.runs_on), 1)
            steps = protected(first, steps, self.placement.scratch)
        return [*steps, self._transfer(brief=self.brief_transfer)]

    def _transfer(self, *, brief: bool = False) -> Step:
        step = transfer_step(self.placement, brief=brief)
        if not self.placement.gpus:
            return step
        return handling_bad_images(step, self.options, self.labels, keeps_rows=self.keeps_rows)

    def read_stored(self, indices: Array) -> list[Array]:
        """The rows of each field as they are stored, from a dataset that has `read_into`."""
        assert self.readers.read_into is not None
        arrays = [empty(self.placement.scratch, f.batched(len(indices))) for f in self._fields]
        self.readers.read_into(indices, self._structure.build(arrays))
        return arrays

    def read_columns(self, indices: Array) -> _stacking.Columns:
        """One batch, from a dataset that has `get_columns`."""
        assert self.get_columns is not None
        return self.get_columns(indices, len(indices))[0]

    def batch_plan(self, rows: int) -> BatchPlan:
        """The plan for a batch of this many rows of the dataset's schema."""
        kind = "torch" if self.readers.tensors else "numpy"
        origins = tuple((field.batched(rows), kind, False) for field in self._fields)
        return self.placement.batch_plan(self._structure, origins)

    def _skipping(self, steps: list[Step], calls: UserCalls) -> list[Step]:
        """The steps that load samples, made to leave out bad ones if that is wanted."""
        if (skip := self.options.on_error) is None or not steps:
            return steps
        steps = [tolerant(copying(step, self.placement.scratch)) for step in steps]
        handler = SkipHandler(skip, steps, calls, self.prepare, by_samples=self._by_samples)
        waits_for_loop = any(step.runs_on == "async" for step in steps)
        runs_on = "threads" if waits_for_loop else self.runs_on("threads")
        return [*steps, Step("fetch", handler, runs_on, user_code=True)]

    def _allocating(self, run: Callable[[Job[Any]], Any], stage: StageName = "collate") -> Step:
        """A step that takes the batch's slabs before it changes anything."""
        bounded = self.placement.host_is_bounded
        width = 1 if bounded else None
        return Step(stage, run, self.runs_on("threads"), width, awaits_memory=bounded)

    def _call(
        self,
        calls: UserCalls,
        stage: StageName,
        function: Function,
        stream: Stream,
        *,
        each: bool = False,
    ) -> Step:
        width = self.options.num_workers or (1 if unsafe_of(function) else None)
        step = self._user(calls, stage, watched(function), stream, each, is_async(function), width)
        return replace(step, reuses_buffers=not (each and self.options.batched))

    def _user(
        self,
        calls: UserCalls,
        stage: StageName,
        function: Function,
        stream: Stream,
        each: bool,
        awaited: bool,
        width: int | None,
    ) -> Step:
        if each and self.options.on_error:
            function = marking(function, awaited=awaited)
        if awaited:
            run = (calls.each_async if each else calls.whole_async)(function, stream)
            width = _SAMPLE_CONCURRENCY if each else _BATCH_CONCURRENCY
            return Step(
                stage, run, "async", self.options.concurrency or width, each, user_code=True
            )
        run = (calls.each if each else calls.whole)(function, stream)
        return Step(stage, run, self.runs_on("threads"), width, user_code=not self.only_gathers)

    def _read(
        self, calls: UserCalls, reader: Function, *, each: bool = False, reuses: bool = False
    ) -> Step:
        readers = self.readers
        width = self.options.num_workers or (
            1 if readers.unsafe else None if self.small else self.threads
        )
        step = self._user(calls, "fetch", reader, (READ, 0), each, readers.is_async, width)
        step = replace(step, reuses_buffers=reuses)
        if not (each or readers.unsafe or readers.is_async or self.options.on_error):
            step = replace(step, run=blaming(step.run, item_reader(readers)))
        if step.runs_on != "threads" or not self._locks:
            return step
        # Another loader may call the dataset as soon as its lock is free.
        step = copying(step, self.placement.scratch)

        def locked(job: Job[Any]) -> Any:
            with contextlib.ExitStack() as held:
                for lock in self._locks:
                    held.enter_context(lock)
                return step.run(job)

        return replace(step, run=locked)

    def _fetch_samples(self, calls: UserCalls) -> Iterator[Step]:
        """Steps that turn indices into a list of samples."""
        readers, options = self.readers, self.options
        if self.source.readers is None:
            return
        if not self.takes_lists:
            yield from map(_unless_empty, self._fetch_batch(calls))
            yield _unless_empty(Step("fetch", _unstack, "inline"))
        elif readers.get_items and (options.batched or not readers.get_item):
            read = self._read(calls, with_own_buffers(readers).get_items or readers.get_items)
            yield read if readers.takes_keys(self.source.dataset) else _unless_empty(read)
            # As in torch, the user's collate_fn gets whatever __getitems__ returned.
            takes_anything = options._own_collate and options.batched
            if options.transform or options.on_error or not takes_anything:
                yield Step("fetch", check_samples, "inline")
        elif readers.get_item:
            keyed = not options.batched and options.sampler is not None
            reader = self._by_key if keyed else readers.get_item
            yield self._read(calls, reader, each=True, reuses=not options.batched)

    def _by_key(self, key: Any) -> Any:
        assert self.readers.get_item is not None
        return self.source.dataset[key] if isinstance(key, list) else self.readers.get_item(key)

    def _fetch_batch(self, calls: UserCalls) -> list[Step]:
        """Steps that turn indices into a collated batch that user code may see."""
        readers = self.readers
        if readers.read_into is None:
            assert readers.get_batch is not None
            fetch = self._read(calls, readers.get_batch, reuses=True)
            return [fetch, Step("fetch", check_batch, "inline")]

        def read(indices: Array) -> Any:
            arrays = self.read_stored(indices)
            leaves = map(dtypes.to_tensor, arrays) if readers.tensors else arrays
            return self._structure.build(leaves)

        return [self._read(calls, read)]

    def _read_into_slabs(self, calls: UserCalls) -> list[Step]:
        """The fast path: each sample is written once, where it will be delivered from."""
        read_into, build = self.readers.read_into, self._structure.build
        assert read_into is not None
        blanks, plan_for = [None] * len(self._fields), functools.lru_cache(512)(self.batch_plan)

        def allocate(job: Job[Array]) -> tuple[Array, HostBatch]:
            return job.value, plan_for(job.size).allocate(blanks)

        def read(work: tuple[Array, HostBatch]) -> tuple[list[Any], HostBatch]:
            indices, batch = work
            inputs = batch.plan.inputs(batch)
            read_into(indices, build(inputs))
            return inputs, batch

        def convert(job: Job[tuple[list[Any], HostBatch]]) -> HostBatch:
            inputs, batch = job.value
            batch.plan.convert(inputs, batch)
            return batch

        def gather(work: tuple[Array, HostBatch]) -> HostBatch:
            rows, batch = self.readers.rows(work[0]), work[1]
            for plan in batch.plan.field_plans:
                plan.gather(self.readers.arrays[plan.leaf], rows, batch.leaves[plan.leaf])
            return batch

        if self.readers.arrays:  # the read and the conversion are one pass
            done = Step("collate", lambda job: job.value, self.runs_on("threads"))
            return [self._allocating(allocate, "fetch"), self._read(calls, gather), done]
        return [
            self._allocating(allocate, "fetch"),
            self._read(calls, read),
            Step("collate", convert, self.runs_on("threads")),
        ]

    def _collate(self, calls: UserCalls) -> tuple[list[Step], bool]:
        """Steps that turn a list of samples into a batch, and whether they leave it in slabs."""
        function, placement = self.options.collate_fn, self.placement
        steps: list[Step] = []
        if not self.options.batched:
            from_stream = self.source.readers is None
            steps.append(Step("collate", _only_sample, "inline", reuses_buffers=from_stream))
        if function is not None and (type(function) is not Pad or steps):
            return [*steps, self._call(calls, "collate", function, (COLLATE, 0))], False
        if steps:
            return steps, False
        columns = function._columns if isinstance(function, Pad) else _stacking.stack
        optional_keys = self.readers.optional_keys

        def collate(job: Job[list[Any]]) -> Any:
            samples = _stacking.with_all_keys(job.value) if optional_keys else job.value
            made = columns(samples, lambda offset: self.labels.in_job(job, offset))
            if self._batch_functions:
                return _stacking.build(made, lambda field: empty(placement.scratch, field))
            return placement.assemble(made)

        if self._batch_functions:
            return [Step("collate", collate, self.runs_on("threads"))], False
        return [self._allocating(collate)], True

    def _adopt(self, job: Job[Any]) -> HostBatch:
        return self.placement.adopt(job.value, numbers=not self.options.batched)


def _split_normalizers(functions: Sequence[Function]) -> tuple[list[Function], list[Any]]:
    """The `Normalize`s at the end are left to the placement, which fuses them with its copy."""
    count = len(functions)
    while count and type(functions[count - 1]) is Normalize:
        count -= 1
    return list(functions[:count]), list(functions[count:])


def _unless_empty(step: Step) -> Step:
    """The same step, which passes over an empty batch, since readers need at least one index."""

    def run(job: Job[Any]) -> Any:
        return step.run(job) if job.size else []

    async def run_async(job: Job[Any]) -> Any:
        return await step.run(job) if job.size else []

    return replace(step, run=run_async if step.runs_on == "async" else run)


def _only_sample(job: Job[list[Any]]) -> Any:
    return job.value[0]


def _unstack(job: Job[Any]) -> list[Any]:
    return _stacking.unstack(job.value, job.size, "The dataset")
