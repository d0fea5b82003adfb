"""A source and the options as the steps of an epoch, each given its lane."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from asyncloader._engine.job import ExecutorKind, Job, StageName, Step
from asyncloader._engine.plan import Segment
from asyncloader._placement.batch_plan import BatchPlan, empty
from asyncloader._placement.copies import BufferReusingStep, copying, protected
from asyncloader._placement.placement import Placement
from asyncloader._placement.steps import transfer_step
from asyncloader._steps import coalesce
from asyncloader._steps.labels import SampleLabels
from asyncloader._steps.options import Function, Options
from asyncloader._steps.skip import SkipHandler, marking, tolerant
from asyncloader._steps.source import Source
from asyncloader._steps.user_calls import Stream, UserCalls, blaming, check_batch, check_samples
from asyncloader._util import dtypes, trees
from asyncloader._util.cores import own_cores
from asyncloader._util.layout import Field
from asyncloader._util.rng import BATCH_TRANSFORM, COLLATE, READ, TRANSFORM
from asyncloader.collate import _stacking
from asyncloader.collate._pad import Pad
from asyncloader.datasets._combine import item_reader
from asyncloader.datasets._readers import Readers, is_async, unsafe_of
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
        self.readers = source.readers or Readers()
        self.names = SampleLabels(source.readers)
        functions, normalizers = list(options.batch_transform), list[Normalize]()
        while (
            functions and isinstance(last := functions[-1], Normalize) and type(last) is Normalize
        ):
            normalizers.insert(0, last)
            functions.pop()
        self._batch_functions = functions
        self.placement = placement.with_normalizers(normalizers)
        readers = self.readers
        self._by_samples = bool(
            options.transform
            or options.collate_fn is not None
            or not options.batched
            or not (readers.read_into or readers.get_batch)
        )
        # Our own readers are fastest a batch at a time, also when samples are wanted.
        own_reader = readers.read_into and not readers.unsafe and options.batched
        self._takes_lists = bool(  # whether the reader wants a list of ints, not an array
            self._by_samples and not own_reader and (readers.get_items or readers.get_item)
        )
        # From what the order drew to what the first step takes. get_batch may sort it in place.
        self.prepare: Callable[[Any], Any] = np.ndarray.copy
        if source.readers is None or self._takes_lists:
            self.prepare = np.ndarray.tolist if source.readers else list
        self._locks = source.locks() if options.num_workers in (None, 1) else []
        cores = own_cores()
        self.threads = options.num_workers or min(max(2, cores), _MAX_THREADS)
        self._fields: list[Field] = []
        self._small = False
        self.bundle = 1  # batches in a job
        if self.readers.read_into:
            self._fields, self._structure = trees.flatten(self.readers.schema)
            nbytes = sum(field.nbytes for field in self._fields) * source.order.typical_size
            self._small = self.readers.in_memory and nbytes <= _LOOP_BYTES
        only_ours = (
            readers.rowwise
            and source.order.runs_on == "inline"
            and not (self._by_samples or functions or placement.gpus or options.on_error)
            and not placement.host_is_bounded
            and "jax" not in placement.backends
        )
        if only_ours and options.in_order and options.prefetch is options.num_workers is None:
            converted = bool(normalizers) or placement.dtype is not None
            self.bundle = coalesce.bundle_size(nbytes, converted=converted)
            # Conversion keeps the consumer's core busy, and a reader on it only gets in the way.
            spare = converted and getattr(readers, "blocks", None) is None
            count = min(self.threads, max(1, cores - 1)) if spare else self.threads
            self._bundle_threads = 1 if self._small else count
        overlaps = self.bundle > 1 and cores > 1 and len(source.order) > 4 * self.bundle
        self._on_loop = options.num_workers == 0 or (
            only_ours and self._small and options.num_workers is None and not overlaps
        )

    def release(self) -> list[threading.Thread]:
        """Let go of files, workers and idle memory. Returns threads for joining."""
        return [*self.readers.release(), *self.placement.release()]

    def abandon(self) -> None:
        """The loader is gone."""
        self.placement.abandon()

    def first_runs_on(self, bundled: bool) -> ExecutorKind:
        """Where the order is drawn."""
        fused = bundled and self._bundle_threads == 1
        return self.runs_on("threads" if fused else self.source.order.runs_on)

    def runs_on(self, runs_on: ExecutorKind) -> ExecutorKind:
        return "loop" if self._on_loop and runs_on == "threads" else runs_on

    def prefetch(self, segments: Sequence[Segment]) -> int:
        """Enough jobs in flight to keep these segments busy."""
        if self.options.prefetch:
            return self.options.prefetch
        widths = [(s.runs_on, s.width or 1, s.steps[0].each) for s in segments]
        size, needed = self.source.order.typical_size, 1
        for runs_on, width, each in widths:
            if runs_on == "async":
                needed += 2 * math.ceil(width / size) if each else width
            elif runs_on in ("threads", "copy", "remote"):
                needed += width
        if self.placement.gpus:  # reads end in bursts, which then queue for the one bus
            needed += max((w for runs_on, w, _ in widths if runs_on == "threads"), default=0) // 2
        return needed + (needed == 2)

    def steps(self, calls: UserCalls, *, bundled: bool = False) -> list[Step]:
        readers, options = self.readers, self.options
        self.placement.refresh()
        if bundled:
            return self._bundled()
        if self._by_samples:
            steps = [*self._fetch_samples(calls)]
            for number, function in enumerate(options.transform):
                steps.append(self._call(calls, "fetch", function, (TRANSFORM, number), each=True))
            collate, placed = self._collate(calls)
            steps = self._mended(steps, calls) + collate
        elif readers.read_into and not (self._batch_functions or options.on_error):
            steps, placed = self._read_into_slabs(calls), True
        else:
            steps, placed = self._mended(self._fetch_batch(calls), calls), False
        for number, function in enumerate(self._batch_functions):
            steps.append(self._call(calls, "collate", function, (BATCH_TRANSFORM, number)))
        if not placed:
            steps.append(self._allocating(self._adopt))
        if any(isinstance(step, BufferReusingStep) for step in steps):
            first = Step("sampler", len, self.runs_on(self.source.order.runs_on), 1)
            steps = protected(first, steps, self.placement.scratch)
        return [*steps, transfer_step(self.placement)]

    def _mended(self, steps: list[Step], calls: UserCalls) -> list[Step]:
        """The steps that load samples, made to leave out bad ones if that is wanted."""
        if (skip := self.options.on_error) is None or not steps:
            return steps
        scratch = self.placement.scratch
        steps = [
            tolerant(copying(s, scratch) if isinstance(s, BufferReusingStep) else s) for s in steps
        ]
        mender = SkipHandler(skip, steps, calls, self.prepare, by_samples=self._by_samples)
        waits_for_loop = any(step.runs_on == "async" for step in steps)
        return [
            *steps,
            Step("fetch", mender, "threads" if waits_for_loop else self.runs_on("threads")),
        ]

    def _own(self, stage: StageName, run: Callable[[Job], None], width: int | None = None) -> Step:
        """A step of our own code, which any thread may run."""
        return Step(stage, run, self.runs_on("threads"), width)

    def _allocating(self, run: Callable[[Job], None], stage: StageName = "collate") -> Step:
        """A step that takes the batch's slabs before it changes anything."""
        bounded = self.placement.host_is_bounded
        return replace(self._own(stage, run, 1 if bounded else None), awaits_memory=bounded)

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
        step = self._user(calls, stage, function, stream, each, is_async(function), width)
        return step if each and self.options.batched else BufferReusingStep.of(step)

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
            default = _SAMPLE_CONCURRENCY if each else _BATCH_CONCURRENCY
            return Step(stage, run, "async", self.options.concurrency or default, each)
        return self._own(stage, (calls.each if each else calls.whole)(function, stream), width)

    def _read(
        self, calls: UserCalls, reader: Function, *, each: bool = False, lends: bool = False
    ) -> Step:
        width = self.options.num_workers or (
            1 if self.readers.unsafe else None if self._small else self.threads
        )
        step = self._user(calls, "fetch", reader, (READ, 0), each, self.readers.is_async, width)
        if not (each or self.readers.unsafe or self.readers.is_async or self.options.on_error):
            step = replace(step, run=blaming(step.run, item_reader(self.readers)))
        if step.runs_on != "threads" or not self._locks:
            return BufferReusingStep.of(step) if lends else step
        # Another loader may call the dataset as soon as its lock is free.
        run = (copying(step, self.placement.scratch) if lends else step).run

        def guarded(job: Job) -> None:
            with contextlib.ExitStack() as held:
                for lock in self._locks:
                    held.enter_context(lock)
                run(job)

        return replace(step, run=guarded)

    def _fetch_samples(self, calls: UserCalls) -> Iterator[Step]:
        """Steps that turn indices into a list of samples."""
        readers = self.readers
        if self.source.readers is None:
            return
        if not self._takes_lists:
            yield from self._fetch_batch(calls)
            yield Step("fetch", _unstack, "inline")
        elif readers.get_items and (self.options.batched or not readers.get_item):
            yield self._read(calls, readers.get_items)
            yield Step("fetch", check_samples, "inline")
        elif readers.get_item:
            keyed = not self.options.batched and self.options.sampler is not None
            reader = self._by_key if keyed else readers.get_item
            yield self._read(calls, reader, each=True, lends=not self.options.batched)

    def _by_key(self, key: Any) -> Any:
        assert self.readers.get_item is not None
        return self.source.dataset[key] if isinstance(key, list) else self.readers.get_item(key)

    def _fetch_batch(self, calls: UserCalls) -> list[Step]:
        """Steps that turn indices into a collated batch that user code may see."""
        readers = self.readers
        if readers.read_into is None:
            assert readers.get_batch is not None
            fetch = self._read(calls, readers.get_batch, lends=True)
            return [fetch, Step("fetch", check_batch, "inline")]
        read_into = readers.read_into

        def read(indices: Any) -> Any:
            rows, scratch = len(indices), self.placement.scratch
            arrays = [empty(scratch, field.batched(rows)) for field in self._fields]
            read_into(indices, self._structure.build(arrays))
            return self._structure.build(
                map(dtypes.to_tensor, arrays) if readers.tensors else arrays
            )

        return [self._read(calls, read)]

    def _read_into_slabs(self, calls: UserCalls) -> list[Step]:
        """The tuned path: each sample is written once, where it will be delivered from."""
        read_into, build = self.readers.read_into, self._structure.build
        assert read_into is not None
        blanks, routes = [None] * len(self._fields), dict[int, BatchPlan]()

        def reserve(job: Job) -> None:
            route = routes.get(job.size) or self._route(job.size, routes)
            job.value = (job.value, route.allocate(blanks))

        def read(work: Any) -> Any:
            indices, staged = work
            inputs = staged.plan.inputs(staged)
            read_into(indices, build(inputs))
            return inputs, staged

        def convert(job: Job) -> None:
            inputs, job.value = job.value
            job.value.plan.convert(inputs, job.value)

        return [
            self._allocating(reserve, "fetch"),
            self._read(calls, read),
            self._own("collate", convert),
        ]

    def _bundled(self) -> list[Step]:
        """Read several batches as they are stored, and finish each when it is taken."""
        read_into, converters = self.readers.read_into, dict[int, Callable[[Any], Any]]()
        assert read_into is not None

        def read(job: Job) -> None:
            scratch = self.placement.scratch
            arrays = [empty(scratch, field.batched(job.size)) for field in self._fields]
            read_into(job.value, self._structure.build(arrays))
            job.value = arrays
            coalesce.split(job)

        def convert(job: Job) -> None:
            if (finish := converters.get(job.size)) is None:
                finish = converters[job.size] = self._route(job.size, {}).finisher()
            job.value = finish(job.value)

        return [
            self._own("fetch", read, self._bundle_threads),
            Step("collate", convert, "delivery", 1, close=converters.clear),
        ]

    def _route(self, rows: int, routes: dict[int, BatchPlan]) -> BatchPlan:
        kind = "torch" if self.readers.tensors else "numpy"
        origins = tuple((field.batched(rows), kind) for field in self._fields)
        if len(routes) > 512:
            routes.clear()
        route = routes[rows] = self.placement.batch_plan(self._structure, origins)
        return route

    def _collate(self, calls: UserCalls) -> tuple[list[Step], bool]:
        """Steps that turn a list of samples into a batch, and whether they leave it staged."""
        function = self.options.collate_fn
        kind = BufferReusingStep if self.source.readers is None else Step
        steps: list[Step] = (
            [] if self.options.batched else [kind("collate", _only_sample, "inline")]
        )
        if function is not None and (type(function) is not Pad or not self.options.batched):
            return [*steps, self._call(calls, "collate", function, (COLLATE, 0))], False
        if steps:
            return steps, False
        columns = function._columns if isinstance(function, Pad) else _stacking.stack
        placement = self.placement

        def collate(job: Job) -> None:
            made = columns(job.value, lambda offset: self.names.in_job(job, offset))
            if self._batch_functions:
                job.value = _stacking.build(made, lambda field: empty(placement.scratch, field))
            else:
                job.value = placement.assemble(made)

        if self._batch_functions:
            return [self._own("collate", collate)], False
        return [self._allocating(collate)], True

    def _adopt(self, job: Job) -> None:
        job.value = self.placement.adopt(job.value, numbers=not self.options.batched)


def _only_sample(job: Job) -> None:
    (job.value,) = job.value


def _unstack(job: Job) -> None:
    job.value = _stacking.unstack(job.value, job.size, "The dataset")
