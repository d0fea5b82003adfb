"""`max_in_flight`: the step that holds back the reading of the source."""

import contextlib
import functools
import itertools
import math
import queue
import threading
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job, Step
from asyncloader._pipeline.checkpoint import Checkpoint
from asyncloader._pipeline.items import ItemId, lineage
from asyncloader._pipeline.operations import FlatMap, Operation, batch_sizes
from asyncloader._pipeline.stats import PipelineCounters
from asyncloader.errors import OptionError

_DEADLOCK_CHECK = 0.02  # seconds. A check after each piece would slow every pipeline down.


def check_limit(limit: int, operations: Sequence[Operation]) -> None:
    """Refuse a limit that can never fill a batch. After a `flat_map`, only the data can tell."""
    sizes = batch_sizes(itertools.takewhile(lambda op: not isinstance(op, FlatMap), operations))
    if limit < math.prod(sizes):
        raise OptionError(
            f"max_in_flight is {limit}, but one batch may need {' * '.join(map(str, sizes))} "
            f"items of the source. Raise it to {math.prod(sizes)}, or make batches smaller."
        )


class InFlightLimit:
    """Each job of the first run reads one item, and waits here until there is a place for it.

    A delivered item keeps its place until the consumer asks again. So what is read in its place
    comes after the consumer's work on it, such as an update of the policy.

    If all places are held by items that wait in unfilled batches, none will ever be free. One more
    read then tells whether the source has ended, which completes those batches, or the loop fails.
    """

    def __init__(self, limit: int, operations: Sequence[Operation], checkpoint: Checkpoint) -> None:
        self.unfilled: list[list[ItemId]] = []  # what each batch that must wait has gathered
        self._limit = limit
        self._checkpoint = checkpoint
        self._may_deadlock = limit < math.prod(batch_sizes(operations))
        self._extra_job: int | None = None  # the one that reads past the limit
        self._allowed = limit  # items that may have been read by now
        self._held: set[ItemId] = set()  # by the consumer
        self._withheld = 0  # those of them that have left the pipeline
        self._lock = threading.RLock()
        self._wakeups = queue.SimpleQueue[None]()

    def around(
        self, read: list[Step], context: RunContext, counters: PipelineCounters
    ) -> list[Step]:
        """Jobs wait on a thread, so that reading goes on while the consumer blocks the loop."""

        def wait(job: Job[Any]) -> None:
            while job.number >= self._allowed and not context.stopped:
                began = perf_counter()
                with contextlib.suppress(queue.Empty):
                    self._wakeups.get(timeout=_DEADLOCK_CHECK if self._may_deadlock else None)
                counters.held_back += perf_counter() - began
                if self._may_deadlock and self._checkpoint.all_within(self.unfilled, self._limit):
                    self._may_deadlock, self._extra_job = False, job.number
                    return

        context.stop_hooks[functools.partial(self._wakeups.put, None)] = None
        check = [Step("fetch", self._refuse_extra, "inline")] if self._may_deadlock else []
        return [Step("fetch", wait, "threads", 1), *read, *check]

    def _refuse_extra(self, job: Job[Any]) -> Any:
        if job.number == self._extra_job:
            raise OptionError(
                f"max_in_flight is {self._limit}, and what flat_map made of that many items of the "
                "source did not fill a batch. Raise it, make batches smaller, or give them a "
                "max_delay."
            )
        return job.value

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
