"""One set of Ray actors, from its start to its end: who takes a task, and who replaces the dead.

Ray's own restarts do not fit: they count a death against every task in the actor's queue, and
hold those tasks for as long as the cluster has no room for the actor.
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
from asyncloader._engine.job import Job, Step
from asyncloader._workers.pool import DEPTH
from asyncloader._workers.ray import cluster
from asyncloader._workers.ray.actor import Reply, WorkerActor
from asyncloader._workers.ray.clock import Clock
from asyncloader.errors import UsageError, WorkerError

_LOOK = 0.05  # seconds between looks at what gives no signal: a start, a shutdown, a loop's end
_GRACE = 0.5  # seconds for a call in progress, which may be writing a file, before it is killed
_PATIENCE = 30.0  # seconds without any actor, before a warning
_FETCH = Step("fetch", id, "remote")


@functools.cache
def actor_class() -> Any:
    return cluster.ray().remote(WorkerActor)


class ActorDied(Exception):
    """A call got no answer, and its actor has been replaced. The cause is Ray's error."""


class Actor:
    def __init__(self, number: int, handle: Any, false_starts: int) -> None:
        self.number = number
        self.handle = handle
        self.false_starts = false_starts  # of those before it, in a row
        self.greeting: futures.Future[None] = handle.greet.remote().future()
        self.clock = Clock()
        self.calls: list[Call] = []
        self.has_answered = False  # until then it may be importing what the dataset needs
        self.suspects = 0  # the calls that it had when it was found dead

    def has_started(self) -> bool:
        return self.greeting.done() and self.greeting.exception() is None

    def failure(self) -> BaseException | None:
        """Why it could not start."""
        return self.greeting.exception() if self.greeting.done() else None


class Call:
    """One try at a task. With `alone`, it shares its actor with no other."""

    actor: Actor
    sent: float
    future: futures.Future[Reply]

    def __init__(self, job: Job, context: RunContext, *, alone: bool) -> None:
        self.job = job
        self.context = context
        self.alone = alone

    def can_join(self, actor: Actor) -> bool:
        # The call of a loop that has ended may be the stuck one that ended it.
        blocked = any(self.alone or other.alone or other.context.stopped for other in actor.calls)
        return actor.has_started() and len(actor.calls) < DEPTH and not blocked


class ActorGroup:
    def __init__(self, count: int, options: dict[str, Any], retries: int) -> None:
        self.connection = cluster.Connection()
        self.edition: tuple[int, list[Any]] | None = None  # the first arguments of `answer`
        self._options = options
        self._retries = retries
        self._changed = threading.Condition()
        self._line: deque[Call] = deque()
        self._open = True
        self._warned = False
        self._dismissed: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._actors = [self._recruit(number) for number in range(count)]
        self.keeper = threading.Thread(target=self._keep, name="asyncloader.actors", daemon=True)
        self.keeper.start()

    def is_sound(self) -> bool:
        """Whether its cluster is still there, and it has given up on no actor."""
        return self.connection.is_open() and not any(map(self._is_hopeless, self._actors))

    def perform(self, call: Call, task: bytes) -> Reply:
        """Send the task when an actor has room, and wait for its reply or `ActorDied`."""
        self._send(call, task)
        try:
            while not futures.wait([call.future], _LOOK).done:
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
            (self._line.appendleft if call.alone else self._line.append)(call)
            try:
                while (actor := self._choose(call, since)) is None:
                    self._changed.wait(_LOOK)
            finally:
                self._line.remove(call)
                if self._line:
                    self._changed.notify_all()
            assert self.edition is not None
            with self.connection.held():
                call.actor, call.sent = actor, time.perf_counter()
                call.future = actor.handle.answer.remote(*self.edition, task).future()
            actor.calls.append(call)

    def _choose(self, call: Call, since: float) -> Actor | None:
        """The actor with least to do, if it is this call's turn."""
        if call.context.stopped:
            raise UsageError("The loop that wanted this batch has ended.")
        if call is not self._line[0]:
            return None
        self._check()
        for actor in self._actors:
            if actor.failure() and not self._is_hopeless(actor):
                self._actors[actor.number] = self._recruit(actor.number, actor.false_starts + 1)
        if all(map(self._is_hopeless, self._actors)):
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

    def _is_hopeless(self, actor: Actor) -> bool:
        return actor.false_starts >= self._retries and actor.failure() is not None

    def _warn_of_no_room(self) -> None:
        if not self._warned:
            self._warned = True
            with self.connection.held() as ray:
                free = ray.available_resources().get("CPU", 0)
            warnings.warn(
                f"No Ray actor has started within {_PATIENCE:g} s, and the loader goes on waiting. "
                f"Each asks for {self._options}, and the cluster has {free:g} CPUs free. Close "
                "other loaders or lower their num_actors, or ask for less in actor_options.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _recruit(self, number: int, false_starts: int = 0) -> Actor:
        with self.connection.held():
            return Actor(number, actor_class().options(**self._options).remote(), false_starts)

    def _replace(self, actor: Actor) -> None:
        with self._changed:
            self._check()
            if self._actors[actor.number] is actor:
                actor.suspects = len(actor.calls)
                self._kill(actor)  # it may only be out of reach
                self._actors[actor.number] = self._recruit(actor.number)

    def _kill(self, actor: Actor) -> None:
        handle, actor.handle = actor.handle, None
        with contextlib.suppress(UsageError), self.connection.held() as ray:
            ray.kill(handle)

    def _keep(self) -> None:
        warn = self._dismissed.get()
        with self._changed:
            self._changed.wait_for(lambda: not any(actor.calls for actor in self._actors), _GRACE)
            self._open, self.edition = False, None
            cut = [call for actor in self._actors if actor.has_answered for call in actor.calls]
        for actor in self._actors:
            self._kill(actor)
        if warn and cut:
            warnings.warn(
                "asyncloader closed, and killed a Ray actor whose call was still running after "
                f"{_GRACE:g} s: {cut[0].context.explain(cut[0].job, _FETCH, None)}.",
                RuntimeWarning,
                stacklevel=1,
            )
