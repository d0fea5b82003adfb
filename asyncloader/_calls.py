"""Steps that call the user's functions, each under its own `al.rng()`."""

import inspect
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from asyncloader._engine.flow import Flow
from asyncloader._engine.job import Job
from asyncloader._errors import OptionTypeError
from asyncloader._random import Scope, current_scope

Stream = tuple[int, int]


class Calls:
    """Makes the `run` functions of one epoch's steps."""

    def __init__(self, seed: int, epoch: int, flow: Flow) -> None:
        self._seed = seed
        self._epoch = epoch
        self._flow = flow

    def scope(self, job: Job, stream: Stream) -> Scope:
        draw = job.request.draw
        return Scope(self._seed, self._epoch, stream, draw.position, draw.stride)

    def each(self, function: Callable[[Any], Any], stream: Stream) -> Callable[[Job], None]:
        """Replace each item of the job's list with the function's result."""
        flow = self._flow

        def run(job: Job) -> None:
            job.progress = scope = self.scope(job, stream)
            token = current_scope.set(scope)
            results = []
            try:
                for scope.offset, item in enumerate(job.value):
                    if flow.stopped:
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


def _unawaited(function: Any, results: list[Any]) -> OptionTypeError:
    for result in filter(inspect.iscoroutine, results):
        result.close()
    name = getattr(function, "__qualname__", type(function).__name__)
    return OptionTypeError(
        f"{name} returned a coroutine but is not `async def` itself, so it was called on a thread. "
        "Define it with `async def`, and await the call inside."
    )
