"""What a pipeline counts for each of its steps, and the verdict on those counts."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from time import perf_counter
from types import MappingProxyType
from typing import Any, NamedTuple

from asyncloader._engine.counters import Counters, StageCounter
from asyncloader._engine.job import Job, Step
from asyncloader._engine.job_queue import JobQueue
from asyncloader._stats.advice import HALF_EMPTY, PATIENCE, consumer_seconds
from asyncloader._stats.report import StageStats, Stats
from asyncloader._steps.skip import LISTED
from asyncloader._steps.skip_policy import Skipped


class Description(NamedTuple):
    name: str
    width: int
    workers: str  # for the plan, as in "4 threads"
    advice: str  # for when it is the slowest


class StepCounter(StageCounter):
    """One row of the statistics: the source, or an operation with all its steps."""

    def __init__(self, description: Description, skipped: deque[Skipped]) -> None:
        super().__init__()
        self.description = description
        self.skipped = skipped  # shared by all rows
        self._queues: list[tuple[weakref.ref[JobQueue], int]] = []

    def counting(self, steps: list[Step], *, outputs: bool = True) -> list[Step]:
        """The steps of a new loop, which add to this row. With `outputs`, so do their results."""
        self._queues = []
        return [self._counting(step, outputs and step is steps[-1]) for step in steps]

    def watch(self, queue: JobQueue, step: int) -> None:
        """The jobs that wait there for this step of the plan count as this row's queue."""
        self._queues.append((weakref.ref(queue), step))

    def depth(self) -> int:
        depth = 0
        for reference, step in self._queues:
            if (queue := reference()) is not None:
                depth += queue.waiting_for(step)
        return depth

    def _counting(self, step: Step, last: bool) -> Step:
        work, timed = step.run, not step.timed_elsewhere

        def begin(job: Job[Any]) -> float:
            self.peak_depth = max(self.peak_depth, self.depth() + 1)
            self.waited += (now := perf_counter()) - job.queued
            return now

        def end(job: Job[Any], began: float, value: Any) -> Any:
            if timed:
                self.busy += perf_counter() - began
            if last and not (job.dropped or job.end):
                self.items += job.size
                self.batches += 1
            return value

        def run(job: Job[Any]) -> Any:
            return end(job, begin(job), work(job))

        async def run_async(job: Job[Any]) -> Any:
            return end(job, begin(job), await work(job))

        return replace(step, run=run_async if step.runs_on == "async" else run)


class PipelineCounters:
    """Kept by a pipeline over all of its loops."""

    def __init__(self, descriptions: Iterable[Description]) -> None:
        self.consumer = Counters(of_steps=False)  # of the last run
        self.inner = Counters(of_steps=False)  # of the others
        self.prefetch = 0  # the jobs that the latest loop's runs may hold
        self.held_back = 0.0  # seconds for which `max_in_flight` kept the source from being read
        self._skipped = deque[Skipped](maxlen=LISTED)
        self.rows: dict[str, StepCounter] = {}
        for description in descriptions:
            numbered = (f"{description.name}#{count}" for count in itertools.count(2))
            names = itertools.chain([description.name], numbered)
            name = next(name for name in names if name not in (*self.rows, "consumer"))
            self.rows[name] = StepCounter(description, self._skipped)

    def stats(self, max_in_flight: int | None, kernel: str) -> Stats:
        consumer, rows = self.consumer, self.rows.items()
        stages = {
            name: StageStats(r.items, r.batches, r.busy, r.waited, r.depth(), r.peak_depth)
            for name, r in rows
        }
        plan = ((name, row.description.workers) for name, row in rows)
        return Stats(
            MappingProxyType(stages),
            " | ".join(f"{name} ({workers})" if workers else name for name, workers in plan),
            max_in_flight or self.prefetch,
            consumer.items,
            consumer.batches,
            consumer.consumer_busy,
            consumer.consumer_waited,
            max(consumer.worst_stall, self.inner.worst_stall),
            *self._verdict(max_in_flight),
            tuple(self._skipped),
            kernel,
        )

    def _verdict(self, max_in_flight: int | None) -> tuple[str, str]:
        if not self.consumer.consumer_waited:
            return "consumer", "no item has been delivered yet"
        waited, seconds = consumer_seconds(self.consumer)
        if waited <= PATIENCE * seconds:
            return "consumer", "the pipeline keeps up, so no setting will help"
        occupied = {name: row.busy / row.description.width for name, row in self.rows.items()}
        name = max(occupied, key=occupied.__getitem__)
        if occupied[name] >= HALF_EMPTY * seconds:
            return name, self.rows[name].description.advice
        if self.held_back >= HALF_EMPTY * seconds:
            return name, f"it idles for want of items: raise max_in_flight (now {max_in_flight})"
        return name, (
            "no step is busy all the time, so the cores may be full. If not, batch small items "
            "earlier, or pass in_order=False to a map whose calls are uneven"
        )
