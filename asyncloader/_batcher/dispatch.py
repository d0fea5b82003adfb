"""A batcher at work on one event loop: from the queue, through the stages, to each caller."""

import asyncio
import contextlib
import math
import warnings
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from asyncloader._batcher.batch import Batch, StreamBatch
from asyncloader._batcher.queue import Group, Request, RequestQueue
from asyncloader._batcher.replies import Replies, end_if_unread, fail
from asyncloader._batcher.stats import BatcherCounters
from asyncloader._batcher.submissions import Submissions
from asyncloader._engine.chain import StageChain
from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import Job, Progress, Step
from asyncloader._engine.plan import Segment
from asyncloader.errors import BatchTimeoutError, Overloaded, UsageError

_TICK = 0.001  # seconds: the step of uvloop's timers
STOPPED = "was closed before it could answer"
MAX_HUNG = 4  # calls for each place that may have timed out and still be running


@dataclass(frozen=True)
class Policy:
    max_batch_size: int
    max_delay: float
    max_cost: float
    concurrency: int
    isolate_errors: bool
    max_queue: int
    batch_timeout: float | None


class Dispatcher:
    """Everything but `post`, `drain` and `stop` runs on the loop."""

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
        self.lists = 0  # calls of `many` that are under way, and may add requests while closing
        self.submissions = Submissions(loop)
        self.policy = policy
        self._counters = counters
        self._replies = Replies(counters)
        self._watch_shapes = watch_shapes
        self._left_behind = 0
        self._model = segments[-1].steps[-1]
        self._running: dict[int, Job[Any]] = {}  # unlike the chain's own, it outlasts a stop
        self._hung: dict[int, int] = {}  # the step of each job that timed out and is still in it
        self._retries: deque[list[Request]] = deque()
        self._durations = deque[float](maxlen=7)
        self._usual = 0.0  # seconds from a batch's dispatch to its answers
        self._count = 0
        self._timer: asyncio.TimerHandle | None = None
        self._idle = Future[None]()
        self._idle.set_running_or_notify_cancel()  # so that no waiter can cancel it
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

    @property
    def stopped(self) -> bool:
        return self._context.stopped

    def expire_later(self, request: Request, seconds: float, timeout: float) -> None:
        request.timer = self.loop.call_later(seconds, self._expire, request, timeout)

    def release(self, request: Request) -> None:
        """Its caller has its outcome, or has left. Call it once for each request."""
        if request.timer:
            request.timer.cancel()
        future = request.future
        if future.done() and not future.cancelled():
            future.exception()  # or asyncio would log an error that the caller never came to
            return
        future.cancel()
        self._counters.cancelled += 1
        self.queue.remove(request)
        if request.pieces:
            for job in self._running.values():
                end_if_unread(job.request)

    def check_idle(self) -> None:
        """End a `drain` if nothing is left to do."""
        busy = self.queue.length or self._running or self._retries
        if self.closing and not (busy or self.lists or self.submissions.arriving):
            # In the next turn, or the closing thread could stop us before the last answers are out.
            self.loop.call_soon(self._end_drain)

    def _end_drain(self) -> None:
        with contextlib.suppress(InvalidStateError):
            self._idle.set_result(None)

    def post(self, future: Future[Any]) -> None:
        """From any thread: queue the request of a future that was added to `submissions`."""
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(self._queue_submitted, future)
        if self.stopped or self.loop.is_closed():
            self.submissions.settle(future, None, UsageError(f"The batcher {STOPPED}."))

    def _queue_submitted(self, future: Future[Any]) -> None:
        self.submissions.queue(future, self.release)
        self.check_idle()

    async def drain(self) -> None:
        """Accept no more, and wait until all that was accepted has been answered, on any loop."""
        self.closing = True
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(self._dispatch)
        if not self.stopped:
            await asyncio.wrap_future(self._idle)

    def stop(self) -> None:
        """Fail every waiter and end the tasks. Safe from any thread or finalizer."""
        self._context.stop()

    def _stopped(self) -> None:
        self.closing = True
        for job in list(self._running.values()):
            if batch := job.request:
                batch.abandon()
        try:
            self.loop.call_soon_threadsafe(self._fail_all)
        except RuntimeError:  # the loop is closed, and its waiters with it
            self._counters.cancelled += sum(not r.future.done() for r in self._forget_all())
            self._fail_submitted("lost its event loop")

    def _expire(self, request: Request, timeout: float) -> None:
        if request.future.done():
            return
        if (left := request.deadline - perf_counter()) > 0:  # a loop's timers may round down
            self.expire_later(request, max(left, _TICK), timeout)
            return
        batches = (job.request.requests for job in self._running.values())
        sent = not request.group and any(request in requests for requests in batches)
        self.queue.remove(request)
        self._counters.expired += 1
        place = "for the model" if sent else "in the queue"
        request.future.set_exception(
            BatchTimeoutError(f"The request's timeout of {timeout:.3g} s passed, waiting {place}.")
        )

    def _watch(self, job: Job[Any], limit: float) -> None:
        """Give up on a batch once one call of the user's code has lasted `limit` seconds."""
        batch: Batch = job.request
        if (left := batch.began + limit - perf_counter()) > 0:
            wait = min(max(left, _TICK), limit)
            batch.timer = self.loop.call_later(wait, self._watch, job, limit)
            return
        if self.stopped:
            return
        batch.interrupt()
        del self._running[job.number]
        self._chain.abandon(job)
        self._hung[job.number] = step = job.at
        self._replace_hung()
        culprit = "The model" if step >= self._chain.runners[-1].after - 1 else "collate_fn"
        text = f"{culprit} took more than batch_timeout={limit:g} s on this request's batch."
        self._counters.expired += fail(batch.end(), BatchTimeoutError, text)
        self._dispatch()

    def _replace_hung(self) -> None:
        """Keep one more thread or task for each that is stuck."""
        for runner in self._chain.runners:
            stuck = sum(runner.first <= step < runner.after for step in self._hung.values())
            width = runner.segment.width + stuck
            if width != runner.width and runner.segment.runs_on != "inline":
                runner.resize(width)

    def _forget_all(self) -> list[Request]:
        running = [job.request.end() for job in self._running.values()]
        groups = [self.queue.all(), *self._retries, *running]
        self._retries.clear()
        self._running.clear()
        for request in groups[0]:
            self.queue.remove(request)
        return [request for group in groups for request in group]

    def _fail_all(self) -> None:
        if self._timer:
            self._timer.cancel()
        fault, self._context.stop_cause = self._context.stop_cause, None
        text = f"could not start a batch: {fault}" if fault else STOPPED
        for request in self._forget_all():
            error = UsageError(f"The batcher {text}.")
            error.__cause__ = fault
            self._replies.refuse(request, error)
        self._fail_submitted(text)

    def _fail_submitted(self, text: str) -> None:
        for future in list(self.submissions.open):
            self.submissions.settle(future, None, UsageError(f"The batcher {text}."))
        self._end_drain()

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
                spare_room = 0 < len(batch) < self.policy.max_batch_size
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
        elif self.closing:
            self.check_idle()

    def _send(self, requests: list[Request], now: float) -> None:
        if len(self._hung) >= MAX_HUNG * self.policy.concurrency:
            text = (
                f"{len(self._hung)} calls passed batch_timeout and are still running. "
                "No batch starts until one of them returns."
            )
            self._counters.rejected += fail(requests, Overloaded, text)
            return
        self._count += 1
        samples = [request.sample for request in requests]
        if requests[0].pieces:
            batch: Batch = StreamBatch(requests, now, self._replies.deliver)
        else:
            batch = Batch(requests, now)
        job = self._running[self._count] = Job(self._count, samples, batch, len(requests))
        if limit := self.policy.batch_timeout:
            self._watch(job, limit)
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
        batch, answers, error = job.request, job.value, job.error
        job.request = job.value = job.error = None
        requests, now = batch.end(), perf_counter()
        if self._running.pop(job.number, None) is None:
            del self._hung[job.number]
            self._replace_hung()
            return
        self._chain.release(job)
        isolate = self.policy.isolate_errors or job.failed_in is not self._model
        if error is None:
            self._durations.append(now - batch.sent)
            if len(self._durations) >= 3:
                self._usual = sorted(self._durations)[(len(self._durations) - 1) // 2]
        elif len(requests) > 1 and isolate and not batch.yielded:
            half = len(requests) // 2
            self._retries.extendleft([requests[half:], requests[:half]])
            requests = []
        if self.queue.length or self._retries or self.closing:
            self._dispatch()  # first, so that the model works while the callers wake
        else:
            self.due = False
        if error is not None:
            self._replies.refuse_all(requests, error)
        else:
            self._replies.answer(requests, answers, now)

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
