"""One set of Ray actors: it assigns tasks to them, and replaces those that die.

Ray's own restarts do not fit: they count a death against every task in the actor's queue, and hold
those tasks for as long as the cluster has no room for the actor.
"""

import contextlib
import functools
import queue
import threading
import time
import warnings
from collections import deque
from concurrent import futures
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job, Progress, Step
from asyncloader._workers.pool import DEPTH
from asyncloader._workers.ray import cluster
from asyncloader._workers.ray.actor import Reply, WorkerActor
from asyncloader._workers.ray.clock import Clock
from asyncloader.errors import UsageError, WorkerError

_POLL = 0.05  # seconds between checks for a start, a shutdown or the end of a loop
_GRACE = 0.5  # seconds for a call in progress, which may be writing a file, before it is killed
_PATIENCE = 30.0  # seconds without any actor, before a warning
_FETCH = Step("fetch", id, "remote")


@functools.cache
def actor_class() -> Any:
    return cluster.ray().remote(WorkerActor)


class ActorDied(Exception):
    """A call got no answer, and its actor has been replaced. The cause is Ray's error."""


class Actor:
    def __init__(self, number: int, handle: Any, failed_starts: int) -> None:
        self.number = number
        self.handle = handle
        self.failed_starts = failed_starts  # how many of its predecessors in a row failed to start
        self.started: futures.Future[None] = handle.ping.remote().future()
        self.clock = Clock()
        self.calls: list[Call] = []
        self.has_answered = False  # until then it may be importing what the dataset needs
        self.calls_at_death = 0

    def has_started(self) -> bool:
        return self.started.done() and self.started.exception() is None

    def failure(self) -> BaseException | None:
        """Why it could not start."""
        return self.started.exception() if self.started.done() else None


class Call:
    """One attempt at a task. With `alone`, it does not share its actor with another call."""

    actor: Actor
    sent: float
    future: futures.Future[Reply]

    def __init__(self, job: Job[Any], context: RunContext, *, alone: bool) -> None:
        self.job = job
        self.context = context
        self.alone = alone

    def can_join(self, actor: Actor) -> bool:
        # A call from a loop that has ended may be stuck, so nothing is queued behind it.
        blocked = any(self.alone or other.alone or other.context.stopped for other in actor.calls)
        return actor.has_started() and len(actor.calls) < DEPTH and not blocked


class ActorGroup:
    def __init__(self, count: int, options: dict[str, Any], retries: int) -> None:
        self.connection = cluster.Connection()
        self.spec: tuple[int, list[Any]] | None = None  # the first arguments of `answer`
        self._options = options
        self._retries = retries
        self._changed = threading.Condition()
        self._waiting: deque[Call] = deque()
        self._open = True
        self._warned = False
        self._dismissed: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._actors = [self._spawn(number) for number in range(count)]
        self.closer = threading.Thread(target=self._close, name="asyncloader.actors", daemon=True)
        self.closer.start()

    def is_healthy(self) -> bool:
        """Whether its cluster is still there, and it has given up on no actor."""
        return self.connection.is_open() and not any(map(self._is_abandoned, self._actors))

    def perform(self, call: Call, task: bytes) -> Reply:
        """Send the task when an actor has room, and wait for its reply or `ActorDied`."""
        self._send(call, task)
        try:
            while not futures.wait([call.future], _POLL).done:
                self._check()
            if (error := call.future.exception()) is not None:
                self._replace(call.actor)
                raise ActorDied from error
            call.actor.has_answered = True
            return call.future.result()
        finally:
            with self._changed:
                call.actor.calls.remove(call)
                self._changed.notify_all()

    def dismiss(self, *, warn: bool = False) -> None:
        """Safe in a finalizer. With `warn`, a call that has to be cut short is reported."""
        self._dismissed.put(warn)

    def _send(self, call: Call, task: bytes) -> None:
        since = time.monotonic()
        with self._changed:
            (self._waiting.appendleft if call.alone else self._waiting.append)(call)
            try:
                while (actor := self._choose(call, since)) is None:
                    self._changed.wait(_POLL)
            finally:
                self._waiting.remove(call)
                if self._waiting:
                    self._changed.notify_all()
            assert self.spec is not None
            with self.connection.locked():
                call.actor, call.sent = actor, time.perf_counter()
                call.future = actor.handle.answer.remote(*self.spec, task).future()
            actor.calls.append(call)

    def _choose(self, call: Call, since: float) -> Actor | None:
        """Return the least busy actor, if this call is first in the queue."""
        if call.context.stopped:
            raise UsageError("The loop that wanted this batch has ended.")
        if call is not self._waiting[0]:
            return None
        self._check()
        for actor in self._actors:
            if actor.failure() and not self._is_abandoned(actor):
                self._actors[actor.number] = self._spawn(actor.number, actor.failed_starts + 1)
        if all(map(self._is_abandoned, self._actors)):
            cause = self._actors[0].failure()
            assert cause is not None
            raise WorkerError(
                "No Ray actor could start. Each node needs this Python, asyncloader and whatever "
                f"actor_options asks for. Ray says: {cluster.reason(cause)}"
            ) from cause
        if time.monotonic() - since > _PATIENCE and not any(map(Actor.has_started, self._actors)):
            self._warn_of_no_room()
        return min(filter(call.can_join, self._actors), key=lambda a: len(a.calls), default=None)

    def _check(self) -> None:
        if not self._open:
            raise UsageError("The loader was closed.")
        self.connection.check()

    def _is_abandoned(self, actor: Actor) -> bool:
        return actor.failed_starts >= self._retries and actor.failure() is not None

    def _warn_of_no_room(self) -> None:
        if not self._warned:
            self._warned = True
            with self.connection.locked() as ray:
                free = ray.available_resources().get("CPU", 0)
            warnings.warn(
                f"No Ray actor has started within {_PATIENCE:g} s, and the loader goes on waiting. "
                f"Each asks for {self._options}, and the cluster has {free:g} CPUs free. Close "
                "other loaders or lower their num_actors, or ask for less in actor_options.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _spawn(self, number: int, failed_starts: int = 0) -> Actor:
        with self.connection.locked():
            return Actor(number, actor_class().options(**self._options).remote(), failed_starts)

    def _replace(self, actor: Actor) -> None:
        with self._changed:
            self._check()
            if self._actors[actor.number] is actor:
                actor.calls_at_death = len(actor.calls)
                self._kill(actor)  # it may only be out of reach
                self._actors[actor.number] = self._spawn(actor.number)

    def _kill(self, actor: Actor) -> None:
        handle, actor.handle = actor.handle, None
        with contextlib.suppress(UsageError), self.connection.locked() as ray:
            ray.kill(handle)

    def _close(self) -> None:
        """Wait for `dismiss`, and then end the workers. The `closer` thread runs this."""
        warn = self._dismissed.get()
        with self._changed:
            self._changed.wait_for(lambda: not any(actor.calls for actor in self._actors), _GRACE)
            self._open, self.spec = False, None
            killed = [call for actor in self._actors if actor.has_answered for call in actor.calls]
        for actor in self._actors:
            self._kill(actor)
        if warn and killed:
            warnings.warn(
                "asyncloader closed, and killed a Ray actor whose call was still running after "
                f"{_GRACE:g} s: {killed[0].context.explain(killed[0].job, _FETCH, Progress())}.",
                RuntimeWarning,
                stacklevel=1,
            )
