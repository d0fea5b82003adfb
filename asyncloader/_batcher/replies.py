"""Giving each request its result, its pieces or its error."""

import contextlib
import copy
from time import perf_counter
from typing import Any

from asyncloader._batcher.batch import Batch, StreamBatch
from asyncloader._batcher.queue import Request
from asyncloader._batcher.stats import BatcherCounters
from asyncloader.errors import Overloaded

MAX_UNREAD = 1024  # pieces that a stream's caller may fall behind


class Replies:
    """Counts each outcome that it gives. A request that has ended already is passed over."""

    def __init__(self, counters: BatcherCounters) -> None:
        self._counters = counters

    def answer(self, requests: list[Request], answers: list[Any], now: float) -> None:
        latencies = []
        for request, answer in zip(requests, answers, strict=True):
            if isinstance(answer, BaseException):
                self.refuse(request, answer)
            elif not request.future.done():
                request.future.set_result(answer)
                latencies.append(now - request.arrived)
        self._counters.answered += len(latencies)
        self._counters.latencies.extend(latencies)

    def deliver(self, batch: Batch, entries: list[Any]) -> None:
        """Give each open stream its entry of one piece."""
        if not batch.wanted:
            return
        batch.yielded = True
        for request, entry in zip(batch.requests, entries, strict=True):
            if request.future.done() or not (pieces := request.pieces):
                continue
            if entry is StopIteration or isinstance(entry, StopIteration):
                self.answer([request], [None], perf_counter())
            elif isinstance(entry, BaseException):
                self.refuse(request, entry)
            elif len(pieces.unread) < MAX_UNREAD:
                pieces.unread.append(entry)
                pieces.changed.set()
            else:
                text = f"The stream's reader fell {MAX_UNREAD} pieces behind the model."
                self._counters.rejected += fail([request], Overloaded, text)
        end_if_unread(batch)

    def refuse(self, request: Request, error: BaseException) -> None:
        if request.future.done():
            return
        request.future.set_exception(error if is_passable(error) else wrapped(error, "The model"))
        self._counters.failed += 1

    def refuse_all(self, requests: list[Request], error: BaseException) -> None:
        for request in requests:
            self.refuse(request, error if len(requests) == 1 else _twin(error))


def fail(requests: list[Request], kind: type[Exception], text: str) -> int:
    """Give an error of its own to each request that still waits, and count them."""
    waiting = [request for request in requests if not request.future.done()]
    for request in waiting:
        request.future.set_exception(kind(text))
    return len(waiting)


def end_if_unread(batch: Batch) -> None:
    if type(batch) is StreamBatch and all(request.future.done() for request in batch.requests):
        batch.interrupt()


def wrapped(error: BaseException, culprit: str) -> RuntimeError:
    """What a caller gets in place of an error that cannot be passed on."""
    wrapper = RuntimeError(f"{culprit} raised {type(error).__name__}.")
    wrapper.__cause__ = error
    return wrapper


def is_passable(error: BaseException) -> bool:
    """A future cannot carry StopIteration, and SystemExit would end the caller's server."""
    return isinstance(error, Exception) and not isinstance(error, StopIteration)


def _twin(error: BaseException) -> BaseException:
    """An error for one of several callers, whose tracebacks would pile up on a shared one."""
    with contextlib.suppress(Exception):  # its class may refuse any of this
        twin = copy.copy(error)
        if str(twin) == str(error):
            twin.__cause__ = error.__cause__
            return twin.with_traceback(error.__traceback__)
    return error
