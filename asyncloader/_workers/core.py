"""A worker's copy of the dataset and the functions, and the loading of one batch with them."""

import asyncio
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters, SegmentCounter, Span
from asyncloader._engine.job import STAGES, Job, StageName, Step
from asyncloader._engine.plan import Segment
from asyncloader._engine.run_steps import run_steps
from asyncloader._order.base import BatchItems, Request
from asyncloader._placement.placement import Placement
from asyncloader._steps.builder import StepBuilder
from asyncloader._steps.options import Options
from asyncloader._steps.skip import BadSample
from asyncloader._steps.source import open_source
from asyncloader._steps.user_calls import UserCalls
from asyncloader._util.exceptions import add_note, summary, unlink
from asyncloader._util.rng import GLOBALS, RngScope
from asyncloader._workers import pickling
from asyncloader.datasets._streams.operations import Chunk, LeftOut, Operations, apply
from asyncloader.errors import WorkerError
from asyncloader.memory import MemoryResource
from asyncloader.samplers._substitutes import Substitutes

# The loader watches a task through a few shared integers, its status. OFFSET is -1 outside a
# per-sample step. The loader writes CANCELLED: the serial number of a task that it no longer wants.
STAGE, OFFSET, CANCELLED = range(3)
STATUS_SIZE = 3
IDLE, UNPICKLING = -1, -2  # what STAGE holds when it is no index into STAGES


class WorkerSpec(NamedTuple):
    dataset: Any  # None for a stream, whose samples come with each task
    options: Options
    substitutes: Substitutes | None
    operations: Sequence[Operations] = ()  # of a stream of partitions and those that it wraps


class Task(NamedTuple):
    epoch: int
    batch: BatchItems
    operations: int | None = None  # which of the spec's to apply to `batch.items`, a `Chunk`


class Result(NamedTuple):
    value: Any = None
    spans: Sequence[tuple[StageName, float, float]] = ()  # by the worker's `perf_counter`
    skipped: Sequence[BadSample] = ()
    kept: tuple[Any, Sequence[int]] | None = None  # indices and rows after skipping
    dropped: bool = False
    error: BaseException | None = None
    stage: StageName = "fetch"
    offset: int | None = None


class _WorkerContext(RunContext):
    """Steps read `stopped` before each sample, so that is also where the status is updated."""

    def __init__(self) -> None:
        super().__init__(Counters(), lambda *_: "")
        self.status: Any = None
        self.serial = 0
        self.job: Job[Any] | None = None
        self.stage_numbers: list[int] = []  # for each step
        self._runner = asyncio.Runner()

    @property
    def stopped(self) -> bool:
        if job := self.job:
            offset = job.progress().offset
            self.status[OFFSET] = -1 if offset is None else offset
            self.status[STAGE] = self.stage_numbers[job.at]
        return bool(self.status[CANCELLED] == self.serial)

    @stopped.setter
    def stopped(self, _: bool) -> None:
        """Only the loader stops a task."""

    def wait_for(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._runner.get_loop().run_until_complete(work())


class WorkerCore:
    """Assembles batches in `memory`, if given. One thread calls it."""

    def __init__(self, memory: MemoryResource | None = None) -> None:
        self._memory = memory
        self._context = _WorkerContext()
        self._spec_number: int | None = None
        self._steps: list[Step] = []

    def answer(
        self,
        spec_number: int,
        spec: Callable[[], WorkerSpec],
        task: bytes,
        *,
        status: Any = None,
        serial: int = 1,
        keep_inside: Callable[[pickle.PickleBuffer], bool] | None = None,
    ) -> bytes:
        """The pickled `Result` of a packed task. `spec` is called when its number is new."""
        context = self._context
        context.status, context.serial = [0] * STATUS_SIZE if status is None else status, serial
        context.status[STAGE], context.status[OFFSET] = UNPICKLING, -1
        try:
            if spec_number != self._spec_number:
                self._spec_number, self._steps = None, []
                for name in ("_builder", "_counter"):  # or two copies of the dataset would meet
                    vars(self).pop(name, None)
                self._install(spec())
                self._spec_number = spec_number
            unpacked = pickling.unpack(task)
        except Exception as error:
            add_note(error, "asyncloader: raised while a worker unpickled what it was sent")
            result = Result(error=pickling.portable(error))
        else:
            context.status[STAGE] = STAGES.index("fetch")
            result = self._load(unpacked) if unpacked.operations is None else self._apply(unpacked)
        try:
            return pickling.reply(result, keep_inside)
        except Exception as error:
            refusal = WorkerError(
                f"This batch cannot be pickled, so it cannot leave its worker ({summary(error)}). "
                'Return arrays, tensors and plain values, or pass executor="thread".'
            )
            return pickling.reply(result._replace(value=None, error=refusal, stage="collate"))
        finally:
            for bad in context.job.skipped if context.job else ():
                unlink(bad.error)
            if result.error is not None:
                unlink(result.error)
            context.job, context.status[STAGE] = None, IDLE

    def _install(self, spec: WorkerSpec) -> None:
        dataset, options, substitutes, self._operations = spec
        placement = Placement()
        placement.decodes = False
        placement.host = self._memory or placement.host
        source = open_source(iter(()) if dataset is None else dataset, options)
        self._builder = StepBuilder(source, options, placement)
        self._calls = UserCalls(options.seed, 0, self._context, substitutes)
        *steps, transfer = self._builder.steps(self._calls)
        self._steps = [*steps, replace(transfer, stage="collate")]  # the loader does the transfer
        self._context.stage_numbers = [STAGES.index(step.stage) for step in self._steps]
        self._counter = SegmentCounter(
            self._context.counters, Segment((*self._steps,), "inline", 1)
        )

    def _apply(self, task: Task) -> Result:
        assert task.operations is not None
        chunk: Chunk = task.batch.items
        _seed_globals(RngScope(chunk.seed, chunk.epoch, (GLOBALS, 0), chunk.first).generator())
        try:
            rows = apply(self._operations[task.operations], chunk, self._context)
        except BaseException as error:
            return Result(error=pickling.portable(error))
        for row in rows:
            if type(row) is LeftOut and row.error is not None:
                row.error = pickling.portable(row.error)
        return Result(rows)

    def _load(self, task: Task) -> Result:
        context, builder, items = self._context, self._builder, task.batch.items
        job = Job(0, builder.prepare(items), Request(task.batch, 0, 0), len(items))
        self._calls.epoch, context.job, failure = task.epoch, job, None
        spans = context.counters.spans = deque[Span]()
        try:
            _seed_globals(self._calls.scope(job, (GLOBALS, 0)).generator())
            run_steps(self._steps, job, context, self._counter)
        except BaseException as error:
            failure = pickling.portable(error)
        indices = job.request.batch.items if builder.source.readers else None
        through = job.at == len(self._steps)
        return Result(
            job.value if through else None,
            [
                (stage, own[0].began, own[-1].ended)
                for stage in STAGES
                if (own := [span for span in spans if span.name == stage])
            ],
            [bad._replace(error=pickling.portable(bad.error)) for bad in job.skipped],
            (indices, job.request.rows) if job.request.rows else None,
            job.dropped,
            failure,
            "collate" if through else self._steps[job.at].stage,
            job.progress().offset,
        )


def _seed_globals(generator: np.random.Generator) -> None:
    """Three seeds, since all three are Mersenne twisters and would otherwise draw in step."""
    for_python, for_numpy, for_torch = generator.integers(2**63, size=3).tolist()
    random.seed(for_python)
    np.random.seed(divmod(for_numpy, 2**32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(for_torch)
