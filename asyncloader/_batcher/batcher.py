"""The Batcher."""

import asyncio
import contextlib
import contextvars
import math
import numbers
import threading
import weakref
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any, Self

import anyio

from asyncloader._batcher.dispatch import Dispatcher, Policy
from asyncloader._batcher.queue import Request
from asyncloader._batcher.signature import signature
from asyncloader._batcher.stats import BatcherCounters, BatcherStats
from asyncloader._batcher.steps import model_plan
from asyncloader._engine.executors import GRACE, Executors
from asyncloader._placement.placement import Placement
from asyncloader._util import checks
from asyncloader.collate._pad import Pad
from asyncloader.errors import OptionError, OptionTypeError, Overloaded, UsageError


class Batcher:
    """Turns concurrent calls into batches: `y = await batcher(x)` gives one sample's own result.

    An idle model starts at once, and batches form while it is busy. A request that is bad,
    cancelled or too large never harms another. The constructor starts nothing, so a batcher can be
    made at import time; it then serves one event loop at a time.

    Args:
        model: Takes a collated batch; plain (run on a thread) or `async def`. In its result,
            tuples and mappings are fields, and an array or a list has one entry for each request.
            An entry that is an exception is raised to its caller.
        max_batch_size: Requests in a batch, at most.
        max_delay: Seconds for which a batch that is not full waits for more requests.
        max_queue: Requests that may wait. One more gets `Overloaded` at once.
        collate_fn: Makes a batch from a list of samples. The default stacks, and puts together
            only requests of equal shapes and dtypes.
        dtype: As for `DataLoader`.
        device: As for `DataLoader`.
        backend: As for `DataLoader`.
        concurrency: Batches that run at once.
        key: A function of a sample. Only requests with equal keys share a batch.
        cost: A function of a sample, such as its number of tokens.
        max_cost: What the costs in a batch may add up to. A request over it is refused.
        isolate_errors: Split a failing batch and run it again until the bad request stands alone.
            Turn it off for a model with side effects; all of a batch then share its error.
    """

    def __init__(
        self,
        model: Callable[[Any], Any],
        *,
        max_batch_size: int = 64,
        max_delay: float = 0.0,
        max_queue: int = 1024,
        collate_fn: Callable[[Any], Any] | None = None,
        dtype: Any = None,
        device: Any = None,
        backend: Any = None,
        concurrency: int = 1,
        key: Callable[[Any], Hashable] | None = None,
        cost: Callable[[Any], float] | None = None,
        max_cost: float | None = None,
        isolate_errors: bool = True,
    ) -> None:
        checks.function("model", model)
        for name, function in (("collate_fn", collate_fn), ("key", key), ("cost", cost)):
            if function is not None:
                checks.function(name, function)
        if (cost is None) != (max_cost is None):
            raise OptionError("cost and max_cost go together, as in cost=len, max_cost=4096.")
        if max_cost is not None and not _number("max_cost", max_cost) > 0:
            raise OptionError(f"max_cost must be more than 0, not {max_cost}.")
        self._policy = Policy(
            checks.integer("max_batch_size", max_batch_size, minimum=1),
            checks.seconds("max_delay", max_delay),
            math.inf if max_cost is None else float(max_cost),
            checks.integer("concurrency", concurrency, minimum=1),
            checks.flag("isolate_errors", isolate_errors),
        )
        self._max_queue = checks.integer("max_queue", max_queue, minimum=1)
        self._key, self._cost = key, cost
        self._padded = type(collate_fn) is Pad
        self._by_signature = collate_fn is None or self._padded
        self._watch_shapes = [True] if collate_fn is None else []
        self._placement = Placement(dtype=dtype, device=device, backend=backend)
        self._placement.check_rows(
            max_batch_size, f"max_batch_size is {max_batch_size}", "Choose a multiple of that."
        )
        self._segments = model_plan(model, collate_fn, self._placement, self._policy.concurrency)
        self._executors = Executors()
        self._counters = BatcherCounters()
        self._closed = False
        self._context = contextvars.copy_context()
        self._starting = threading.Lock()
        self._current: Dispatcher | None = None
        # Weak, since the model may lead back to this batcher, as a method of its owner does.
        self._started = weakref.WeakSet[Dispatcher]()
        weakref.finalize(self, _abandon, self._started, self._executors)

    async def __call__(
        self, sample: Any, *, priority: float = 0, timeout: float | None = None
    ) -> Any:
        """This sample's result, or its own error.

        A higher `priority` goes first. `timeout` covers the whole call and raises `TimeoutError`.
        A request that is cancelled or expires before its batch is dispatched never runs.
        """
        dispatcher, loop = self._current, asyncio.get_running_loop()
        if dispatcher is None or dispatcher.loop is not loop or dispatcher.closing:
            # Our tasks would otherwise show this caller's context variables to every batch.
            dispatcher = self._context.copy().run(self._start, loop)
        queue, counters, now = dispatcher.queue, self._counters, perf_counter()
        counters.requests += 1
        if queue.length >= self._max_queue:
            counters.rejected += 1
            raise Overloaded(f"{queue.length} requests are waiting already (max_queue).")
        try:
            if type(priority) is not int:
                priority = _number("priority", priority)
            deadline = math.inf if timeout is None else now + _number("timeout", timeout)
            cost = 0 if self._cost is None else self._cost_of(self._cost(sample))
            shape = signature(sample, self._padded) if self._by_signature else None
            request = Request(sample, loop.create_future(), priority, cost, now, deadline)
            queue.add(request, (None if self._key is None else self._key(sample), shape))
        except BaseException:
            counters.failed += 1
            raise
        if deadline < math.inf:
            dispatcher.expire_later(request, deadline - now)
        if not dispatcher.due:
            dispatcher.poke()
        try:
            return await request.future
        except asyncio.CancelledError:
            if request.future.cancelled():  # if not, it was counted when it was answered
                counters.cancelled += 1
                queue.remove(request)
            raise
        finally:
            if request.timer:
                request.timer.cancel()
            del request  # it holds the error, whose traceback would hold this frame

    def _cost_of(self, given: Any) -> float:
        cost = _number("The result of cost", given)
        if not 0 <= cost <= self._policy.max_cost:
            raise OptionError(
                f"The request costs {given}, but a batch holds from 0 to "
                f"max_cost={self._policy.max_cost:.12g}. Shorten the request, or split it."
            )
        return cost

    def _start(self, loop: asyncio.AbstractEventLoop) -> Dispatcher:
        """The dispatcher for this loop. It replaces one whose loop has ended."""
        with self._starting:
            if self._closed:
                raise UsageError("The batcher is closed. Enter it again with `async with`.")
            if current := self._current:
                if current.loop is loop and not current.closing:
                    return current
                if current.loop.is_running() and not current.closing:
                    raise UsageError(
                        "The batcher is serving another event loop. Call it from that one, with "
                        "asyncio.run_coroutine_threadsafe, or make a batcher for each loop."
                    )
                current.stop()
            self._placement.refresh()
            parts = (self._segments, self._policy, self._executors, self._counters)
            self._current = current = Dispatcher(loop, *parts, watch_shapes=self._watch_shapes)
            self._started.add(current)
            return current

    def stats(self) -> BatcherStats:
        """Counts of requests, batch sizes, and percentiles of queue time and latency."""
        return self._counters.snapshot(self._current.queue.length if self._current else 0)

    async def aclose(self) -> None:
        """Accept no more requests, answer those that finish within a second, and fail the rest.

        Then ends every task and thread. Safe to call twice, and from a cancelled task.
        """
        with self._starting:
            self._closed, current = True, self._current
        try:
            if current and current.loop is asyncio.get_running_loop():
                with anyio.CancelScope(shield=True), contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(GRACE):
                        await current.drain()
        finally:
            if current:
                current.stop()
            if self._current is current:  # if not, it was entered again and needs its threads
                await self._executors.aclose(self._placement.release)

    async def __aenter__(self) -> Self:
        self._closed = False
        self._start(asyncio.get_running_loop())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        policy = self._policy
        return (
            f"Batcher(max_batch_size={policy.max_batch_size}, max_delay={policy.max_delay}, "
            f"max_queue={self._max_queue}, concurrency={policy.concurrency})"
        )


def _number(name: str, value: Any) -> float:
    kind = type(value)
    if kind is bool or not (kind is float or kind is int or isinstance(value, numbers.Real)):
        raise OptionTypeError(f"{name} must be a number, not {value!r}.")
    if math.isnan(value):
        raise OptionError(f"{name} must be a number, not NaN.")
    return float(value)


def _abandon(started: weakref.WeakSet[Dispatcher], executors: Executors) -> None:
    for dispatcher in list(started):
        dispatcher.stop()
    executors.dismiss()
