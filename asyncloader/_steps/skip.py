"""What `Skip` does, for the loader and the pipeline.

A failure leaves a mark in the sample's place, and one later step removes or replaces the marks. So
a batch without a bad sample goes its usual way. The limit is checked in the order of the batches,
where timing cannot change the outcome.
"""

import asyncio
import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from asyncloader._engine.job import Job, Step
from asyncloader._engine.run_steps import run_steps
from asyncloader._order.base import BatchItems
from asyncloader._steps.labels import SampleLabels, key_at
from asyncloader._steps.skip_policy import Skip, Skipped
from asyncloader._steps.user_calls import UserCalls
from asyncloader._util.exceptions import add_note, is_machine_fault, raisable, summary, unlink
from asyncloader._util.rng import SUBSTITUTE
from asyncloader._util.skipping import skipping, skipping_if
from asyncloader.errors import DataError, OptionTypeError

LISTED = 10_000  # the latest skipped samples that `stats` keeps


class BadSample(NamedTuple):
    """What `Job.skipped` lists."""

    offset: int  # in the batch as it was drawn, or -1 if the order left it out before that
    sample: int  # its index, or its position in a stream
    error: BaseException
    line: tuple[str, int] | None = None  # its file and line, which then name it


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
            return mark(error)

    async def call_async(sample: Any) -> Any:
        try:
            return sample if type(sample) is _Failed else await function(sample)
        except Exception as error:
            return mark(error)

    call.__qualname__ = getattr(function, "__qualname__", type(function).__name__)
    return call_async if awaited else call


def mark(error: Exception) -> _Failed:
    """What stands in for a sample that failed. Raises an error that no sample is to blame for."""
    if isinstance(error, OptionTypeError) or is_machine_fault(error):
        raise error
    return _Failed(error)


def check_skippable(skip: Skip | None, error: BaseException, count: int) -> None:
    """Raise the error of a row that an order has met, unless it may be its `count`th skip."""
    if skip is None or not isinstance(error, Exception):
        raise error
    mark(error)
    if count > skip.max_errors:
        raise _one_too_many(skip, error)


def tolerant(step: Step) -> Step:
    """The same step, which marks a job that it fails on.

    `SkipHandler` runs the step too, from another thread, so here it keeps to its width by itself.
    """
    width = 1 if step.runs_on == "loop" else step.width
    limit = threading.Semaphore(width) if width else contextlib.nullcontext()
    async_limit = asyncio.Semaphore(width or 1)

    def run(job: Job[Any]) -> Any:
        try:
            with limit, skipping_if(True):
                return job.value if type(job.value) is _Failed else step.run(job)
        except Exception as error:
            return mark(error)

    async def run_async(job: Job[Any], *offset: int) -> Any:
        try:
            async with async_limit:
                skipping.set(True)
                return job.value if type(job.value) is _Failed else await step.run(job, *offset)
        except Exception as error:
            job.value = mark(error)  # the result of a step on each sample would be ignored
            return job.value

    return replace(step, run=run_async if step.runs_on == "async" else run)


def dropping(skip: Skip, record: Callable[[Job[Any], BaseException], str]) -> Step:
    """A pipeline's step that drops and logs the items that the step before it has marked.

    `record` is told of each, and returns its name.
    """
    count = 0

    def drop(job: Job[Any]) -> Any:
        nonlocal count
        if type(job.value) is not _Failed:
            return job.value
        failed, job.value, job.dropped, job.size = job.value, None, True, 0
        if (count := count + 1) > skip.max_errors:
            raise _one_too_many(skip, failed.error)
        _log(record(job, failed.error), failed.error)
        unlink(failed.error)
        return None

    return Step("fetch", drop, "inline", 1)


