"""What a pipeline's methods add to it, and the steps that do each operation."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CoroutineType
from typing import Any, Literal

from asyncloader._engine.job import Job, Step
from asyncloader._pipeline.items import describe, origin
from asyncloader._pipeline.processes import process_step
from asyncloader._pipeline.stats import Description
from asyncloader._pipeline.step_context import StepContext
from asyncloader._placement.batch_plan import HostBatch
from asyncloader._placement.placement import Placement
from asyncloader._placement.steps import collate_steps, receive, transfer_step
from asyncloader._steps.skip import dropping, tolerant
from asyncloader._steps.skip_policy import Skip, Skipped
from asyncloader._steps.user_calls import unawaited
from asyncloader._util.buffers import Contents, contents, unshared
from asyncloader._util.exceptions import summary
from asyncloader.datasets._readers import is_async
from asyncloader.transforms._bare_torchvision import watched


@dataclass(frozen=True)
class Call:
    """`map`, or `filter`."""

    function: Callable[[Any], Any]
    concurrency: int
    in_order: bool = True
    filters: bool = False
    skip: Skip | None = None
    executor: Literal["process", "fork"] | None = None

    def __str__(self) -> str:
        return f"{'filter' if self.filters else 'map'}({_name(self.function)})"

    def description(self) -> Description:
        if self.executor:
            return _description(self, "process")
        if is_async(self.function):
            return _description(self, "coroutine")
        hint = "" if self.filters else ', and pass executor="process" if it computes in Python'
        return _description(self, "thread", hint)

    def steps(self, context: StepContext) -> list[Step]:
        def record(job: Job[Any], error: BaseException) -> str:
            skipped = Skipped(context.epoch, origin(job.request[0]), None, summary(error))
            context.row.skipped.append(skipped)
            return f"{describe(job.request[0])} of the pipeline's source"

        if self.executor:
            step = process_step(self.function, self.skip, context, in_order=self.in_order)
        else:
            step = context.seeded(self._local_step())
            step = tolerant(step) if self.skip else step
        return [step] if self.skip is None else [step, dropping(self.skip, record)]

    def _local_step(self) -> Step:
        function, filters = watched(self.function), self.filters

        def outcome(job: Job[Any], item: Any, given: Contents | None, result: list[Any]) -> Any:
            if type(result[0]) is CoroutineType and not is_async(function):
                raise unawaited(function, result)
            if filters and not result[0]:
                job.dropped, job.size = True, 0
                return None
            return item if filters else unshared(result, given)

        def run(job: Job[Any]) -> Any:
            item = receive(job)
            return outcome(job, item, None if filters else contents(item), [function(item)])

        async def run_async(job: Job[Any]) -> Any:
            item = receive(job)
            return outcome(job, item, None if filters else contents(item), [await function(item)])

        if is_async(function):
            return Step("fetch", run_async, "async", self.concurrency)
        return Step("fetch", run, "threads", self.concurrency)


@dataclass(frozen=True)
class FlatMap:
    """Its steps are those of a `Flattener`."""

    function: Callable[[Any], Any]
    concurrency: int

    def __str__(self) -> str:
        return f"flat_map({_name(self.function)})"

    @property
    def is_async(self) -> bool:
        return is_async(self.function) or inspect.isasyncgenfunction(self.function)

    def description(self) -> Description:
        return _description(self, "coroutine" if self.is_async else "thread")


@dataclass(frozen=True)
class Batch:
    size: int
    max_delay: float | None
    drop_last: bool
    collate_fn: Any
    placement: Placement  # that of a `to` right after it, so that each item is written once

    def __str__(self) -> str:
        return f"batch({self.size})"

    def description(self) -> Description:
        return Description("batch", 1, "", "collating is slowest: give it fewer or smaller fields")

    def steps(self, context: StepContext) -> list[Step]:
        self.placement.refresh()
        collate, transfer = collate_steps(self.placement, self.collate_fn, 1, _item_of_batch)
        return [context.seeded(collate), transfer]


@dataclass(frozen=True)
class To:
    placement: Placement

    def __str__(self) -> str:
        return "to(...)"

    def description(self) -> Description:
        return Description("to", 1, "", "the copy is slowest: put it right after batch")

    def steps(self, context: StepContext) -> list[Step]:
        def adopt(job: Job[Any]) -> HostBatch:
            return self.placement.adopt(receive(job), numbers=True)

        self.placement.refresh()
        return [Step("collate", adopt, "threads", 1), transfer_step(self.placement)]


Operation = Call | FlatMap | Batch | To


def is_unordered(operation: Operation) -> bool:
    return isinstance(operation, Call) and not operation.in_order


def is_timed(operation: Operation) -> bool:
    return isinstance(operation, Batch) and operation.max_delay is not None


def batch_sizes(operations: Iterable[Operation]) -> list[int]:
    return [op.size for op in operations if isinstance(op, Batch)]


def _name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return repr(str(getattr(function, "__name__", type(function).__name__)))[1:-1]


def _description(operation: Call | FlatMap, worker: str, hint: str = "") -> Description:
    width = operation.concurrency
    plural = "" if width == 1 else "es" if worker == "process" else "s"
    advice = f"raise its concurrency (now {width}){hint}"
    return Description(_name(operation.function), width, f"{width} {worker}{plural}", advice)


def _item_of_batch(job: Job[Any], offset: int) -> str:
    return describe(job.request[offset]) if len(job.request) == job.size else f"entry {offset}"
