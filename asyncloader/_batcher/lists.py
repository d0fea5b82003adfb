"""Feeding a long list through the queue, a few batches at a time."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

from asyncloader._batcher.dispatch import Dispatcher
from asyncloader._batcher.queue import Request


async def answer_all(
    dispatcher: Dispatcher,
    accept: Callable[[Any], Request],
    samples: list[Any],
    *,
    return_exceptions: bool,
) -> list[Any]:
    """The results in order. `accept` queues one sample, even if the queue is full."""
    policy, queue = dispatcher.policy, dispatcher.queue
    window = (policy.concurrency + 1) * policy.max_batch_size
    results: list[Any] = [None] * len(samples)
    pending = deque[tuple[int, Request]]()
    sent, request = 0, None
    dispatcher.lists += 1
    try:
        while pending or sent < len(samples):
            for index in range(sent, min(len(samples), sent + window - len(pending))):
                # It never holds more places than it leaves free, except the one that it needs.
                if pending and len(pending) >= policy.max_queue - queue.length:
                    break
                sent += 1
                try:
                    pending.append((index, accept(samples[index])))
                except Exception as error:
                    if not return_exceptions:
                        raise
                    results[index] = error
            if policy.max_delay and sent < len(samples):  # the rest can come only when these leave
                for _, request in pending:
                    queue.hurry(request)
                dispatcher.poke()
            with contextlib.suppress(Exception):
                await (pending[0][1].future if pending else asyncio.sleep(0))
            while pending and pending[0][1].future.done():
                index, request = pending.popleft()
                dispatcher.release(request)
                if return_exceptions and request.future.exception() is not None:
                    results[index] = request.future.exception()
                else:
                    results[index] = request.future.result()
        return results
    finally:
        while pending:
            dispatcher.release(pending.pop()[1])
        dispatcher.lists -= 1
        dispatcher.check_idle()
        del request, results  # they hold errors, whose tracebacks hold this frame
