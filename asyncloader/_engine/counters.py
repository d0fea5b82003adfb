"""What the engine counts. Threads add to it without a lock, since it only informs."""

import threading
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from time import perf_counter, process_time, thread_time
from typing import Any, NamedTuple

from asyncloader._engine.job import STAGES, Job, StageName, Step
from asyncloader._engine.plan import Segment

_CPU_EVERY = 4  # jobs; reading a thread's CPU time is a system call


class StageCounter:
    __slots__ = ("batches", "busy", "items", "peak_depth", "waited")

    def __init__(self) -> None:
        self.items = 0
        self.batches = 0
        self.busy = 0.0  # seconds inside the stage's steps, summed over its workers
        self.waited = 0.0  # seconds that batches spent in its queue
        self.peak_depth = 0


class Utilization:
    """How full one segment has been. A stage may be spread over several."""

    __slots__ = ("calls", "cpu", "occupied", "sampled")

    def __init__(self, steps: int) -> None:
        # For each step, its busy seconds divided by the width at the time. The segment is full
        # when their sum keeps pace with the clock.
        self.occupied = [0.0] * steps
        self.sampled = 0.0  # the part of that sum which is from jobs whose CPU time was taken
        self.cpu = 0.0
        self.calls = 0  # of coroutines, that have ended


class Span(NamedTuple):
    track: str  # who did it
    name: str
    began: float
    ended: float
    job: int
    samples: int


class Counters:
    """Kept by a loader over all of its runs."""

    def __init__(self, *, of_steps: bool = True) -> None:
        """Without `of_steps`, plain steps are not timed, which suits a run with no `stats()`."""
        self.of_steps = of_steps
        self.stages: dict[StageName, StageCounter] = {stage: StageCounter() for stage in STAGES}
        self.items = 0
        self.batches = 0
        self.consumer_busy = 0.0  # seconds between a delivery and the next request
        self.consumer_waited = 0.0
        self.first_wait = 0.0  # the part of that which went into starting up
        self.starved = 0.0  # the part spent idle, after the first batch of a run
        self.worst_stall = 0.0  # the longest that we kept the consumer's event loop to ourselves
        self.on_callers_loop = False  # whether the latest run's tasks are on that loop
        self.spans: deque[Span] | None = None  # while a timeline is recorded
        self._utilizations: dict[tuple[int, str, int], Utilization] = {}
        self._wall = self._cpu = 0.0
        self._since: tuple[float, float] | None = None

    def utilization(self, segment: Segment) -> Utilization:
        key = (segment.first, segment.runs_on, len(segment.steps))
        return self._utilizations.setdefault(key, Utilization(len(segment.steps)))

    def span(
        self, name: str, began: float, ended: float, job: int, samples: int, track: str = ""
    ) -> None:
        """Add to the timeline, if there is one. The track is this thread's unless it is given."""
        if (spans := self.spans) is not None:
            track = track or threading.current_thread().name.removeprefix("asyncloader.")
            spans.append(Span(track, name, began, ended, job, samples))

    def worker_span(
        self, stage: StageName, began: float, ended: float, job: Job[Any], worker: int
    ) -> None:
        """Count work that a worker in another process has reported."""
        self.stages[stage].busy += ended - began
        self.span(stage, began, ended, job.number, job.size, f"worker {worker}")

    def stalled(self, seconds: float) -> None:
        self.worst_stall = max(self.worst_stall, seconds)

    def start_clock(self, *, on_callers_loop: bool) -> None:
        self._since, self.on_callers_loop = (perf_counter(), process_time()), on_callers_loop

    def stop_clock(self) -> None:
        (self._wall, self._cpu), self._since = self.clock(), None

    def clock(self) -> tuple[float, float]:
        """Seconds for which runs have lasted, and the CPU time of the whole process in them."""
        if (since := self._since) is None:
            return self._wall, self._cpu
        return self._wall + perf_counter() - since[0], self._cpu + process_time() - since[1]

    @types.coroutine
    def watching(self, work: Coroutine[Any, Any, None]) -> Generator[Any, Any, None]:
        """Await `work`, and count how long it runs from one suspension to the next."""
        resume, value = work.send, None
        while True:
            began = perf_counter()
            try:
                awaited = resume(value)
            except StopIteration:
                return
            finally:
                value = None  # an error would be in a cycle with this frame
                if (held := perf_counter() - began) > self.worst_stall and self.on_callers_loop:
                    self.worst_stall = held
            try:
                resume, value = work.send, (yield awaited)
            except BaseException as error:
                resume, value = work.throw, error


class SegmentCounter:
    """Adds the work of one segment to the counters."""

    def __init__(self, counters: Counters, segment: Segment) -> None:
        self.width = segment.width
        self._counters = counters
        self._segment = segment
        self._first = segment.first
        self._utilization = counters.utilization(segment)
        following = [*(step.stage for step in segment.steps[1:]), segment.next_stage]
        # For each step: its stage's counter, and those of the stages that a job has then left.
        self._steps = [
            (step, counters.stages[step.stage], [counters.stages[s] for s in _left(step, after)])
            for step, after in zip(segment.steps, following, strict=True)
        ]

    def step_done(self, job: Job[Any], began: float) -> float:
        """Count the job's present step. Returns the time."""
        ended, number = perf_counter(), job.at - self._first
        step, own, left = self._steps[number]
        self._utilization.occupied[number] += (ended - began) / self.width
        if not step.timed_elsewhere:
            own.busy += ended - began
            if self._counters.spans is not None and not job.end:
                self._counters.span(step.stage, began, ended, job.number, job.size)
        if not job.end:
            for counter in left:
                counter.items += job.size
                counter.batches += job.batches
        return ended

    def sampling_cpu(self, work: Callable[[Job[Any]], bool], job: Job[Any]) -> bool:
        """Call `work`, and for some jobs take its CPU time, which tells computing from waiting."""
        if job.number % _CPU_EVERY:
            return work(job)
        began, cpu = perf_counter(), thread_time()
        result = work(job)
        self._utilization.cpu += thread_time() - cpu
        self._utilization.sampled += (perf_counter() - began) / self.width
        return result

    def call_done(self, step: int, began: float) -> None:
        """Count one call of an async step, given by its place in the segment."""
        seconds = perf_counter() - began
        self._steps[step][1].busy += seconds
        self._utilization.occupied[step] += seconds / self.width
        self._utilization.calls += not step

    def calls_done(self, job: Job[Any], began: float) -> None:
        """Count a job whose async calls have all ended."""
        name = self._segment.name
        self._counters.span(name, began, perf_counter(), job.number, job.size, f"{name} coroutines")
        for counter in self._steps[-1][2]:
            counter.items += job.size
            counter.batches += job.batches


def _left(step: Step, next_stage: StageName | None) -> tuple[StageName, ...]:
    return STAGES[STAGES.index(step.stage) : STAGES.index(next_stage) if next_stage else None]
