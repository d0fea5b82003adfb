"""What the stations of one run share."""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Iterator

from asyncloader._engine.counters import Counters
from asyncloader._engine.job import Job, Step
from asyncloader._util.exceptions import add_note

# The note for an error or a timeout, from the job, its step and the offset of the sample if known.
Explain = Callable[[Job, Step, int | None], str]


class RunContext:
    def __init__(
        self,
        counters: Counters,
        explain: Explain,
        in_order: bool,
        *,
        goes_on: bool = False,
        one_window: bool = True,
    ) -> None:
        """`goes_on`: a failed job does not end the run. `one_window`: async steps share a bound."""
        self.one_window = one_window
        self._goes_on = goes_on
        self.counters = counters
        self.explain = explain
        self.in_order = in_order
        self.stopped = False
        self.failed_at: float = math.inf  # no job after this number will be delivered
        self.waiters: list[Callable[[], object]] = []
        self._lock = threading.Lock()
        self._cancels: set[Callable[[], None]] = set()

    def stop(self) -> None:
        """Safe from any thread or finalizer."""
        self.stopped = True
        for cancel in self._cancels.copy():
            cancel()

    @contextlib.contextmanager
    def on_stop(self, cancel: Callable[[], None]) -> Iterator[None]:
        """Call `cancel` if the run stops meanwhile, for work that cannot look at `stopped`."""
        self._cancels.add(cancel)
        try:
            if self.stopped:
                cancel()
            yield
        finally:
            self._cancels.discard(cancel)

    def wanted(self, job: Job) -> bool:
        """Whether further steps should work on the job."""
        return job.number < self.failed_at and not (job.end or job.void) and job.error is None

    def fail(self, job: Job, step: Step, offset: int | None, error: BaseException) -> None:
        """Make `error` the job's outcome."""
        error = raisable(error)
        job.error, job.failed_in = error, step
        if not self._goes_on:
            with self._lock:
                self.failed_at = min(self.failed_at, job.number)
        if place := self.explain(job, step, offset):
            add_note(error, f"asyncloader: raised {place}")

    def ring(self) -> None:
        """Wake every waiting consumer."""
        waiters = self.waiters
        while waiters:
            try:
                waiter = waiters.pop()
            except IndexError:
                return
            waiter()


def raisable(error: BaseException) -> BaseException:
    """`error`, unless it would look like the end of the data or the consumer's own cancellation."""
    if not isinstance(error, StopIteration | StopAsyncIteration | asyncio.CancelledError):
        return error
    wrapped = RuntimeError(f"User code raised {type(error).__name__} while loading a batch.")
    wrapped.__cause__ = error
    return wrapped
