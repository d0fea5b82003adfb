"""The threads and the background loop of one loader.

They outlive its epochs, so code that takes one call at a time is safe from one epoch to the next.
"""

import asyncio
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import anyio

from asyncloader._engine.job import Job
from asyncloader._engine.plan import Segment
from asyncloader._engine.wakeup import wake
from asyncloader._util.threads import ThreadPool, join

GRACE = 1.0  # seconds that closing waits for a call in progress


class _BackgroundLoop:
    """A private event loop in a thread."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.loop = asyncio.new_event_loop()
        self._dismissed: asyncio.Future[None] = self.loop.create_future()
        self.thread = threading.Thread(target=self._host, name="asyncloader.loop", daemon=True)
        self.thread.start()

    def _host(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._dismissed
        ours = [t for t in asyncio.all_tasks() if t.get_name().startswith("asyncloader.")]
        if ours:
            await asyncio.wait(ours)

    def dismiss(self) -> threading.Thread:
        wake(self._dismissed)
        return self.thread


class Executors:
    """Starts threads and the background loop when a run first needs them."""

    def __init__(self) -> None:
        self._pools: dict[tuple[str, int, int], ThreadPool] = {}
        self._background: _BackgroundLoop | None = None
        self.tasks: set[asyncio.Task[None]] = set()  # of the stages
        self.streams: set[asyncio.Task[None]] = set()  # they can outlast the run that began them
        # The jobs of stopped runs that a call still holds, and how to say where each is.
        self.abandoned = weakref.WeakKeyDictionary[Job[Any], Callable[[Job[Any]], str]]()

    def pool(self, segment: Segment, run_number: int = 0) -> ThreadPool:
        """The segment's threads, which are the same in every epoch."""
        key = (segment.name, segment.first, run_number)
        if key not in self._pools:
            self._pools[key] = ThreadPool(segment.name, segment.width)
        self._pools[key].size = segment.width
        return self._pools[key]

    def background_loop(self) -> asyncio.AbstractEventLoop:
        if self._background is None or self._background.process != os.getpid():
            self._background = _BackgroundLoop()
        return self._background.loop

    def dismiss(self) -> list[threading.Thread]:
        """Let every thread end when its present call has, without waiting."""
        threads = [thread for pool in list(self._pools.values()) for thread in pool.dismiss()]
        background, self._background = self._background, None
        return [*threads, background.dismiss()] if background else threads

    def close(self, release: Callable[[], list[threading.Thread]]) -> None:
        """End the threads of stopped runs, then `release` what their calls were using."""
        deadline = time.monotonic() + GRACE
        threads: list[threading.Thread] = []
        # A call that was finishing may have started a thread or opened a file, so go round twice.
        for _ in range(2):
            threads += self.dismiss() + release()
            join(threads, deadline - time.monotonic())
        self._warn_abandoned([t.name for t in threads if _is_other_and_alive(t)])

    async def aclose(self, release: Callable[[], list[threading.Thread]]) -> None:
        """`close` that leaves the loop running, and also waits for our tasks on it.

        A cancellation that comes meanwhile is raised at the end.
        """
        loop = asyncio.get_running_loop()
        deadline = time.monotonic() + GRACE
        tasks = [task for task in self.tasks | self.streams if task.get_loop() is loop]
        threads: list[threading.Thread] = []
        cancellation = None

        def unfinished() -> list[str]:
            names = [thread.name for thread in threads if _is_other_and_alive(thread)]
            return names + [task.get_name() for task in tasks if not task.done()]

        with anyio.CancelScope(shield=True):
            for _ in range(2):
                threads += self.dismiss() + release()
                pause = 0.0
                # The end of a thread cannot be awaited without another thread to join it.
                while unfinished() and time.monotonic() < deadline:
                    try:
                        await asyncio.sleep(pause)
                    except asyncio.CancelledError as error:
                        cancellation = error
                    pause = min(0.02, 2 * pause + 0.0001)
        self._warn_abandoned(unfinished())
        if cancellation:
            raise cancellation

    def _warn_abandoned(self, names: list[str]) -> None:
        if names:
            places = (where(job) for job, where in list(self.abandoned.items()))
            doing = next(filter(None, places), "")
            warnings.warn(
                f"asyncloader closed, but abandoned a call that was still running after "
                f"{GRACE:g} s ({', '.join(names)}){f': {doing}' if doing else ''}.",
                RuntimeWarning,
                stacklevel=4,
            )


def _is_other_and_alive(thread: threading.Thread) -> bool:
    return thread.is_alive() and thread is not threading.current_thread()
