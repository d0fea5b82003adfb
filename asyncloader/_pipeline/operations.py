"""What a pipeline's methods add to it, and the steps that do each operation."""

from collections.abc import Callable
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

from asyncloader._engine.job import Job, Step
from asyncloader._placement.batch_plan import HostBatch
from asyncloader._placement.placement import Placement
from asyncloader._placement.steps import collate_steps, receive, transfer_step
from asyncloader._steps.skip import dropping
from asyncloader._steps.skip_policy import Skip
from asyncloader._steps.user_calls import unawaited
from asyncloader._util.buffers import Contents, contents, unshared
from asyncloader.datasets._readers import is_async
from asyncloader.transforms._bare_torchvision import watched


@dataclass(frozen=True)
class Call:
    """`map`, or `filter`."""

    function: Callable[[Any], Any]
    concurrency: int
    in_order: bool
    filters: bool
    skip: Skip | None

    def __str__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{'filter' if self.filters else 'map'}({repr(name)[1:-1]})"

    def steps(self) -> list[Step]:
        function, filters = watched(self.function), self.filters

        def outcome(job: Job[Any], item: Any, given: Contents | None, result: list[Any]) -> Any:
            if type(result[0]) is CoroutineType and not is_async(function):
                raise unawaited(function, result)
            job.dropped = filters and not result[0]
            return None if job.dropped else item if filters else unshared(result, given)

        def run(job: Job[Any]) -> Any:
            item = receive(job)
            return outcome(job, item, None if filters else contents(item), [function(item)])

        async def run_async(job: Job[Any]) -> Any:
            item = receive(job)
            return outcome(job, item, None if filters else contents(item), [await function(item)])

        if is_async(function):
            step = Step("fetch", run_async, "async", self.concurrency)
        else:
            step = Step("fetch", run, "threads", self.concurrency)
        if self.skip is None:
            return [step]
        return dropping(step, self.skip, lambda job: f"{_item(job, 0)} of the pipeline's source")


@dataclass(frozen=True)
class Batch:
    size: int
    max_delay: float | None
    drop_last: bool
    collate_fn: Any
    placement: Placement  # that of a `to` right after it, so that each item is written once

    def __str__(self) -> str:
        return f"batch({self.size})"

    def steps(self) -> list[Step]:
        self.placement.refresh()
        return collate_steps(self.placement, self.collate_fn, 1, _item_of_batch)


@dataclass(frozen=True)
class To:
    placement: Placement

    def __str__(self) -> str:
        return "to(...)"

    def steps(self) -> list[Step]:
        def adopt(job: Job[Any]) -> HostBatch:
            return self.placement.adopt(receive(job), numbers=True)

        self.placement.refresh()
        return [Step("collate", adopt, "threads", 1), transfer_step(self.placement)]


Operation = Call | Batch | To


def _item(job: Job[Any], offset: int) -> str:
    return f"item {job.request[offset]}"


def _item_of_batch(job: Job[Any], offset: int) -> str:
    return _item(job, offset) if len(job.request) == job.size else f"entry {offset}"
