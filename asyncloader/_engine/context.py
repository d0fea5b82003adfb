"""What the stages of one run share: its event loop, and whether it has stopped or failed."""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from asyncloader._engine.counters import Counters
from asyncloader._engine.job import Job, Progress, Step
from asyncloader._engine.wakeup import run_on
from asyncloader._util.exceptions import add_note, raisable, summary

# Says in words where a job is, for the note of an error or for a timeout.
Explain = Callable[[Job[Any], Step, Progress], str]


class RunContext:
    def __init__(
        self,
        counters: Counters,
        explain: Explain,
        loop: asyncio.AbstractEventLoop | None = None,
        *,
        on_callers_loop: bool = False,
        in_order: bool = True,
        ends_on_error: bool = True,
    ) -> None:
        """`loop` runs the stages' tasks. A plan without async steps can do without one."""
        self.counters = counters
        self.explain = explain
        self.loop = loop
        self.on_callers_loop = on_callers_loop
        self.in_order = in_order
        self.stopped = False
        self.stop_reason = ""  # completes "This iterator is closed, because ..."
        self.stop_cause: BaseException | None = None
        self.failed_at: float = math.inf  # no job after this number will be delivered
        self.ends_at: float = math.inf  # the source had nothing for the job of this number
        self.on_failure: Callable[[], None] | None = None
        self.stop_hooks: dict[Callable[[], None], None] = {}  # each is safe to call twice
        self.consumers: set[Callable[[], object]] = set()  # each wakes one that is waiting
        self._ends_on_error = ends_on_error
        self._lock = threading.Lock()

    def stop(self, reason: str = "") -> None:
        """Drop the work in flight, without waiting. Safe from any thread or finalizer.

        If Ctrl-C cuts a call short, the next call does the rest.
        """
        if not self.stopped:
            self.stop_reason, self.stopped, self.on_failure = reason, True, None
        for hook in self.stop_hooks.copy():
            hook()
            self.stop_hooks.pop(hook, None)
        self.wake_consumers()

    def abort(self, error: BaseException) -> None:
        """Stop because the engine itself cannot go on, as when the system has no thread left."""
        self.stop_cause = self.stop_cause or error
        self.stop(f"loading broke down ({summary(error)})")

    @contextlib.contextmanager
    def on_stop(self, cancel: Callable[[], None]) -> Iterator[None]:
        """Call `cancel` if the run stops meanwhile, for work that cannot look at `stopped`."""
        self.stop_hooks[cancel] = None
        try:
            if self.stopped:
                cancel()
            yield
        finally:
            self.stop_hooks.pop(cancel, None)

    def wanted(self, job: Job[Any]) -> bool:
        """Whether further steps should work on the job."""
        unwanted = self.stopped or job.end or job.dropped or job.number > self.failed_at
        return not unwanted and job.error is None

    def fail(
        self, job: Job[Any], step: Step, error: BaseException, progress: Progress | None = None
    ) -> None:
        """Make `error` the job's outcome. Every error of a step comes here, and it never raises."""
        job.error = error = raisable(error)
        job.failed_in = step
        try:
            place = self.explain(job, step, progress or job.progress())
        except Exception:  # it asks the user's dataset for the sample's file
            place = f"in the {step.stage} stage"
        if place:
            add_note(error, f"asyncloader: raised {place}")
        if self._ends_on_error:
            with self._lock:
                self.failed_at = min(self.failed_at, job.number)
            if wake_stages := self.on_failure:
                wake_stages()

    def wait_for(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run a coroutine function to its end, from a thread that has no running loop."""
        assert self.loop is not None
        run_on(self.loop, lambda: self.stopped, work)

    def wake_consumers(self) -> None:
        for wake in self.consumers.copy():
            wake()
            self.consumers.discard(wake)
