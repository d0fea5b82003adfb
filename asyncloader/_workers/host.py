"""A worker's copy of the dataset and the functions, and the loading of one batch with them."""

import asyncio
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from asyncloader._calls import Calls
from asyncloader._engine.counters import Counters
from asyncloader._engine.flow import Flow
from asyncloader._engine.job import STAGES, Job, Stage, Step
from asyncloader._errors import UsageError, WorkerError, add_note, summary, unlink
from asyncloader._mending import Bad
from asyncloader._options import Options
from asyncloader._order.base import Draw, Request
from asyncloader._placement.placement import Placement
from asyncloader._random import GLOBALS
from asyncloader._source import open_source
from asyncloader._stages import Stages
from asyncloader._workers import wire
from asyncloader.memory import MemoryResource
from asyncloader.samplers._substitutes import Substitutes

# The integers of a gauge, through which the loader watches a task. OFFSET is -1 outside a
# per-sample step. The loader writes CANCELLED: the serial of an unwanted task.
STAGE, OFFSET, CANCELLED = range(3)
GAUGE = 3
IDLE, UNPICKLING = -1, -2  # what STAGE holds when it is no index into STAGES


class Recipe(NamedTuple):
    dataset: Any  # None for a stream, whose samples come with each task
    options: Options
    substitutes: Substitutes | None


class Task(NamedTuple):
    epoch: int
    draw: Draw


class Result(NamedTuple):
    value: Any = None
    spans: Sequence[tuple[Stage, float, float]] = ()  # by the worker's `perf_counter`
    skipped: Sequence[Bad] = ()
    mended: tuple[Any, Sequence[int]] | None = None  # indices and rows after skipping
    void: bool = False
    error: BaseException | None = None
    stage: Stage = "fetch"
    offset: int | None = None


class _Watched(Flow):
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


class Host:
    """Assembles batches in `memory`, if given. One thread calls it."""

    def __init__(self, memory: MemoryResource | None = None) -> None:
        self._memory = memory
        self._flow = _Watched(Counters(), lambda *_: "", True)
        self._runner = asyncio.Runner()
        self._edition: int | None = None
        self._steps: list[Step] = []

    def answer(
        self,
        edition: int,
        recipe: Callable[[], Recipe],
        task: bytes,
        *,
        gauge: Any = None,
        serial: int = 1,
        keep_inside: Callable[[pickle.PickleBuffer], bool] | None = None,
    ) -> bytes:
        """The pickled `Result` of a packed task. `recipe` is called when the edition is new."""
        flow = self._flow
        flow.gauge, flow.serial = [0] * GAUGE if gauge is None else gauge, serial
        flow.gauge[STAGE], flow.gauge[OFFSET] = UNPICKLING, -1
        try:
            if edition != self._edition:
                self._edition, self._steps = None, []
                vars(self).pop("_stages", None)  # or two copies of the dataset would meet
                self._install(recipe())
                self._edition = edition
            unpacked = wire.unpack(task)
        except Exception as error:
            add_note(error, "asyncloader: raised while a worker unpickled what it was sent")
            result = Result(error=wire.portable(error))
        else:
            flow.gauge[STAGE] = STAGES.index("fetch")
            result = self._load(unpacked)
        try:
            return wire.reply(result, keep_inside)
        except Exception as error:
            refusal = WorkerError(
                f"This batch cannot be pickled, so it cannot leave its worker ({summary(error)}). "
                'Return arrays, tensors and plain values, or pass executor="thread".'
            )
            return wire.reply(result._replace(value=None, error=refusal, stage="collate"))
        finally:
            for bad in flow.job.skipped if flow.job else ():
                unlink(bad.error)
            if result.error is not None:
                unlink(result.error)
            flow.job, flow.gauge[STAGE] = None, IDLE

    def _install(self, recipe: Recipe) -> None:
        dataset, options, substitutes = recipe
        placement = Placement()
        placement.host = self._memory or placement.host
        source = open_source(iter(()) if dataset is None else dataset, options)
        self._stages = Stages(source, options, placement)
        self._calls = Calls(options.seed, 0, self._flow, self._complete, substitutes)
        self._steps = self._stages.steps(self._calls)

    def _complete(self, function: Callable[[Job], Any], job: Job) -> None:
        self._runner.get_loop().run_until_complete(function(job))

    def _load(self, task: Task) -> Result:
        flow, calls = self._flow, self._calls
        calls.epoch, flow.job = task.epoch, (job := Job(0))
        job.request, job.size = Request(task.draw, 0, 0), len(task.draw.items)
        spans: dict[Stage, tuple[Stage, float, float]] = {}
        stage: Stage = "fetch"
        began, failure = perf_counter(), None
        try:
            _seed_globals(calls.scope(job, (GLOBALS, 0)).generator())
            job.value = self._stages.prepare(task.draw.items)
            for step in self._steps:
                if step.stage == "collate" != stage:
                    stage, began = "collate", perf_counter()
                    flow.gauge[STAGE] = STAGES.index(stage)
                if flow.stopped:
                    raise UsageError("The loop that wanted this batch has ended.")
                if not job.void:
                    calls.perform(step, job)
                job.progress, spans[stage] = None, (stage, began, perf_counter())
        except BaseException as error:
            job.value, failure = None, wire.portable(error)
        indices = job.request.draw.items if self._stages.source.access else None
        return Result(
            job.value,
            list(spans.values()),
            [bad._replace(error=wire.portable(bad.error)) for bad in job.skipped],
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
