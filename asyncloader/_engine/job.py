"""One batch on its way through the stages, and the steps that work on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

StageName = Literal["sampler", "fetch", "collate", "transfer"]
STAGES: tuple[StageName, ...] = ("sampler", "fetch", "collate", "transfer")

# inline:  instant work, done by whichever thread brings the job
# loop:    done by the stage's task, or by a consumer that would otherwise wait for it
# threads: our own threads
# async:   coroutines on the hosting loop
# copy:    the threads that wait for a device, kept apart so that reads cannot take them all
# remote:  threads that each wait for a worker in another process
# delivery: one last step, which finishes each part of a bundle as the consumer takes it
ExecutorKind = Literal["inline", "loop", "threads", "async", "copy", "remote", "delivery"]


class Job:
    """Belongs to one station at a time, so its fields need no lock."""

    __slots__ = (
        "__weakref__",
        "at",
        "end",
        "error",
        "failed_in",
        "last",
        "last_try",
        "number",
        "parts",
        "progress",
        "queued",
        "request",
        "size",
        "skipped",
        "value",
        "void",
    )

    def __init__(self, number: int) -> None:
        self.number = number
        self.request: Any = None  # what the first step drew; opaque to the engine
        self.size = 0  # samples
        self.parts: Sequence[Job] = ()  # if it is a bundle: the jobs to deliver in its place
        self.value: Any = None
        self.error: BaseException | None = None
        self.failed_in: Step | None = None
        self.skipped: Sequence[Any] = ()  # the bad samples that it met; opaque to the engine
        self.void = False  # none of its samples is left, so it passes the other steps untouched
        self.end = False  # the source had nothing left for it
        self.last = False  # the source knows that nothing follows it
        self.at = 0  # the number of its present step in the plan
        self.progress: Any = None  # has `offset`, the sample in hand, during a per-sample step
        self.queued = 0.0  # when it joined its present queue
        self.last_try = False  # waiting cannot free any more memory for it


@dataclass(frozen=True, slots=True)
class Step:
    """One piece of a stage's work.

    `run(job)` changes the job in place. In the async lane it is a coroutine function, and with
    `each` it is called as `run(job, offset)` for every sample.
    """

    stage: StageName
    run: Callable[..., Any]
    runs_on: ExecutorKind
    # Calls at once. With 1, jobs also come in order. None takes the width of its neighbour.
    width: int | None = None
    each: bool = False
    # On OutOfMemory it has changed nothing, and can be run again. Needs width 1: otherwise later
    # jobs could take the memory that the next one waits for.
    awaits_memory: bool = False
    # Called in the step's lane when the run stops. A coroutine function in the async lane.
    close: Callable[[], Any] | None = None
    where: str = ""  # the device or the workers, for the printed plan
    times_itself: bool = False  # it mostly waits, and adds the real work to the counters itself
