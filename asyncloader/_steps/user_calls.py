"""Calling the user's functions, each under its own `al.rng()`, and checking their results."""

import asyncio
import functools
import inspect
import time
from collections.abc import Callable
from types import CoroutineType, SimpleNamespace
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job, Step
from asyncloader._util import dtypes, trees
from asyncloader._util.rng import RngScope, current_scope, narrowed
from asyncloader.errors import DataError, MissingFileError, OptionTypeError
from asyncloader.samplers._substitutes import Substitutes

Stream = tuple[int, int]
# Runs a coroutine function on a job to its end, from a thread that has no running loop.
Complete = Callable[[Callable[[Job], Any], Job], None]

_SEARCH_SECONDS = 1.0  # spent on finding the bad sample of a batch


class UserCalls:
    """Makes the `run` functions of one epoch's steps."""

    def __init__(
        self,
        seed: int,
        epoch: int,
        context: RunContext,
        complete: Complete,
        substitutes: Substitutes | None,
    ) -> None:
        self.seed = seed
        self.epoch = epoch
        self.context = context
        self.substitutes = substitutes
        self._complete = complete

    def perform(self, step: Step, job: Job) -> None:
        """Run a step of any lane from this thread."""
        if step.runs_on != "async":
            step.run(job)
        else:
            self._complete(functools.partial(_all_samples, step) if step.each else step.run, job)

    def scope(self, job: Job, stream: Stream) -> RngScope:
        draw = job.request.batch
        scope = RngScope(self.seed, self.epoch, stream, draw.position, draw.stride)
        return narrowed(scope, job.request.rows) if job.request.rows else scope

    def each(self, function: Callable[[Any], Any], stream: Stream) -> Callable[[Job], None]:
        """Replace each item of the job's list with the function's result."""
        context = self.context

        def run(job: Job) -> None:
            job.progress = scope = self.scope(job, stream)
            token = current_scope.set(scope)
            results = []
            try:
                for scope.offset, item in enumerate(job.value):
                    if context.stopped:
                        return
                    results.append(function(item))
            finally:
                current_scope.reset(token)
            if type(results[0]) is CoroutineType:
                raise _unawaited(function, results)
            job.value = results

        return run

    def each_async(self, function: Callable[[Any], Any], stream: Stream) -> Callable[..., Any]:
        async def run(job: Job, offset: int) -> None:
            scope = self.scope(job, stream)
            scope.offset = offset
            current_scope.set(scope)
            job.value[offset] = await function(job.value[offset])

        return run

    def whole(self, function: Callable[[Any], Any], stream: Stream) -> Callable[[Job], None]:
        """Replace the job's value with the function's result."""

        def run(job: Job) -> None:
            token = current_scope.set(self.scope(job, stream))
            try:
                job.value = result = function(job.value)
            finally:
                current_scope.reset(token)
            if type(result) is CoroutineType:
                raise _unawaited(function, [result])

        return run

    def whole_async(self, function: Callable[[Any], Any], stream: Stream) -> Callable[..., Any]:
        async def run(job: Job) -> None:
            current_scope.set(self.scope(job, stream))
            job.value = await function(job.value)

        return run


async def _all_samples(step: Step, job: Job) -> None:
    """Up to `step.width` at once. Of several errors, that of the first sample is raised."""
    offsets, errors = iter(range(job.size)), dict[int, BaseException]()

    async def work() -> None:
        while not errors and (offset := next(offsets, None)) is not None:
            try:
                await step.run(job, offset)
            except Exception as error:
                errors[offset] = error

    await asyncio.gather(*(work() for _ in range(min(job.size, step.width or 1))))
    if errors:
        job.progress = SimpleNamespace(offset=min(errors))
        raise errors[min(errors)]


def check_batch(job: Job) -> None:
    """A batch may be packed or time-major, but if no axis fits, rows were lost or added."""
    shapes = [
        (len(leaf),) if isinstance(leaf, list) else tuple(getattr(leaf, "shape", ()))
        for leaf in trees.flatten(job.value, open_list=dtypes.holds_arrays)[0]
    ]
    rows = {shape[0] for shape in shapes if shape}
    fits = any(job.size in shape for shape in shapes) or isinstance(job.value, list)
    if job.value is None or (len(rows) == 1 and not fits):
        got = f"{rows.pop()} rows" if rows else "None"
        raise DataError(f"get_batch was given {job.size} indices but returned {got}.")


def check_samples(job: Job) -> None:
    if not isinstance(job.value, list | tuple) or len(job.value) != job.size:
        got = (
            f"{len(job.value)} samples" if isinstance(job.value, list) else type(job.value).__name__
        )
        raise DataError(
            f"__getitems__ was given {job.size} indices and must return a list of as many "
            f"samples, but returned {got}."
        )
    job.value = list(job.value)


def _unawaited(function: Any, results: list[Any]) -> OptionTypeError:
    for result in filter(inspect.iscoroutine, results):
        result.close()
    name = getattr(function, "__qualname__", type(function).__name__)
    return OptionTypeError(
        f"{name} returned a coroutine but is not `async def` itself, so it was called on a thread. "
        "Define it with `async def`, and await the call inside."
    )


def blaming(run: Callable[[Job], None], read_one: Callable[[int], Any]) -> Callable[[Job], None]:
    """`run`, which reads a whole batch. On bad data, the note names the first bad sample."""

    def blame(job: Job) -> None:
        try:
            run(job)
        except (DataError, MissingFileError):
            deadline = time.monotonic() + _SEARCH_SECONDS
            for offset, index in enumerate(job.request.batch.items.tolist()):
                if time.monotonic() > deadline:
                    break
                try:
                    read_one(index)
                except Exception:
                    job.progress = SimpleNamespace(offset=offset)
                    break
            raise

    return blame
