"""Calling the model on a job, whether it is plain or async, and whether it returns or yields.

Results and pieces are copied before the model goes on. A call returns one entry for each request.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator
from time import perf_counter
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from asyncloader._batcher.answers import split_result
from asyncloader._batcher.batch import Batch, StreamBatch
from asyncloader._engine import closing
from asyncloader._engine.job import Job
from asyncloader._engine.wakeup import turn
from asyncloader._placement.steps import receive
from asyncloader._steps.user_calls import unawaited
from asyncloader.errors import UsageError


class ModelCalls:
    def __init__(self, model: Callable[[Any], Any], filled: Callable[[int], int]) -> None:
        """`filled` gives the rows that the model sees for a number of requests."""
        self._model = model
        self._filled = filled

    def call(self, job: Job[Any]) -> list[Any]:
        batch: Batch = job.request
        batch.began = perf_counter()
        try:
            result = self._model(receive(job))
            if type(result) is CoroutineType:
                raise unawaited(self._model, [result])
            if type(batch) is not StreamBatch or not isinstance(result, Iterator):
                return self._answers(job, result)
            try:
                while batch.wanted and (piece := next(result, batch)) is not batch:
                    batch.began = math.inf
                    batch.post(self._split(job, piece))
                    batch.began = perf_counter()
            finally:
                closing.close(result, None)
            return [StopIteration] * job.size
        finally:
            batch.began = math.inf

    async def call_async(self, job: Job[Any]) -> list[Any]:
        batch: Batch = job.request
        batch.began, result = perf_counter(), None
        try:
            async with asyncio.timeout(None) as batch.scope:
                result = self._model(receive(job))
                if type(result) is not AsyncGeneratorType:
                    result = await result
                if type(batch) is not StreamBatch or not isinstance(result, AsyncIterator):
                    return self._answers(job, result)
                while batch.wanted and (piece := await anext(result, batch)) is not batch:
                    batch.deliver(batch, self._split(job, piece))
                    batch.began = math.inf
                    await turn()  # or a model that never awaits would outrun every reader
                    batch.began = perf_counter()
                return [StopIteration] * job.size
        finally:
            batch.scope = None
            if type(result) is AsyncGeneratorType:
                batch.began = perf_counter()
                if error := await closing.aclose(result, None):
                    closing.report(error)
            batch.began = math.inf

    def _split(self, job: Job[Any], result: Any) -> list[Any]:
        return split_result(result, self._filled(job.size))[: job.size]

    def _answers(self, job: Job[Any], result: Any) -> list[Any]:
        """The entries of a result that is not streamed. A wrong call is not worth a retry."""
        generates = type(result) is GeneratorType or type(result) is AsyncGeneratorType
        if type(job.request) is Batch:
            if not generates:
                return self._split(job, result)
            text = "The model is a generator. Use `async for piece in batcher.stream(sample)`."
        elif generates:
            text = (
                "The model returned a generator, but only one of the two is async. "
                "Pass the generator function itself as the model."
            )
        else:
            text = (
                f"stream() needs a model that yields, but it returned a {type(result).__name__}. "
                "Use `await batcher(sample)`."
            )
        return [UsageError(text) for _ in range(job.size)]
