"""The interface that process pools and Ray pools share."""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import summary
from asyncloader._workers import pickling
from asyncloader._workers.core import Result, Task, WorkerSpec
from asyncloader.datasets._constant import functions_over_constants
from asyncloader.errors import OptionTypeError, WorkerError

DEPTH = 2  # tasks that a worker has at once, so that it never waits for the next


class Answer(NamedTuple):
    result: Result
    worker: int
    pinned: dict[int, Array]  # page-locked slabs under the result's arrays, by address


# Sends a task and waits for the answer. `DEPTH` threads per worker may call it at once.
Exchange = Callable[[Task, Job[Any], RunContext], Answer]


class WorkerPool(ABC):
    """Starts its workers when they are first needed, and keeps them until `dismiss`."""

    count: int
    # Whether `open` is called on the caller's thread as a run is planned, or by its first job.
    opens_in_caller = False
    _group: Any = None  # the running workers
    _fingerprint: int | None = None  # of the spec that they have

    @abstractmethod
    def open(self, spec: WorkerSpec, context: RunContext) -> Exchange:
        """Make the workers ready for a run, with the dataset as it is now."""

    def opener(self, spec: WorkerSpec, context: RunContext) -> Callable[[], Exchange | None]:
        """A function that opens the pool once for this run. It gives None after the run's end."""
        lock, held = threading.Lock(), list[Exchange]()
        context.stop_hooks[held.clear] = None  # an exchange holds a copy of the dataset

        def opened() -> Exchange | None:
            with lock:
                if not (held or context.stopped):  # it must not start workers after `close`
                    held.append(self.open(spec, context))
                if context.stopped:
                    held.clear()
                return next(iter(held), None)

        if self.opens_in_caller:
            opened()
        return opened

    @abstractmethod
    def dismiss(self) -> list[threading.Thread]:
        """End the workers without waiting, and return threads to join. Safe in a finalizer."""

    def close(self) -> list[threading.Thread]:
        """Like `dismiss`, but the user asked for it, so it may warn of calls that it kills."""
        if group := self._group:
            group.dismiss(warn=True)
        return self.dismiss()


def packed_task(task: Task, classes: pickling.InheritedClasses | None = None) -> bytes:
    try:
        return pickling.pack(task, inherited=classes)
    except Exception as error:
        raise WorkerError(
            f"These samples cannot be pickled, so they cannot go to a worker ({summary(error)}). "
            'Let the stream yield arrays and plain values, or pass executor="thread".'
        ) from error


def fingerprint(spec: WorkerSpec, *, local: bool) -> int | None:
    """A digest of all that can change in the spec, if that leaves out the dataset."""
    if (functions := functions_over_constants(spec.dataset)) is None:
        return None
    try:
        rest = spec._replace(dataset=(id(spec.dataset), functions))
        return pickling.digest(pickling.pack_apart(rest, local=local))
    except Exception:  # `packed` reports it
        return None


def packed(spec: WorkerSpec, *, has_earlier: bool, local: bool) -> pickling.Packed | None:
    """Pickle the spec. Return None if that fails but the workers have an earlier one."""
    try:
        return pickling.pack_apart(spec, local=local)
    except Exception as error:
        if not has_earlier:
            raise OptionTypeError(
                "Each worker gets a pickled copy of the dataset and the functions, and these "
                f"cannot be pickled ({summary(error)}). Open files and connections on first use "
                "instead of in __init__, or leave them out in __getstate__. Or pass "
                'executor="thread" or executor="fork", which pickle neither.'
            ) from error
        warnings.warn(
            f"The dataset can no longer be pickled ({summary(error)}), so the workers keep the "
            "copy that they have, and do not see changes made to it since.",
            RuntimeWarning,
            stacklevel=1,
        )
        return None
