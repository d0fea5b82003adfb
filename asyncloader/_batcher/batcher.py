"""The Batcher."""

import asyncio
import contextlib
import contextvars
import ctypes
import functools
import math
import numbers
import weakref
from collections.abc import AsyncGenerator, Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from time import perf_counter
from typing import Any, Self

import anyio

from asyncloader._batcher.dispatch import STOPPED, Dispatcher, Policy
from asyncloader._batcher.lists import answer_all
from asyncloader._batcher.queue import Pieces, Request
from asyncloader._batcher.signature import signature
from asyncloader._batcher.stats import BatcherCounters, BatcherStats
from asyncloader._batcher.steps import model_plan
from asyncloader._engine.executors import Executors
from asyncloader._placement.placement import Placement
from asyncloader._util import checks, forks
from asyncloader.collate._pad import Pad
from asyncloader.errors import (
    BatchTimeoutError,
    OptionError,
    OptionTypeError,
    Overloaded,
    UsageError,
)

_CLOSED = "The batcher is closed. Enter it again, with `with` or `async with`."


class Batcher:
    """Turns concurrent calls into batches: `y = await batcher(x)` gives one sample's own result.

    An idle model starts at once, and batches form while it is busy. A request that is bad,
    cancelled or too large never harms another. The constructor starts nothing, so you can make a
    batcher at import time. Enter it with `async with`, or with a plain `with` if your program has
    no event loop.

    Args:
        model: Takes a collated batch, and returns or yields one entry for each request. It can
            be a plain function, which runs on a thread, or an `async def`.
        max_batch_size: The most requests in one batch.
        max_delay: Seconds for which a batch that is not full waits for more requests.
        max_queue: How many requests may wait. One more gets `Overloaded` at once.
        collate_fn: Makes a batch from a list of samples, and may be `async def`. The default
            stacks them, and puts together only requests of equal shapes and dtypes.
        dtype: As for `DataLoader`.
        device: As for `DataLoader`.
        backend: As for `DataLoader`.
        concurrency: How many batches run at once. Above 1, a plain model must be thread-safe.
        key: A function of a sample. Only requests with equal keys share a batch.
        cost: A function of a sample, such as its number of tokens.
        max_cost: What the costs in a batch may add up to. A request over it gets `ValueError`.
        isolate_errors: Split a failing batch and run it again until the bad request stands alone.
            Turn it off for a model with side effects. A whole batch then shares its error.
        batch_timeout: Seconds that the model or `collate_fn` may take for one call or yield. After
            that its requests get `TimeoutError` and the next batch starts. A plain function must
            then be thread-safe, because its late call cannot be stopped.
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
        batch_timeout: float | None = None,
    ) -> None:
        checks.function("model", model)
        for name, function in (("collate_fn", collate_fn), ("key", key), ("cost", cost)):
            if function is not None:
                checks.function(name, function)
        if (cost is None) != (max_cost is None):
            raise OptionError("cost and max_cost go together, as in cost=len, max_cost=4096.")
        if max_cost is not None and not _number("max_cost", max_cost) > 0:
            raise OptionError(f"max_cost must be more than 0, not {max_cost}.")
        if batch_timeout is not None and not checks.seconds("batch_timeout", batch_timeout):
            raise OptionError("batch_timeout must be more than 0 seconds, or None for no limit.")
        self._policy = Policy(
            checks.integer("max_batch_size", max_batch_size, minimum=1),
            checks.seconds("max_delay", max_delay),
            math.inf if max_cost is None else float(max_cost),
            checks.integer("concurrency", concurrency, minimum=1),
            checks.flag("isolate_errors", isolate_errors),
            checks.integer("max_queue", max_queue, minimum=1),
            None if batch_timeout is None else float(batch_timeout),
        )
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
        self._host = Executors()  # has the loop of a plain `with`
        self._hosted = False
        self._counters = BatcherCounters()
        self._closed = False
        self._context = contextvars.copy_context()
        self._starting = forks.lock()
        self._current: Dispatcher | None = None
        # Weak, since the model may lead back to this batcher, as a method of its owner does.
        self._started = weakref.WeakSet[Dispatcher]()
        weakref.finalize(self, _abandon, self._started, self._executors, self._host)
        forks.renew_in_child(self, Batcher._forget_parent)

    async def __call__(
        self, sample: Any, *, priority: float = 0, timeout: float | None = None
    ) -> Any:
        """Return this sample's result, or raise its own error.

        A higher `priority` goes first. `timeout` covers the whole call and raises `TimeoutError`.
        A request that is cancelled or expires before its batch starts never runs.
        """
        dispatcher = self._dispatcher()
        request = self._accept(dispatcher, sample, priority, timeout)
        try:
            return await request.future
        except asyncio.CancelledError:
            dispatcher.release(request)
            raise
        finally:
            if request.timer:
                request.timer.cancel()
            del request  # it holds the error, whose traceback would hold this frame

    async def many(
        self,
        samples: Iterable[Any],
        *,
        priority: float = 0,
        timeout: float | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Return the results of all the samples, in order.

        The list holds only a few batches' places in the queue at a time, so it can be of any
        length, and other callers are served meanwhile. `timeout` covers the whole list. If a
        sample fails, its error is raised and the rest are withdrawn. With `return_exceptions`,
        each error takes the place of its sample's result instead.
        """
        if isinstance(samples, str | bytes | Mapping) or not isinstance(samples, Iterable):
            raise OptionTypeError(
                f"many() takes a list of samples, not one {type(samples).__name__}."
            )
        checks.flag("return_exceptions", return_exceptions)
        _number("priority", priority)
        limit = math.inf if timeout is None else _number("timeout", timeout)
        began, samples = perf_counter(), list(samples)
        dispatcher = self._dispatcher()
        if samples and dispatcher.queue.length >= self._policy.max_queue:
            raise self._turn_away(dispatcher)

        def accept(sample: Any) -> Request:
            if perf_counter() - began > limit:
                raise BatchTimeoutError(f"The list's timeout of {limit:.3g} s passed.")
            return self._accept(dispatcher, sample, priority, timeout, began, admitted=True)

        return await answer_all(dispatcher, accept, samples, return_exceptions=return_exceptions)

    async def stream(self, sample: Any) -> AsyncGenerator[Any, None]:
        """Yield this sample's entry of each result that a generator model yields.

        The stream ends when its entry is `StopIteration`, or when the model returns. You may leave
        at any time, and the model is closed when every caller of its batch has left or ended. If
        you fall 1,024 pieces behind, you get those pieces and then `Overloaded`.
        """
        dispatcher, pieces = self._dispatcher(), Pieces()
        request = self._accept(dispatcher, sample, 0, None, pieces=pieces)
        request.future.add_done_callback(lambda _: pieces.changed.set())
        try:
            while pieces.unread or not request.future.done():
                if pieces.unread:
                    yield pieces.unread.popleft()
                else:
                    pieces.changed.clear()
                    await pieces.changed.wait()
            request.future.result()
        finally:
            dispatcher.release(request)
            del request

    def submit(
        self, sample: Any, *, priority: float = 0, timeout: float | None = None
    ) -> Future[Any]:
        """Make a request from any thread, and return a `concurrent.futures.Future` of its result.

        The batcher must have been entered, with `with` or `async with`. The request's errors,
        `Overloaded` among them, come through the future. Cancelling the future withdraws it.
        """
        began = perf_counter()
        if self._hosted and not self._current and not self._closed:
            self.__enter__()  # in a forked child
        with self._starting:
            dispatcher = self._current
            if self._closed:
                raise UsageError(_CLOSED)
            if not dispatcher or dispatcher.closing or not dispatcher.loop.is_running():
                raise UsageError(
                    "submit() needs a batcher that is running. Enter it first, with `with` or "
                    "`async with`."
                )
            future = dispatcher.submissions.add(
                functools.partial(self._accept, dispatcher, sample, priority, timeout, began)
            )
        dispatcher.post(future)
        return future

    def _dispatcher(self) -> Dispatcher:
        dispatcher, loop = self._current, asyncio.get_running_loop()
        if dispatcher is None or dispatcher.loop is not loop or dispatcher.closing:
            # Our tasks would otherwise show this caller's context variables to every batch.
            return self._context.copy().run(self._start, loop)
        return dispatcher

    def _accept(
        self,
        dispatcher: Dispatcher,
        sample: Any,
        priority: float,
        timeout: float | None,
        began: float | None = None,
        admitted: bool = False,
        pieces: Pieces | None = None,
    ) -> Request:
        """Queue a request. The timeout of one that had to wait for its turn runs from `began`.

        One that is `admitted` belongs to a list that was, so a full queue does not refuse it.
        """
        queue, counters, now = dispatcher.queue, self._counters, perf_counter()
        if queue.length >= self._policy.max_queue and not admitted:
            raise self._turn_away(dispatcher)
        counters.requests += 1
        try:
            if began and dispatcher.stopped:
                raise UsageError(f"The batcher {STOPPED}.")
            if type(priority) is not int:
                priority = _number("priority", priority)
            deadline = math.inf
            if timeout is not None:
                deadline = (began or now) + (timeout := _number("timeout", timeout))
            cost = 0 if self._cost is None else self._cost_of(self._cost(sample))
            shape = signature(sample, self._padded) if self._by_signature else None
            key = None if self._key is None else self._key(sample)
            future: asyncio.Future[Any] = asyncio.Future(loop=dispatcher.loop)
            request = Request(sample, future, priority, cost, now, deadline, pieces)
            # Streams never share a batch with plain calls, one of which the model cannot serve.
            queue.add(request, ((Pieces, key) if pieces else key, shape))
        except BaseException:
            counters.failed += 1
            raise
        if timeout is not None and deadline < math.inf:
            dispatcher.expire_later(request, deadline - now, timeout)
        if not dispatcher.due:
            dispatcher.poke()
        return request

    def _turn_away(self, dispatcher: Dispatcher) -> Overloaded:
        self._counters.requests += 1
        self._counters.rejected += 1
        return Overloaded(f"{dispatcher.queue.length} requests are waiting already (max_queue).")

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
                raise UsageError(_CLOSED)
            if current := self._current:
                if current.loop is loop and not current.closing:
                    return current
                if current.loop.is_running() and not current.closing:
                    raise UsageError(
                        "The batcher is serving another event loop. Await "
                        "asyncio.wrap_future(batcher.submit(sample)), or make one for each loop."
                    )
                current.stop()
                if self._policy.batch_timeout:
                    self._executors.dismiss()  # its threads may be stuck in the model
            self._placement.refresh()
            parts = (self._segments, self._policy, self._executors, self._counters)
            self._current = current = Dispatcher(loop, *parts, watch_shapes=self._watch_shapes)
            self._started.add(current)
            return current

    def _forget_parent(self) -> None:
        """A forked child has neither the parent's loop nor its requests."""
        for dispatcher in self._started:
            if not dispatcher.stopped:
                # Never free it, even at exit: that would run the clean-up of the parent's tasks.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(dispatcher))
        self._current = None
        self._started.clear()
        self._counters = BatcherCounters()

    def stats(self) -> BatcherStats:
        """Counts of requests, batch sizes, and percentiles of queue time and latency."""
        return self._counters.snapshot(self._current.queue.length if self._current else 0)

    async def aclose(self, timeout: float | None = 1.0) -> None:
        """Accept no more requests, let the accepted ones finish, and end every task and thread.

        Requests, lists and streams that are not done after `timeout` seconds get `RuntimeError`.
        With `None` they may take any time. It is safe to call twice, from a cancelled task, and
        from another event loop.
        """
        if timeout is not None:
            timeout = checks.seconds("timeout", timeout)
        with self._starting:
            self._closed, current = True, self._current
        try:
            if current and current.loop.is_running():
                with anyio.CancelScope(shield=True), contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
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

    def __enter__(self) -> Self:
        with self._starting:
            loop = self._host.background_loop()
        try:
            asyncio.run_coroutine_threadsafe(self.__aenter__(), loop).result()
        except BaseException:
            self._host.dismiss()
            raise
        self._hosted = True
        return self

    def __exit__(self, *_: object) -> None:
        self._hosted = False
        try:
            asyncio.run_coroutine_threadsafe(self.aclose(), self._host.background_loop()).result()
        finally:
            self._host.close(list)  # after Ctrl-C this cancels the closing, which then cleans up

    def __repr__(self) -> str:
        policy = self._policy
        return (
            f"Batcher(max_batch_size={policy.max_batch_size}, max_delay={policy.max_delay}, "
            f"max_queue={policy.max_queue}, concurrency={policy.concurrency})"
        )


def _number(name: str, value: Any) -> float:
    kind = type(value)
    if kind is bool or not (kind is float or kind is int or isinstance(value, numbers.Real)):
        raise OptionTypeError(f"{name} must be a number, not {value!r}.")
    if math.isnan(value):
        raise OptionError(f"{name} must be a number, not NaN.")
    return float(value)


def _abandon(started: weakref.WeakSet[Dispatcher], *executors: Executors) -> None:
    for dispatcher in list(started):
        dispatcher.stop()
    for each in executors:
        each.dismiss()
