"""A worker's copy of the dataset and the functions, and the loading of one batch with them."""

import asyncio
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.job import STAGES, Job, StageName, Step
from asyncloader._order.base import BatchItems, Request
from asyncloader._placement.placement import Placement
from asyncloader._steps.builder import StepBuilder
from asyncloader._steps.options import Options
from asyncloader._steps.skip import BadSample
from asyncloader._steps.source import open_source
from asyncloader._steps.user_calls import UserCalls
from asyncloader._util.exceptions import add_note, summary, unlink
from asyncloader._util.rng import GLOBALS
from asyncloader._workers import pickling
from asyncloader.errors import UsageError, WorkerError
from asyncloader.memory import MemoryResource
from asyncloader.samplers._substitutes import Substitutes

# The integers of a gauge, through which the loader watches a task. OFFSET is -1 outside a
# per-sample step. The loader writes CANCELLED: the serial of an unwanted task.
STAGE, OFFSET, CANCELLED = range(3)
GAUGE = 3
IDLE, UNPICKLING = -1, -2  # what STAGE holds when it is no index into STAGES


class WorkerSpec(NamedTuple):
    dataset: Any  # None for a stream, whose samples come with each task
    options: Options
    substitutes: Substitutes | None


class Task(NamedTuple):
    epoch: int
    draw: BatchItems


class Result(NamedTuple):
    value: Any = None
    spans: Sequence[tuple[StageName, float, float]] = ()  # by the worker's `perf_counter`
    skipped: Sequence[BadSample] = ()
    mended: tuple[Any, Sequence[int]] | None = None  # indices and rows after skipping
    void: bool = False
    error: BaseException | None = None
    stage: StageName = "fetch"
    offset: int | None = None


class _WorkerContext(RunContext):
    """Steps read `stopped` before each sample, so that is also where progress is shown."""

    gauge: Any
    serial = 0
    job: Job | None = None

    @property
    def stopped(self) -> bool:
        self.gauge[OFFSET] = getattr(self.job and self.job.progress, "offset", -1)
        return bool(self.gauge[CANCELLED] == self.serial)

    @stopped.setter
    def stopped(self, _: bool) -> None:
        """Only the loader stops a task."""


class WorkerCore:
    """Assembles batches in `memory`, if given. One thread calls it."""

    def __init__(self, memory: MemoryResource | None = None) -> None:
        self._memory = memory
        self._context = _WorkerContext(Counters(), lambda *_: "", True)
        self._runner = asyncio.Runner()
        self._edition: int | None = None
        self._steps: list[Step] = []

    def answer(
        self,
        edition: int,
        spec: Callable[[], WorkerSpec],
        task: bytes,
        *,
        gauge: Any = None,
        serial: int = 1,
        keep_inside: Callable[[pickle.PickleBuffer], bool] | None = None,
    ) -> bytes:
        """The pickled `Result` of a packed task. `recipe` is called when the edition is new."""
        context = self._context
        context.gauge, context.serial = [0] * GAUGE if gauge is None else gauge, serial
        context.gauge[STAGE], context.gauge[OFFSET] = UNPICKLING, -1
        try:
            if edition != self._edition:
                self._edition, self._steps = None, []
                vars(self).pop("_stages", None)  # or two copies of the dataset would meet
                self._install(spec())
                self._edition = edition
            unpacked = pickling.unpack(task)
        except Exception as error:
            add_note(error, "asyncloader: raised while a worker unpickled what it was sent")
            result = Result(error=pickling.portable(error))
        else:
            context.gauge[STAGE] = STAGES.index("fetch")
            result = self._load(unpacked)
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
            context.job, context.gauge[STAGE] = None, IDLE

    def _install(self, spec: WorkerSpec) -> None:
        dataset, options, substitutes = spec
        placement = Placement()
        placement.host = self._memory or placement.host
        source = open_source(iter(()) if dataset is None else dataset, options)
        self._stages = StepBuilder(source, options, placement)
        self._calls = UserCalls(options.seed, 0, self._context, self._complete, substitutes)
        self._steps = self._stages.steps(self._calls)

    def _complete(self, function: Callable[[Job], Any], job: Job) -> None:
        self._runner.get_loop().run_until_complete(function(job))

    def _load(self, task: Task) -> Result:
        context, calls = self._context, self._calls
        calls.epoch, context.job = task.epoch, (job := Job(0))
        job.request, job.size = Request(task.draw, 0, 0), len(task.draw.items)
        spans: dict[StageName, tuple[StageName, float, float]] = {}
        stage: StageName = "fetch"
        began, failure = perf_counter(), None
        try:
            _seed_globals(calls.scope(job, (GLOBALS, 0)).generator())
            job.value = self._stages.prepare(task.draw.items)
            for step in self._steps:
                if step.stage == "collate" != stage:
                    stage, began = "collate", perf_counter()
                    context.gauge[STAGE] = STAGES.index(stage)
                if context.stopped:
                    raise UsageError("The loop that wanted this batch has ended.")
                if not job.void:
                    calls.perform(step, job)
                job.progress, spans[stage] = None, (stage, began, perf_counter())
        except BaseException as error:
            job.value, failure = None, pickling.portable(error)
        indices = job.request.batch.items if self._stages.source.readers else None
        return Result(
            job.value,
            list(spans.values()),
            [bad._replace(error=pickling.portable(bad.error)) for bad in job.skipped],
            (indices, job.request.rows) if job.request.rows else None,
            job.void,
            failure,
            stage,
            getattr(job.progress, "offset", None),
        )


def _seed_globals(generator: np.random.Generator) -> None:
    """Three seeds, since all three are Mersenne twisters and would otherwise draw in step."""
    for_python, for_numpy, for_torch = generator.integers(2**63, size=3).tolist()
    random.seed(for_python)
    np.random.seed(divmod(for_numpy, 2**32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(for_torch)