class SkipHandler:
    """Removes or replaces the samples that failed to load.

    It is the step after the tolerant `steps`, whose result is a list of samples if `by_samples`,
    and otherwise a collated batch.
    """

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

    def __call__(self, job: Job[Any]) -> Any:
        whole = type(job.value) is _Failed
        if not (whole or (self._by_samples and _Failed in map(type, job.value))):
            return job.value
        batch: BatchItems = job.request.batch
        indexed = isinstance(batch.items, np.ndarray)
        items = batch.items.copy()
        samples, job.value = job.value, None
        if whole:  # it is met again below, at its own sample
            unlink(samples.error)
        results: dict[int, Any] = {}
        for offset in range(job.size):
            result = self._load_one(job, items, offset) if whole else samples[offset]
            result = self._list_and_replace(job, items, offset, result)
            if not self._calls.context.wanted(job) or len(job.skipped) > self._skip.max_errors:
                job.dropped = True  # it is not delivered, or it raises
                return None
            if type(result) is not _Failed:
                results[offset] = result
        if self._skip.replace and not _has_substitutes(items):
            results = self._repeat_neighbours(job, results)
        rows = sorted(results)
        job.size, job.dropped = len(rows), not rows
        batch = batch._replace(items=items[rows]) if indexed else batch
        job.request = job.request._replace(batch=batch, rows=rows)
        if self._by_samples or not rows:
            return [results[row] for row in rows]
        if type(value := self._load(job, batch)) is _Failed:
            raise value.error  # no single sample is to blame
        return value

    def _list_and_replace(self, job: Job[Any], items: Any, offset: int, result: Any) -> Any:
        """List a failure, and try other indices in its place if that is wanted."""
        scope = self._calls.scope(job, (SUBSTITUTE, 0))
        scope.offset = offset
        indexed = isinstance(items, np.ndarray)
        replaces = self._skip.replace and _has_substitutes(items)
        while type(result) is _Failed and not self._calls.context.stopped:
            sample = key_at(items, offset) if indexed else job.request.batch.position_of(offset)
            job.skipped = [*job.skipped, BadSample(offset, sample, result.error)]
            if not replaces or len(job.skipped) > self._skip.max_errors:
                break
            assert self._calls.substitutes is not None
            items[offset] = self._calls.substitutes(sample, scope.generator())
            result = self._load_one(job, items, offset)
        return result

    def _repeat_neighbours(self, job: Job[Any], good: dict[int, Any]) -> dict[int, Any]:
        """A stream, or a sampler with keys of its own, has no samples to give but the batch's."""
        if not good:
            raise DataError(
                "Every sample of this batch is bad, and without indices Skip(replace=True) can "
                "only repeat a good one of the same batch. Raise batch_size, or filter the stream."
            ) from job.skipped[-1].error
        generator, rows = self._calls.scope(job, (SUBSTITUTE, 0)).generator(), list(good)
        gaps = (bad.offset for bad in job.skipped if bad.offset >= 0)
        return good | {gap: good[rows[generator.integers(len(rows))]] for gap in gaps}

    def _load_one(self, job: Job[Any], items: Any, offset: int) -> Any:
        batch: BatchItems = job.request.batch
        one, position = items[offset : offset + 1], batch.position_of(offset)
        value = self._load(job, batch._replace(items=one, position=position, positions=()))
        return value[0] if self._by_samples and value and type(value) is not _Failed else value

    def _load(self, job: Job[Any], batch: BatchItems) -> Any:
        request = job.request._replace(batch=batch)
        part = Job(job.number, self._prepare(batch.items), request, len(batch.items))
        run_steps(self._steps, part, self._calls.context)
        return part.value if part.at == len(self._steps) else None


def _has_substitutes(items: Any) -> bool:
    return isinstance(items, np.ndarray) and not items.dtype.hasobject


class SkipLog:
    """The bad samples that a loader has left out, and the limit on them."""

    def __init__(self, skip: Skip | None, labels: SampleLabels) -> None:
        self.listed: deque[Skipped] = deque(maxlen=LISTED)
        self._skip = skip or Skip()
        self._labels = labels

    def report(self, job: Job[Any], epoch: int, count: int) -> int:
        """Log the bad samples of the job that is next, or fail it with the one that is too many.

        Takes and returns the epoch's count.
        """
        labels, skipped, job.skipped = self._labels, job.skipped, ()
        for _, sample, error, line in skipped[: max(0, self._skip.max_errors - count)]:
            file, index = line or (labels.file(sample), sample)
            _log(f"line {index} of {file!r}" if line else labels.sample(sample), error)
            self.listed.append(Skipped(epoch, index, file, summary(error)))
        if (too_many := self.over_limit(skipped, count)) is not None:
            job.error = too_many
        if job.error is not None:
            return count
        for bad in skipped:
            unlink(bad.error)
        return count + len(skipped)

    def over_limit(self, skipped: Sequence[BadSample], count: int = 0) -> BaseException | None:
        """The error of the first of these that may not be skipped, after `count` others."""
        if len(skipped) <= (room := max(0, self._skip.max_errors - count)):
            return None
        error, name = raisable(skipped[room].error), self._labels.sample(skipped[room].sample)
        add_note(error, f"asyncloader: raised in the fetch stage, at {name}")
        return _one_too_many(self._skip, error)


def _log(sample: str, error: BaseException) -> None:
    logging.getLogger("asyncloader").warning("Skipped %s: %s", sample, summary(error))


def _one_too_many(skip: Skip, error: BaseException) -> BaseException:
    add_note(error, f"asyncloader: one bad sample more than Skip(max_errors={skip.max_errors})")
    return error
