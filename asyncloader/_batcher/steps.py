"""The steps that take a batch of requests through the model."""

import asyncio
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from asyncloader._batcher.batch import Batch
from asyncloader._batcher.model_calls import ModelCalls
from asyncloader._engine.job import Job, Step
from asyncloader._engine.plan import Segment, plan
from asyncloader._placement.placement import Placement
from asyncloader._placement.steps import collate_steps
from asyncloader.datasets._readers import is_async

_SMALL = 1 << 16  # bytes: up to here, leasing a slab costs more than the memory that it saves


def model_plan(
    model: Callable[[Any], Any], collate_fn: Any, placement: Placement, concurrency: int
) -> list[Segment]:
    """The model is the last step."""

    def filled(size: int) -> int:
        return size + -size % placement.row_multiple

    def fill(job: Job[list[Any]]) -> list[Any]:
        """Repeat the last request until a JAX sharding can split the rows."""
        return job.value + job.value[-1:] * (filled(job.size) - job.size)

    steps = collate_steps(placement, collate_fn, concurrency, _name)
    if collate_fn is not None:
        steps[0] = _timed(steps[0])
    if placement.row_multiple > 1:
        steps.insert(0, Step("collate", fill, "inline"))
    if collate_fn is None and not placement.has_options:
        steps = [_with_shortcut(*steps)]
    calls = ModelCalls(model, filled)
    if is_async(model) or any(map(inspect.isasyncgenfunction, (model, type(model).__call__))):
        return plan([*steps, Step("transfer", calls.call_async, "async", concurrency)], concurrency)
    return plan([*steps, Step("transfer", calls.call, "threads", concurrency)], concurrency)


def _timed(collate: Step) -> Step:
    """The same step, under `batch_timeout`."""

    def run(job: Job[Any]) -> Any:
        batch: Batch = job.request
        batch.began = perf_counter()
        try:
            return collate.run(job)
        finally:
            batch.began = math.inf

    async def run_async(job: Job[Any]) -> Any:
        batch: Batch = job.request
        batch.began = perf_counter()
        try:
            async with asyncio.timeout(None) as batch.scope:
                return await collate.run(job)
        finally:
            batch.began, batch.scope = math.inf, None

    return replace(collate, run=run_async if collate.runs_on == "async" else run)


def _with_shortcut(collate: Step, transfer: Step) -> Step:
    """Both steps as one, in which NumPy alone stacks small arrays. Their signatures are equal."""

    def run(job: Job[Any]) -> Any:
        first = job.value[0]
        plain = type(first) is np.ndarray and first.dtype.kind in "biufc" and first.dtype.isnative
        if plain and first.nbytes * job.size <= _SMALL:
            return np.array(job.value)
        job.value = collate.run(job)
        return transfer.run(job)

    return replace(collate, run=run)


def _name(job: Job[Any], offset: int) -> str:
    return "the request" if job.size == 1 else f"request {offset} of the batch"
