"""The bounded queue in front of a stage."""

from collections.abc import Iterable
from time import perf_counter
from typing import Any

from asyncloader._engine.counters import StageCounter
from asyncloader._engine.job import Job


class JobQueue:
    """Holds up to `capacity` jobs, each of which waits for one of the stage's `steps`.

    A job's place is reserved when the job is issued and released when it is delivered. So `put`
    never waits, and a thread can hand a job on while the event loop is blocked.
    """

    def __init__(self, capacity: int, steps: Iterable[int], counter: StageCounter) -> None:
        self.capacity = capacity
        self.reserved = 0
        self._waiting: dict[int, dict[int, Job[Any]]] = {step: {} for step in steps}
        self._taken = dict.fromkeys(self._waiting, 0)
        self._counter = counter

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values()))

    def waiting_for(self, step: int) -> int:
        return len(self._waiting[step])

    def put(self, job: Job[Any]) -> None:
        job.queued = perf_counter()
        self._waiting[job.at][job.number] = job
        if (depth := sum(map(len, self._waiting.values()))) > self._counter.peak_depth:
            self._counter.peak_depth = depth

    def take(self, step: int, *, in_turn: bool) -> Job[Any] | None:
        """The oldest job that waits for the step. `in_turn` lets none overtake a missing one."""
        if not (jobs := self._waiting[step]):
            return None
        job = jobs.pop(self._taken[step] if in_turn else min(jobs, default=-1), None)
        if job is not None:
            self._taken[step] += 1
            self._counter.waited += perf_counter() - job.queued
        return job

    def clear(self) -> None:
        for jobs in self._waiting.values():
            jobs.clear()
