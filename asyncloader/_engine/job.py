"""One batch on its way through the stages, and the steps that work on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

StageName = Literal["sampler", "fetch", "collate", "transfer"]
STAGES: tuple[StageName, ...] = ("sampler", "fetch", "collate", "transfer")

# Where a step runs:
# inline:  in whichever thread brings the job, because the work is instant
# loop:    in the stage's task, or in a plain `for` that has no event loop
# threads: on a thread pool
# async:   in child tasks of the stage's task
# copy:    on threads that wait for a device, kept apart so that reads cannot take them all
# remote:  on threads that each wait for a worker in another process
ExecutorKind = Literal["inline", "loop", "threads", "async", "copy", "remote"]

T = TypeVar("T")


@dataclass(slots=True)
class Progress:
    """How far a job is within its present step, for the text of an error or a timeout."""

    offset: int | None = None  # of the sample in hand
    stage: StageName | None = None  # if it is not the step's own, as in a worker
    activity: str = ""  # what a step that has no samples yet is doing
    blocked_by: str = ""  # where the other job is that this one waits behind


class Job(Generic[T]):
    """A batch whose `value` is a `T` so far. One runner has it at a time, so it needs no lock."""

    __slots__ = (
        "__weakref__",
        "at",
        "batches",
        "dropped",
        "end",
        "error",
        "failed_in",
        "last",
        "number",
        "progress",
        "queued",
        "request",
        "size",
        "skipped",
        "value",
    )

    def __init__(self, number: int, value: T, request: Any = None, size: int = 0) -> None:
        self.number = number
        self.value = value
        self.request = request  # what the job was asked to load; opaque to the engine
        self.size = size  # in samples
        self.batches = 1  # or more, if it is a bundle
        self.error: BaseException | None = None
        self.failed_in: Step | None = None
        self.skipped: Sequence[Any] = ()  # the bad samples that it met; opaque to the engine
        self.dropped = False  # nothing of it is left, so later steps pass it on untouched
        self.end = False  # the source had nothing left for it
        self.last = False  # nothing follows it
        self.at = 0  # the number of its present step in the plan
        self.progress: Callable[[], Progress] = Progress  # any thread may call it
        self.queued = 0.0  # when it joined its present queue


@dataclass(frozen=True, slots=True)
class Step:
    """One piece of a stage's work: `run(job)` returns the job's next value.

    An async step's `run` is a coroutine function. With `each` it is called as `run(job, offset)`
    for every sample, and replaces that sample in `job.value` itself.
    """

    stage: StageName
    run: Callable[..., Any]
    runs_on: ExecutorKind
    # How many calls may run at once. With 1, jobs also come in order. None takes its neighbour's.
    width: int | None = None
    each: bool = False
    user_code: bool = False
    reuses_buffers: bool = False  # its next call may overwrite the value that it returned
    # On OutOfMemory it has changed nothing, and can be run again. It needs width 1, or later jobs
    # could take the memory that the next one waits for.
    awaits_memory: bool = False
    # Called once, where the step runs, when the run stops. It is async if the step is.
    close: Callable[[], Any] | None = None
    label: str = ""  # its own name, or its device or workers, for messages and the printed plan
    timed_elsewhere: bool = False  # it waits for a worker, which reports the time of the real work
