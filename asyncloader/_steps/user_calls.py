"""Calling the user's functions, each under its own `al.rng()`, and checking their results."""

import functools
import inspect
import time
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job, Progress
from asyncloader._util import dtypes, trees
from asyncloader._util.rng import RngScope, current_scope, narrowed
from asyncloader.errors import DataError, MissingFileError, OptionTypeError
from asyncloader.samplers._substitutes import Substitutes

Stream = tuple[int, int]

_SEARCH_SECONDS = 1.0  # spent on finding the bad sample of a batch


class UserCalls:
    """Makes the `run` functions of one epoch's steps."""

    def __init__(
        self, seed: int, epoch: int, context: RunContext, substitutes: Substitutes | None
    ) -> None:
        self.seed = seed
        self.epoch = epoch
        self.context = context
        self.substitutes = substitutes

    def scope(self, job: Job[Any], stream: Stream) -> RngScope:
        batch = job.request.batch
        scope = RngScope(self.seed, self.epoch, stream, batch.position, batch.stride)
        scope.positions = batch.positions
        return narrowed(scope, job.request.rows) if job.request.rows else scope

    def each(self, function: Callable[[Any], Any], stream: Stream) -> Callable[..., Any]:
        """A step that calls the function on each sample of the job."""
        context = self.context

        def run(job: Job[list[Any]]) -> list[Any]:
            scope = self.scope(job, stream)
            job.progress = lambda: Progress(scope.offset)
            token = current_scope.set(scope)
            results: list[Any] = []
            try:
                for scope.offset, item in enumerate(job.value):
                    if context.stopped:
                        return []
                    results.append(function(item))
            finally:
                current_scope.reset(token)
            if results and type(results[0]) is CoroutineType:
                raise unawaited(function, results)
            return results

        return run

    def each_async(self, function: Callable[[Any], Any], stream: Stream) -> Callable[..., Any]:
        async def run(job: Job[list[Any]], offset: int) -> None:
            scope = self.scope(job, stream)
            scope.offset = offset
            current_scope.set(scope)
            job.value[offset] = await function(job.value[offset])

        return run

    def whole(self, function: Callable[[Any], Any], stream: Stream) -> Callable[..., Any]:
        """A step that calls the function on the job's whole value."""

        def run(job: Job[Any]) -> Any:
            token = current_scope.set(self.scope(job, stream))
            try:
                result = function(job.value)
            finally:
                current_scope.reset(token)
            if type(result) is CoroutineType:
                raise unawaited(function, [result])
            return result

        return run

    def whole_async(self, function: Callable[[Any], Any], stream: Stream) -> Callable[..., Any]:
        async def run(job: Job[Any]) -> Any:
            current_scope.set(self.scope(job, stream))
            return await function(job.value)

        return run


def check_batch(job: Job[Any]) -> Any:
    return check_rows(job.value, job.size)


def check_rows(batch: Any, size: int) -> Any:
    """A batch may be packed or time-major, but if no axis fits, rows were lost or added."""
    shapes = [
        (len(leaf),) if isinstance(leaf, list) else tuple(getattr(leaf, "shape", ()))
        for leaf in trees.flatten(batch, open_list=dtypes.holds_arrays)[0]
    ]
    rows = {shape[0] for shape in shapes if shape}
    fits = any(size in shape for shape in shapes) or isinstance(batch, list)
    if batch is None or (len(rows) == 1 and not fits):
        got = f"{rows.pop()} rows" if rows else "None"
        raise DataError(f"get_batch was given {size} indices but returned {got}.")
    return batch


def check_samples(job: Job[Any]) -> list[Any]:
    if not isinstance(job.value, list | tuple) or len(job.value) != job.size:
        value = job.value
        got = f"{len(value)} samples" if isinstance(value, list) else type(value).__name__
        raise DataError(
            f"__getitems__ was given {job.size} indices and must return a list of as many "
            f"samples, but returned {got}. Only a collate_fn of your own, without transform= or "
            "on_error=, can take anything else."
        )
    return list(job.value)


def unawaited(function: Any, results: list[Any]) -> OptionTypeError:
    for result in filter(inspect.iscoroutine, results):
        result.close()
    name = getattr(function, "__qualname__", type(function).__name__)
    return OptionTypeError(
        f"{name} returned a coroutine but is not `async def` itself, so it was called on a thread. "
        "Define it with `async def`, and await the call inside."
    )


def blaming(run: Callable[[Job[Any]], Any], read_one: Callable[[int], Any]) -> Callable[..., Any]:
    """`run`, which reads a whole batch. On bad data, the note names the first bad sample."""

    def blame(job: Job[Any]) -> Any:
        try:
            return run(job)
        except (DataError, MissingFileError):
            deadline = time.monotonic() + _SEARCH_SECONDS
            for offset, index in enumerate(job.request.batch.items.tolist()):
                if time.monotonic() > deadline:
                    break
                try:
                    read_one(index)
                except Exception:
                    job.progress = functools.partial(Progress, offset)
                    break
            raise

    return blame
