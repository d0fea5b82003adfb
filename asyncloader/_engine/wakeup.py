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
    call: Callable[[], Coroutine[Any, Any, None]],
) -> None:
    """From another thread, run a coroutine function on `loop`. `stopped()` cancels it."""
    outcome: Future[None] = Future()
    tasks: list[asyncio.Task[None]] = []

    async def perform() -> None:
        try:
            await call()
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
    if (error := outcome.exception()) is not None:  # `result` overlooks an error that is false
        raise error


@types.coroutine
def turn() -> Generator[None, None, None]:
    """Let the loop run once."""
    yield


def is_being_destroyed(task: asyncio.Task[Any]) -> bool:
    """In a task's `except`: whether the error is the garbage collector's, and not the user's."""
    return asyncio.current_task(task.get_loop()) is not task


class Wakeup:
    """Wakes one task, from any thread. A wake-up is kept until the task waits for it."""

    __slots__ = ("_future", "_pending", "_thread", "_woken")

    def __init__(self) -> None:
        self._pending = False
        self._future: asyncio.Future[None] | None = None
        self._woken: asyncio.Future[None] | None = None
        self._thread = 0

    def wake(self) -> None:
        self._pending = True
        if (future := self._future) is not None and future is not self._woken:
            wake(future, self._thread)
            self._woken = future  # only now, in case Ctrl-C comes in between

    async def wait(self, loop: asyncio.AbstractEventLoop) -> None:
        self._thread = threading.get_ident()
        self._future = future = loop.create_future()
        if self._pending:
            self._future = None
            await turn()
        else:
            await future
        self._pending = False
