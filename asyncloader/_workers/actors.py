"""Workers that are the actors of a Ray cluster."""

import functools
import hashlib
import pickle
import threading
from typing import Any

from asyncloader._engine.flow import Flow
from asyncloader._engine.job import Job
from asyncloader._errors import UsageError, WorkerError, require, summary
from asyncloader._ray_executor import RayExecutor
from asyncloader._workers import wire
from asyncloader._workers.host import Host, Recipe
from asyncloader._workers.pool import Answer, Exchange, Pool, packed

_LOOK = 0.1  # seconds between looks at whether an answer is still wanted


class Loader:
    """The actor. Each task says where the recipe is, so a restarted one needs no setting up."""

    def __init__(self) -> None:
        self._host = Host()

    def answer(self, edition: int, recipe: list[Any], task: bytes) -> bytes:
        return self._host.answer(edition, functools.partial(_fetch, *recipe), task)


def _fetch(reference: Any) -> Recipe:
    data, buffers = _ray().get(reference)
    # The object store's arrays are read-only, which a dataset does not expect of its own.
    recipe: Recipe = wire.unpack(data, [buffer.copy() for buffer in buffers])
    return recipe


class Actors(Pool):
    def __init__(self, executor: RayExecutor, count: int) -> None:
        self.count = count
        self._ray = _ray()
        self._executor = executor
        self._lock = threading.Lock()
        self._actors: list[Any] = []
        self._loads = [0] * count
        self._edition, self._reference = 0, None

    def __str__(self) -> str:
        return f"{self.count} Ray actor{'s' * (self.count != 1)}"

    def open(self, recipe: Recipe) -> Exchange:
        ray, executor = self._ray, self._executor
        if not ray.is_initialized():
            raise UsageError("RayExecutor starts no cluster. Call ray.init() before the loop.")
        with self._lock:
            if not self._actors:
                options = {"num_cpus": 1, "max_restarts": -1, **(executor.actor_options or {})}
                kind = ray.remote(**options, max_task_retries=executor.retries)(Loader)
                self._actors = [kind.remote() for _ in range(self.count)]
            new = packed(recipe, has_earlier=self._reference is not None)
            if new and ((edition := _digest(new)) != self._edition or self._reference is None):
                self._edition, self._reference = edition, ray.put(tuple(new))
            return functools.partial(self._exchange, self._actors, self._edition, self._reference)

    def dismiss(self) -> list[threading.Thread]:
        """Ray ends an actor when its last handle is gone, but lets a call that is stuck go on."""
        actors, self._actors, self._reference = self._actors, [], None
        if not (actors and any(self._loads)):
            return []
        thread = threading.Thread(target=self._kill, args=[actors], name="asyncloader.ray")
        thread.daemon = True
        thread.start()
        return [thread]

    def _kill(self, actors: list[Any]) -> None:
        for actor in actors:
            if self._ray.is_initialized():
                self._ray.kill(actor)

    def _exchange(
        self, actors: list[Any], edition: int, reference: Any, task: bytes, job: Job, flow: Flow
    ) -> Answer:
        ray = self._ray
        with self._lock:
            number = self._loads.index(min(self._loads))
            self._loads[number] += 1
        try:
            pending = actors[number].answer.remote(edition, [reference], task)
            # A task of a loop that has ended still counts towards the bound, until it is done.
            while not ray.wait([pending], timeout=_LOOK)[0]:
                if actors is not self._actors:
                    raise UsageError("The loader was closed.")
            reply = ray.get(pending)
        except ray.exceptions.RayError as error:
            raise WorkerError(
                f"Ray could not load this batch, with retries={self._executor.retries}: "
                f"{summary(error)}"
            ) from error
        finally:
            with self._lock:
                self._loads[number] -= 1
        return Answer(pickle.loads(reply), number, {})


def _digest(source: wire.Packed) -> int:
    digest = hashlib.sha256(source.data)
    for buffer in source.buffers:
        digest.update(buffer.data)
    return int.from_bytes(digest.digest()[:16])


def _ray() -> Any:
    return require("ray", purpose="RayExecutor", install='"asyncloader[ray]"')
