"""A batcher at work on one event loop: from the queue, through the stages, to each caller."""

import asyncio
import contextlib
import copy
import math
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from asyncloader._batcher.queue import Group, Request, RequestQueue
from asyncloader._batcher.stats import BatcherCounters
from asyncloader._engine.chain import StageChain
from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import Job, Progress, Step
from asyncloader._engine.plan import Segment
from asyncloader.errors import BatchTimeoutError, UsageError

_TICK = 0.001  # seconds: the step of uvloop's timers


@dataclass(frozen=True)
class Policy:
    max_batch_size: int
    max_delay: float
    max_cost: float
    concurrency: int
    isolate_errors: bool


class Dispatcher:
    """Everything but `stop` runs on the loop."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        segments: Sequence[Segment],
        policy: Policy,
        executors: Executors,
        counters: BatcherCounters,
        *,
        watch_shapes: list[bool],
    ) -> None:
        """`watch_shapes` is emptied once the user has been told that shapes keep batches small."""
        self.loop = loop
        self.queue = RequestQueue(policy.max_batch_size, policy.max_cost, policy.max_delay)
        self.closing = False  # no request is accepted, and none waits for company
        self.due = False  # a dispatch will come without a `poke`
        self._policy = policy
        self._counters = counters
        self._watch_shapes = watch_shapes
        self._left_behind = 0
        self._model = segments[-1].steps[-1]
        self._running: dict[int, Job[Any]] = {}  # unlike the chain's own, it outlasts a stop
        self._retries: deque[list[Request]] = deque()
        self._durations = deque[float](maxlen=7)
        self._usual = 0.0  # seconds from a batch's dispatch to its answers
        self._count = 0
        self._timer: asyncio.TimerHandle | None = None
        self._idle = asyncio.Event()
        self._context = context = RunContext(
            Counters(of_steps=False),
            self._explain,
            loop,
            on_callers_loop=True,
            in_order=False,
            ends_on_error=False,
        )
        capacity = policy.concurrency
        self._chain = StageChain(segments, context, executors, self._arrive, capacity=capacity)
        context.stop_hooks[self._stopped] = None
        self._chain.start()

    def poke(self) -> None:
        """A request was queued. Those that come in the same turn of the loop go together."""
        self.due = True
        self.loop.call_soon(self._dispatch)

    def expire_later(self, request: Request, seconds: float) -> None:
        request.timer = self.loop.call_later(seconds, self._expire, request)

    async def drain(self) -> None:
        """Accept no more, and wait until all that was accepted has been answered."""
        self.closing = True
        self._dispatch()
        if not self._context.stopped:
            await self._idle.wait()

    def stop(self) -> None:
        """Fail every waiter and end the tasks. Safe from any thread or finalizer."""
        self._context.stop()

    def _stopped(self) -> None:
        self.closing = True
        try:
            self.loop.call_soon_threadsafe(self._fail_all)
        except RuntimeError:  # the loop is closed, and its waiters with it
            self._counters.cancelled += sum(not r.future.done() for r in self._forget_all())

    def _expire(self, request: Request) -> None:
        if request.future.done():
            return
        if (left := request.deadline - perf_counter()) > 0:  # a loop's timers may round down
            self.expire_later(request, max(left, _TICK))
            return
        sent = not request.group and any(request in j.request[0] for j in self._running.values())
        self.queue.remove(request)
        self._counters.expired += 1
        request.future.set_exception(
            BatchTimeoutError(
                f"The request's timeout of {request.deadline - request.arrived:.3g} s passed, "
                f"waiting {'for the model' if sent else 'in the queue'}."
            )
        )

    def _forget_all(self) -> list[Request]:
        groups = [self.queue.all(), *self._retries, *(j.request[0] for j in self._running.values())]
        self._retries.clear()
        self._running.clear()
        for request in groups[0]:
            self.queue.remove(request)
        return [request for group in groups for request in group]

    def _fail_all(self) -> None:
        if self._timer:
            self._timer.cancel()
        fault, self._context.stop_cause = self._context.stop_cause, None
        text = f"could not start a batch: {fault}" if fault else "was closed before it could answer"
        for request in self._forget_all():
            error = UsageError(f"The batcher {text}.")
            error.__cause__ = fault
            self._refuse(request, error)
        self._idle.set()

    def _dispatch(self) -> None:
        self.due = True  # if every place is taken, the end of a batch comes here
        while self._chain.has_room:
            now = perf_counter()
            if self._retries:
                live = self._retries.popleft()
                batch = [r for r in live if not r.future.done() and r.deadline > now]
            elif group := self.queue.ready_group(
                math.inf if self.closing else now, now + self._usual
            ):
                batch = self.queue.take(group, now, self._usual)
                self._counters.queue_times.extend([now - request.arrived for request in batch])
                spare_room = 0 < len(batch) < self._policy.max_batch_size
                if spare_room and self.queue.length and self._watch_shapes:
                    self._check_shapes(group)
            else:
                self.due = False
                self._rest(now)
                return
            if batch:
                self._send(batch, now)

    def _rest(self, now: float) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self.queue.length:
            self._timer = self.loop.call_later(self.queue.next_due() - now, self._dispatch)
        elif self.closing and not self._running:
            self._idle.set()

    def _send(self, batch: list[Request], now: float) -> None:
        self._count += 1
        samples = [request.sample for request in batch]
        job = self._running[self._count] = Job(self._count, samples, (batch, now), len(batch))
        self._counters.sizes[job.size] += 1
        self._chain.issue(job)

    def _arrive(self, job: Job[Any]) -> None:
        try:
            self.loop.call_soon_threadsafe(self._complete, job)
        except RuntimeError:  # the loop is closed
            self.stop()

    def _complete(self, job: Job[Any]) -> None:
        if self._context.stopped:
            return
        del self._running[job.number]
        self._chain.release(job)
        (batch, sent), answers, error = job.request, job.value, job.error
        job.request = job.value = job.error = None
        now = perf_counter()
        if error is None:
            self._durations.append(now - sent)
            if len(self._durations) >= 3:
                self._usual = sorted(self._durations)[(len(self._durations) - 1) // 2]
        elif len(batch) > 1 and (self._policy.isolate_errors or job.failed_in is not self._model):
            half = len(batch) // 2
            self._retries.extendleft([batch[half:], batch[:half]])
            batch = []
        self._dispatch()  # first, so that the model works while the callers wake
        if error is not None:
            for request in batch:
                self._refuse(request, error if len(batch) == 1 else _twin(error))
            return
        latencies = []
        for request, answer in zip(batch, answers, strict=True):
            if isinstance(answer, BaseException):
                self._refuse(request, answer)
            elif not request.future.done():
                request.future.set_result(answer)
                latencies.append(now - request.arrived)
        self._counters.answered += len(latencies)
        self._counters.latencies.extend(latencies)

    def _refuse(self, request: Request, error: BaseException) -> None:
        if request.future.done():
            return
        if isinstance(error, StopIteration) or not isinstance(error, Exception):
            # A future cannot carry the first, and SystemExit would end the caller's server.
            cause, error = error, RuntimeError(f"The model raised {type(error).__name__}.")
            error.__cause__ = cause
        request.future.set_exception(error)
        self._counters.failed += 1

    def _check_shapes(self, group: Group) -> None:
        self._left_behind += self.queue.kept_apart(group)
        if self._left_behind > 1:
            self._watch_shapes.clear()
            text = (
                "Requests of different shapes, dtypes or fields cannot share a batch, which keeps "
                "batches small. Pass collate_fn=al.collate.Pad(), or key= if that is intended."
            )
            self.loop.call_soon(warnings.warn, text)  # apart, since a filter may make it raise

    def _explain(self, job: Job[Any], step: Step, progress: Progress) -> str:
        place = "the model" if step is self._model else f"the {step.stage} stage"
        return f"in {place}, on a batch of {job.size} request{'s' * (job.size != 1)}"


def _twin(error: BaseException) -> BaseException:
    """An error for one of several callers, whose tracebacks would pile up on a shared one."""
    with contextlib.suppress(Exception):  # its class may refuse any of this
        twin = copy.copy(error)
        if str(twin) == str(error):
            twin.__cause__ = error.__cause__
            return twin.with_traceback(error.__traceback__)
    return error
