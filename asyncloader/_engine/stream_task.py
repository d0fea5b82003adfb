"""The one task that runs an async stream.

A generator may hold a task group, a timeout or a context variable across its yields, and those
must be left by the task that entered them. Cancelling a wait for it also leaves the stream whole.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from asyncloader._engine.counters import Counters


class StreamTask:
    """Calls `pull` while a step that was asked for `wants` more, and `finish` once at the end."""

    def __init__(
        self,
        wants: Callable[[int], bool],
        pull: Callable[[], Awaitable[bool]],
        finish: Callable[[asyncio.CancelledError | None], Awaitable[None]],
        passes: set[asyncio.Task[None]],
        counters: Counters,
    ) -> None:
        """`pull` returns whether it may be called again. `finish` is told of a cancellation.

        `passes` holds the tasks on the same stream. They end before this one begins.
        """
        self.loop = asyncio.get_running_loop()
        self._target = 0
        self._finishing = False
        self._asked = asyncio.Event()
        self._moved = asyncio.Event()
        earlier = [task for task in passes.copy() if task.get_loop() is self.loop]

        async def serve() -> None:
            await counters.watching(self._serve(wants, pull, finish, earlier))

        self.task = self.loop.create_task(serve())
        self.task.set_name("asyncloader.stream")
        passes.add(self.task)
        self.task.add_done_callback(passes.discard)
        self.task.add_done_callback(lambda _: self._moved.set())

    async def ask(self, step: int) -> None:
        """Ask for the steps up to this one, and wait until one more is there or none will come."""
        self._target = max(self._target, step)
        self._asked.set()
        self._moved.clear()
        await self._moved.wait()

    def stop(self) -> None:
        """End the task, from any thread or finalizer."""
        with contextlib.suppress(RuntimeError):  # its loop is closed
            self.loop.call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        # A second cancellation would cut the stream's own clean-up short.
        if not self._finishing and not self.task.cancelling():
            self.task.cancel()

    async def _serve(
        self,
        wants: Callable[[int], bool],
        pull: Callable[[], Awaitable[bool]],
        finish: Callable[[asyncio.CancelledError | None], Awaitable[None]],
        earlier: list[asyncio.Task[None]],
    ) -> None:
        cancellation, going = None, True
        try:
            if earlier:
                await asyncio.wait(earlier)
            while going:
                if wants(self._target):
                    going = await pull()
                    self._moved.set()
                else:
                    self._asked.clear()
                    await self._asked.wait()
        except asyncio.CancelledError as error:
            cancellation = error.with_traceback(None)
        self._finishing = True
        await finish(cancellation)
