"""The tasks of a run: one for each stage, owned by one detached supervisor."""

import asyncio
import contextlib
import importlib
from collections.abc import Callable, Sequence

import anyio

from asyncloader._engine.job import STAGES, StageName
from asyncloader._engine.runners import Runner
from asyncloader._engine.wakeup import Wakeup, wake

# anyio imports this on first use, which would stall the loop in the first epoch.
with contextlib.suppress(ImportError):
    importlib.import_module("anyio._backends._asyncio")


class Supervisor:
    """Enters and leaves every scope in its own task, so none stays open on the consumer."""

    def __init__(self, loop: asyncio.AbstractEventLoop, tasks: set[asyncio.Task[None]]) -> None:
        self.loop = loop
        self.task: asyncio.Task[None] | None = None
        self.wakeups = {stage: Wakeup() for stage in STAGES}
        self._tasks = tasks  # the loop itself holds tasks only weakly
        self._ending = False
        self._stopped: asyncio.Future[None] = loop.create_future()

    def start(self, runners: Sequence[Runner], stop_run: Callable[[], None]) -> None:
        """Create the tasks. Must be called on the loop."""
        self.task = task = self.loop.create_task(self._supervise(runners, stop_run))
        task.set_name("asyncloader.supervisor")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: stop_run())

    def stop(self) -> None:
        """End the tasks, from any thread or finalizer."""
        wake(self._stopped)

    async def _supervise(self, runners: Sequence[Runner], stop_run: Callable[[], None]) -> None:
        async with anyio.create_task_group() as group:
            for stage in STAGES:
                own = [s for s in runners if s.segment.steps[0].stage == stage]
                group.start_soon(self._serve, stage, own, stop_run, name=f"asyncloader.{stage}")
            try:
                await self._stopped
            finally:
                stop_run()
                # Told, not cancelled: a cancellation's traceback would tie the run into a cycle.
                self._ending = True
                for wakeup in self.wakeups.values():
                    wakeup.ring()

    async def _serve(
        self, stage: StageName, runners: Sequence[Runner], stop_run: Callable[[], None]
    ) -> None:
        wakeup, loop = self.wakeups[stage], self.loop
        try:
            while not self._ending:
                for runner in runners:
                    runner.attend()
                await wakeup.wait(loop)
        finally:
            stop_run()
            with anyio.CancelScope(shield=True):
                for runner in runners:
                    await runner.finish()
