"""A batch that has left the queue: what the dispatcher and the model's call tell each other."""

import asyncio
import math
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from asyncloader._batcher.queue import Request

_AHEAD = 8  # pieces that a model's thread may yield before the loop has taken the first


class Batch:
    began = math.inf  # when the user's code was called or resumed, for as long as it is at work
    wanted = True  # until it has timed out, its batcher has stopped, or all its streams have ended
    yielded = False
    timer: asyncio.TimerHandle | None = None  # for `batch_timeout`
    scope: asyncio.Timeout | None = None  # around an async model or collate, to cancel it by

    def __init__(self, requests: list[Request], sent: float) -> None:
        self.requests = requests
        self.sent = sent

    def end(self) -> list[Request]:
        """Hand back the requests. An error's traceback holds the batch, and must not hold them."""
        if self.timer:
            self.timer.cancel()
        requests, self.requests = self.requests, []
        return requests

    def abandon(self) -> None:
        """Tell a generator to stop at its next yield. Safe from any thread or finalizer."""
        self.wanted = False

    def interrupt(self) -> None:
        """`abandon`, and cancel an async call. Call it on the loop."""
        self.abandon()
        scope, self.scope = self.scope, None
        if scope:
            scope.reschedule(0)


class StreamBatch(Batch):
    """A batch of streams, whose pieces go to `deliver` on the loop."""

    def __init__(
        self,
        requests: list[Request],
        sent: float,
        deliver: Callable[[Batch, list[Any]], None],
    ) -> None:
        super().__init__(requests, sent)
        self.deliver = deliver
        self._loop = requests[0].future.get_loop()
        self._credits = SimpleQueue[None]()  # a semaphore that a finalizer may release
        for _ in range(_AHEAD):
            self._credits.put(None)

    def post(self, entries: list[Any]) -> None:
        """Deliver from a thread, which waits if it runs ahead: a busy loop is no slow reader."""
        self._credits.get()
        self._loop.call_soon_threadsafe(self._take, entries)

    def abandon(self) -> None:
        super().abandon()
        self._credits.put(None)

    def _take(self, entries: list[Any]) -> None:
        self.deliver(self, entries)
        self._credits.put(None)
