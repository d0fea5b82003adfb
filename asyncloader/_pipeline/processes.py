"""A `map` whose function runs in the loader's worker processes."""

import inspect
from collections.abc import Callable
from typing import Any

from asyncloader._engine.job import Job, Step
from asyncloader._loader.loader import DataLoader
from asyncloader._order.base import BatchItems
from asyncloader._pipeline.items import rng_position
from asyncloader._pipeline.step_context import StepContext
from asyncloader._placement.steps import receive
from asyncloader._steps.options import Options, checked_options
from asyncloader._steps.skip import mark
from asyncloader._steps.skip_policy import Skip
from asyncloader._workers.core import Task, WorkerSpec
from asyncloader._workers.pool import DEPTH
from asyncloader._workers.steps import worker_options


def process_step(
    function: Callable[[Any], Any], skip: Skip | None, step: StepContext, *, in_order: bool
) -> Step:
    """To a worker, each item is the sample of a loader that has this transform and no batches."""
    pool, context = step.pool, step.run
    assert pool is not None
    opened = pool.opener(WorkerSpec(None, _options(function, skip, step.seed), None), context)

    def run(job: Job[Any]) -> Any:
        if (exchange := opened()) is None:
            return None
        task = Task(step.epoch, BatchItems([receive(job)], rng_position(job.request[0]), 1, 0))
        result = exchange(task, job, context).result
        step.row.busy += sum(ended - began for _, began, ended in result.spans)
        if result.error is not None:
            raise result.error
        return mark(result.skipped[0].error) if result.skipped else result.value  # type: ignore[arg-type]

    # A second task for each worker could wait behind a slow one, or overtake a single worker's.
    width = pool.count * (DEPTH if in_order and pool.count > 1 else 1)
    return Step("fetch", run, "remote", width, timed_elsewhere=True)


def _options(function: Callable[[Any], Any], skip: Skip | None, seed: int) -> Options:
    parameters = inspect.signature(DataLoader).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    given = defaults | {"batch_size": None, "transform": function, "on_error": skip, "seed": seed}
    return worker_options(checked_options(given, {}), ())
