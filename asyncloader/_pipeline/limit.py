"""`max_in_flight`: the step that holds back the reading of the source."""

import functools
import queue
import threading
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job, Step
from asyncloader._pipeline.items import ItemId, lineage
from asyncloader._pipeline.stats import PipelineCounters


class InFlightLimit:
    """Each job of the first run reads one item, and waits here until there is a place for it.

    A delivered item keeps its place until the consumer asks again. So what is read in its place
    comes after the consumer's work on it, such as an update of the policy.
    """

    def __init__(self, limit: int) -> None:
        self._allowed = limit  # items that may have been read by now
        self._held: set[ItemId] = set()  # by the consumer
        self._withheld = 0  # those of them that have left the pipeline
        self._lock = threading.RLock()
        self._wakeups = queue.SimpleQueue[None]()

    def step(self, context: RunContext, counters: PipelineCounters) -> Step:
        """It waits on a thread, so that reading goes on while the consumer blocks the loop."""

        def wait(job: Job[Any]) -> None:
            while job.number >= self._allowed and not context.stopped:
                began = perf_counter()
                self._wakeups.get()
                counters.held_back += perf_counter() - began

        context.stop_hooks[functools.partial(self._wakeups.put, None)] = None
        return Step("fetch", wait, "threads", 1)

    def left(self, numbers: list[int]) -> None:
        """These items of the source were delivered or dropped."""
        with self._lock:
            held = len(self._held.intersection(numbers))
            self._withheld += held
            self._allow(len(numbers) - held)

    def hold(self, items: Sequence[ItemId]) -> None:
        """The consumer is about to get these."""
        with self._lock:
            self._held.update(lineage(items))

    def release(self) -> None:
        """The consumer asks for another item."""
        with self._lock:
            count, self._withheld, self._held = self._withheld, 0, set()
            self._allow(count)

    def _allow(self, count: int) -> None:
        self._allowed += count
        if count and self._wakeups.empty():
            self._wakeups.put(None)
