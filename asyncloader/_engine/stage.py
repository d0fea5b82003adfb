"""A stage: an asyncio task with a bounded queue, and the runners that serve that queue."""

import asyncio
from collections.abc import Mapping, Sequence

from asyncloader._engine.context import RunContext
from asyncloader._engine.coroutine_runner import CoroutineRunner
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import StageName
from asyncloader._engine.job_queue import JobQueue
from asyncloader._engine.plan import Segment
from asyncloader._engine.runners import LoopRunner, Runner, ThreadRunner
from asyncloader._engine.wakeup import Wakeup


class Stage:
    """Owns the segments that begin in it. One whose steps are all fused into another has none.

    The task runs the stage's code that belongs on the loop, starts and cancels its coroutines, and
    closes its steps. It is woken by a job for those, by any error, and when the run stops. Threads
    hand their jobs on without it, because a training step may be blocking the loop.
    """

    def __init__(
        self,
        name: StageName,
        segments: Sequence[Segment],
        context: RunContext,
        executors: Executors,
        *,
        capacity: int,
        limiter: asyncio.Semaphore | None,
        run_number: int,
    ) -> None:
        self.name = name
        self.queue = JobQueue(capacity, (s.first for s in segments), context.counters.stages[name])
        self.wakeup = Wakeup()
        self.runners: list[Runner] = []
        self._context = context
        self._tasks = executors.tasks
        for segment in segments:
            parts = (segment, context, self.queue, self.wakeup)
            if segment.runs_on == "async":
                self.runners.append(CoroutineRunner(*parts, limiter if segment.width > 1 else None))
            else:
                kind = LoopRunner if segment.runs_on == "loop" else ThreadRunner
                self.runners.append(kind(*parts, executors, run_number))

    def start(self) -> asyncio.Task[None]:
        """Create the task. It belongs to no scope of the consumer, who may leave at any time."""
        task = asyncio.create_task(self._serve(), name=f"asyncloader.{self.name}")
        self._tasks.add(task)  # the loop itself holds tasks only weakly
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(self._cancelled)  # it may have been, before its first line
        return task

    def attend(self) -> bool:
        """One round of the task's work. True if there was any."""
        worked = False
        for runner in self.runners:
            worked |= runner.attend()
        return worked

    def resize(self, capacity: int, widths: Mapping[int, int]) -> None:
        """Change the queue's capacity, and the widths of segments, given by their first steps."""
        self.queue.capacity = capacity
        for runner in self.runners:
            if (width := widths.get(runner.first, runner.width)) != runner.width:
                runner.resize(width)

    def stop(self) -> None:
        """The run has stopped. Safe from any thread or finalizer."""
        self.queue.clear()
        for runner in self.runners:
            runner.stop()
        # It is told, not cancelled: a cancellation's traceback would tie the run into a cycle.
        self.wakeup.wake()

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while not self._context.stopped:
                self.attend()
                await self.wakeup.wait(loop)
        except Exception as error:
            self._context.abort(error)
        finally:
            self._cancelled()
            for runner in self.runners:
                await runner.finish()

    def _cancelled(self, _: object = None) -> None:
        """Stop the run, unless that is why the task is ending."""
        if not self._context.stopped:
            self._context.stop(f"its {self.name} stage was cancelled, or its event loop ended")
