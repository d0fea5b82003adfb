"""What the engine counts. Lanes add to these without a lock; they only inform."""

import threading
import types
from collections import deque
from collections.abc import Coroutine, Generator
from time import perf_counter, process_time
from typing import Any, NamedTuple

from asyncloader._engine.job import STAGES, Job, StageName
from asyncloader._engine.plan import Segment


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
        # For each step, its busy seconds over the width at the time: the segment is full when
        # their sum keeps pace with the clock.
        self.occupied = [0.0] * steps
        self.sampled = 0.0  # the part of that sum which is from jobs whose CPU time was taken
        self.cpu = 0.0
        self.calls = 0  # that have ended, in the async lane


class Span(NamedTuple):
    track: str  # who did it
    name: str
    began: float
    ended: float
    job: int
    samples: int


class Counters:
    """Kept by a loader over all of its runs."""

    def __init__(self) -> None:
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
        self._meters: dict[tuple[int, str, int], Utilization] = {}
        self._wall = self._cpu = 0.0
        self._since: tuple[float, float] | None = None

    def meter(self, segment: Segment) -> Utilization:
        key = (segment.first, segment.runs_on, len(segment.steps))
        return self._meters.setdefault(key, Utilization(len(segment.steps)))

    def span(self, name: str, began: float, ended: float, job: Job, track: str = "") -> None:
        """Add to the timeline, if there is one. The track is this thread's unless it is given."""
        if (spans := self.spans) is not None:
            track = track or threading.current_thread().name.removeprefix("asyncloader.")
            spans.append(Span(track, name, began, ended, job.number, job.size))

    def stalled(self, seconds: float) -> None:
        self.worst_stall = max(self.worst_stall, seconds)

    def start_clock(self) -> None:
        self._since = perf_counter(), process_time()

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
