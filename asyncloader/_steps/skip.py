"""The steps of `Skip`: a failure becomes a mark in the batch, and one later step mends the batch.

So a batch without a bad sample goes its usual way. Whether the limit is passed is decided at
delivery, in the order of the batches, where timing cannot change it.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from asyncloader._engine.job import Job, Step
from asyncloader._order.base import BatchItems
from asyncloader._steps.skip_policy import Skip, is_skippable
from asyncloader._steps.user_calls import UserCalls
from asyncloader._util.exceptions import unlink
from asyncloader._util.rng import SUBSTITUTE
from asyncloader.errors import DataError


class BadSample(NamedTuple):
    """What `Job.skipped` lists."""

    offset: int  # in the batch as it was drawn
    sample: int  # its index, or its position in a stream
    error: BaseException


class _Failed:
    """Stands in for a sample, or for a whole batch."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error = error


def marking(function: Callable[[Any], Any], *, awaited: bool) -> Callable[[Any], Any]:
    """A function of one sample that returns a mark instead of raising, and passes marks on."""

    def call(sample: Any) -> Any:
        try:
            return sample if type(sample) is _Failed else function(sample)
        except Exception as error:
            return _mark(error)

    async def call_async(sample: Any) -> Any:
        try:
            return sample if type(sample) is _Failed else await function(sample)
        except Exception as error:
            return _mark(error)

    call.__qualname__ = getattr(function, "__qualname__", type(function).__name__)
    return call_async if awaited else call


def _mark(error: Exception) -> _Failed:
    if not is_skippable(error):
        raise error
    return _Failed(error)


def tolerant(step: Step) -> Step:
    """The same step, which marks a batch that it fails on. The mender's calls keep to its width."""
    width = 1 if step.runs_on == "loop" else step.width
    turns = threading.Semaphore(width) if width else contextlib.nullcontext()
    async_turns = asyncio.Semaphore(width or 1)

    def run(job: Job) -> None:
        if type(job.value) is not _Failed:
            try:
                with turns:
                    step.run(job)
            except Exception as error:
                job.value = _mark(error)

    async def run_async(job: Job, *offset: int) -> None:
        if type(job.value) is not _Failed:
            try:
                async with async_turns:
                    await step.run(job, *offset)
            except Exception as error:
                job.value = _mark(error)

    return replace(step, run=run_async if step.runs_on == "async" else run)


class SkipHandler:
    """Follows the tolerant `steps`, which leave a list of samples or else a collated batch."""

    def __init__(
        self,
        skip: Skip,
        steps: Sequence[Step],
        calls: UserCalls,
        prepare: Callable[[Any], Any],
        *,
        by_samples: bool,
    ) -> None:
        self._skip = skip
        self._steps = steps
        self._calls = calls
        self._prepare = prepare
        self._by_samples = by_samples

    def __call__(self, job: Job) -> None:
        whole = type(job.value) is _Failed
        if not (whole or (self._by_samples and _Failed in map(type, job.value))):
            return
        draw: BatchItems = job.request.batch
        indexed = isinstance(draw.items, np.ndarray)
        items = draw.items.copy()
        samples, job.value, job.skipped = job.value, None, []
        if whole:  # it is met again below, at its own sample
            unlink(samples.error)
        results: dict[int, Any] = {}
        for offset in range(job.size):
            result = self._load_one(job, items, offset) if whole else samples[offset]
            result = self._settle(job, items, offset, result)
            if self._calls.context.stopped or len(job.skipped) > self._skip.max_errors:
                job.void = True  # it is not delivered, or it raises
                return
            if type(result) is not _Failed:
                results[offset] = result
        if self._skip.replace and not indexed:
            results = self._repeat_neighbours(job, results)
        rows = sorted(results)
        job.size, job.void = len(rows), not rows
        draw = draw._replace(items=items[rows]) if indexed else draw
        job.request = job.request._replace(batch=draw, rows=rows)
        if self._by_samples:
            job.value = [results[row] for row in rows]
        elif rows:
            job.value = self._load(job, draw)
            if type(job.value) is _Failed:
                raise job.value.error  # no single sample is to blame

    def _settle(self, job: Job, items: Any, offset: int, result: Any) -> Any:
        """List a failure, and try other indices in its place if that is wanted."""
        scope = self._calls.scope(job, (SUBSTITUTE, 0))
        scope.offset = offset
        indexed = isinstance(items, np.ndarray)
        while type(result) is _Failed and not self._calls.context.stopped:
            sample = items[offset].tolist() if indexed else scope.position + offset * scope.stride
            job.skipped = [*job.skipped, BadSample(offset, sample, result.error)]
            if not (self._skip.replace and indexed) or len(job.skipped) > self._skip.max_errors:
                break
            assert self._calls.substitutes is not None
            items[offset] = self._calls.substitutes(sample, scope.generator())
            result = self._load_one(job, items, offset)
        return result

    def _repeat_neighbours(self, job: Job, good: dict[int, Any]) -> dict[int, Any]:
        """A stream has no other sample to give but those of the same batch."""
        if not good:
            raise DataError(
                "Every sample of this batch is bad, and in a stream Skip(replace=True) can only "
                "repeat a good one of the same batch. Raise batch_size, or filter the stream."
            ) from job.skipped[0].error
        generator, rows = self._calls.scope(job, (SUBSTITUTE, 0)).generator(), list(good)
        return good | {bad.offset: good[rows[generator.integers(len(rows))]] for bad in job.skipped}

    def _load_one(self, job: Job, items: Any, offset: int) -> Any:
        draw: BatchItems = job.request.batch
        position = draw.position + offset * draw.stride
        value = self._load(job, draw._replace(items=items[offset : offset + 1], position=position))
        return value[0] if self._by_samples and type(value) is not _Failed else value

    def _load(self, job: Job, draw: BatchItems) -> Any:
        part = Job(job.number)
        part.request, part.size = job.request._replace(batch=draw), len(draw.items)
        part.value = self._prepare(draw.items)
        for step in self._steps:
            if self._calls.context.stopped:
                break
            self._calls.perform(step, part)
        return part.value
