"""Waking a task from any thread. No data travels this way, so a cancellation can lose none."""

import asyncio
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, wait
from typing import Any

_PATIENCE = 0.02  # seconds between looks at whether a coroutine is still wanted


def resolve(future: asyncio.Future[None]) -> None:
    """Complete a future, on its own loop, unless it was cancelled."""
    if not future.done():
        future.set_result(None)


def wake(future: asyncio.Future[None], thread: int | None = None) -> None:
    """Complete a future from any thread. `thread`, its loop's, saves a system call."""
    try:
        if thread == threading.get_ident():
            resolve(future)
        else:
            future.get_loop().call_soon_threadsafe(resolve, future)
    except RuntimeError:
        if not future.get_loop().is_closed():
            raise


def run_on(
    loop: asyncio.AbstractEventLoop,
    stopped: Callable[[], bool],
    call: Callable[..., Coroutine[Any, Any, None]],
    *args: Any,
) -> None:
    """From another thread, run a coroutine function on `loop`. `stopped()` cancels it."""
    outcome: Future[None] = Future()
    tasks: list[asyncio.Task[None]] = []

    async def perform() -> None:
        try:
            await call(*args)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    def start() -> None:
        if not stopped():
            tasks.append(loop.create_task(perform(), name="asyncloader.call"))

    def cancel() -> None:
        for task in tasks:
            task.cancel()

    loop.call_soon_threadsafe(start)
    while not wait([outcome], _PATIENCE).done:
        if stopped():
            loop.call_soon_threadsafe(cancel)
            raise asyncio.CancelledError
    outcome.result()


@types.coroutine
def turn() -> Generator[None, None, None]:
    """Let the loop run once."""
    yield


class Wakeup:
    """Rung by any thread and awaited by one task. A ring is kept until it is heard."""

    __slots__ = ("_future", "_rung", "_thread")

    def __init__(self) -> None:
        self._rung = False
        self._future: asyncio.Future[None] | None = None
        self._thread = 0

    def ring(self) -> None:
        self._rung = True
        future = self._future
        if future is not None:
            self._future = None
            wake(future, self._thread)

    async def wait(self, loop: asyncio.AbstractEventLoop) -> None:
        self._thread = threading.get_ident()
        self._future = future = loop.create_future()
        if self._rung:
            self._future = None
            await turn()
        else:
            await future
        self._rung = False
