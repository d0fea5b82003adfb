"""Requests from other threads, each with a `concurrent.futures.Future`."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from asyncloader._batcher.queue import Request
from asyncloader._batcher.replies import is_passable, wrapped


class Submissions:
    """Whoever takes a future out of `open` settles it, so that happens once, on any thread.

    A future stays pending until then, so its caller can cancel it even while the model runs.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.open: dict[Future[Any], Callable[[], Request]] = {}
        self.arriving = set[Future[Any]]()  # the open ones that have not reached the loop
        self._loop = loop

    def add(self, accept: Callable[[], Request]) -> Future[Any]:
        future = Future[Any]()
        self.open[future] = accept
        self.arriving.add(future)
        return future

    def queue(self, future: Future[Any], release: Callable[[Request], None]) -> None:
        """On the loop: queue the request of an open future, and tie their outcomes together."""
        self.arriving.discard(future)
        if (accept := self.open.get(future)) is None:
            return
        try:
            request = accept()
        except BaseException as error:
            self.settle(future, None, error)
            if isinstance(error, KeyboardInterrupt):
                raise
            return
        request.future.add_done_callback(functools.partial(self._ended, future, request, release))
        if future.cancelled():
            request.future.cancel()  # at once, or it would join the next batch
        else:
            future.add_done_callback(functools.partial(self._cancel, request.future))

    def settle(self, future: Future[Any], result: Any, error: BaseException | None) -> None:
        # `concurrent.futures.wait` sees a cancellation only once it has been notified.
        if self.open.pop(future, None) and future.set_running_or_notify_cancel():
            if error is None:
                future.set_result(result)
            elif error and is_passable(error):  # `Future.result` overlooks an error that is false
                future.set_exception(error)
            else:
                future.set_exception(wrapped(error, "The request"))

    def _ended(
        self,
        future: Future[Any],
        request: Request,
        release: Callable[[Request], None],
        outcome: asyncio.Future[Any],
    ) -> None:
        release(request)
        if outcome.cancelled():
            self.settle(future, None, None)  # its caller cancelled it, so this only notifies
        elif (error := outcome.exception()) is not None:
            self.settle(future, None, error)
        else:
            self.settle(future, outcome.result(), None)

    def _cancel(self, outcome: asyncio.Future[Any], future: Future[Any]) -> None:
        if future.cancelled():
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(outcome.cancel)
