"""The actors of a Ray cluster, as the loader sees them."""

import functools
import hashlib
import pickle
import threading
import weakref
from time import perf_counter

import numpy as np

from asyncloader._dtypes import Array
from asyncloader._engine.flow import Flow
from asyncloader._engine.job import Job
from asyncloader._errors import OptionError, WorkerError
from asyncloader._ray_executor import RayExecutor
from asyncloader._workers import cluster, wire
from asyncloader._workers.actor import Reply
from asyncloader._workers.host import Recipe, Result
from asyncloader._workers.pool import Answer, Exchange, Pool, packed
from asyncloader._workers.troupe import Call, Lost, Troupe, actor_class
from asyncloader.memory import HostMemory, Pooled
from asyncloader.memory._lease import lease


class Actors(Pool):
    def __init__(self, executor: RayExecutor, count: int) -> None:
        self.count = count
        self._retries = executor.retries
        self._options = {"num_cpus": 1, **(executor.actor_options or {})}
        kind = actor_class()
        try:
            kind.options(**self._options)
        except (TypeError, ValueError) as error:
            raise OptionError(f"Ray refuses these actor_options: {error}") from error
        self._lock = threading.Lock()
        self._troupe: Troupe | None = None
        self._memory = Pooled(HostMemory())

    def __str__(self) -> str:
        return f"{self.count} Ray actor{'s' * (self.count != 1)}"

    def open(self, recipe: Recipe) -> Exchange:
        with self._lock:
            troupe = self._troupe
            if troupe is None or not troupe.is_sound():
                for keeper in self.dismiss():
                    keeper.join()  # references of an earlier cluster can look like the next one's
                troupe = Troupe(self.count, self._options, self._retries)
                self._dismiss = weakref.finalize(self, troupe.dismiss)
                self._troupe = troupe  # it starts up while we pickle
            earlier = troupe.edition
            if new := packed(recipe, has_earlier=earlier is not None):
                digest = _digest(new)
                if earlier is None or earlier[0] != digest:
                    with troupe.connection.held() as ray:
                        troupe.edition = digest, [ray.put(tuple(new))]
            return functools.partial(self._exchange, troupe)

    def close(self) -> list[threading.Thread]:
        if troupe := self._troupe:
            troupe.dismiss(warn=True)
        return self.dismiss()

    def dismiss(self) -> list[threading.Thread]:
        troupe, self._troupe = self._troupe, None
        if troupe is None:
            return []
        self._dismiss()
        self._memory.release()
        return [troupe.keeper]

    def _exchange(self, troupe: Troupe, task: bytes, job: Job, flow: Flow) -> Answer:
        """A death counts against a task only if no other can have caused it."""
        call, deaths = Call(job, flow, alone=False), 0
        while True:
            try:
                return self._answer(call, troupe.perform(call, task))
            except Lost as lost:
                deaths += call.actor.suspects == 1
                if deaths > self._retries and (cause := lost.__cause__):
                    raise WorkerError(
                        f"A Ray actor died on this batch, and retries={self._retries} allows no "
                        "further try. loader.load_state_dict(loader.state_dict()) makes the next "
                        f"loop go on from here. Ray says: {cluster.reason(cause)}"
                    ) from cause
            call = Call(job, flow, alone=True)

    def _answer(self, call: Call, reply: Reply) -> Answer:
        shift = call.actor.clock.observe(call.sent, reply.began, reply.ended, perf_counter())
        result: Result = pickle.loads(reply.result, buffers=map(self._own, reply.buffers))
        spans = [(stage, began + shift, ended + shift) for stage, began, ended in result.spans]
        return Answer(result._replace(spans=spans), call.actor.number, {})

    def _own(self, stored: Array) -> memoryview:
        """A copy, since a batch is writable and must not keep the object store full."""
        slab = lease(self._memory, len(stored))
        np.copyto(slab, stored)
        return slab.data


def _digest(source: wire.Packed) -> int:
    digest = hashlib.sha256(source.data)
    for buffer in source.buffers:
        digest.update(buffer.data)
    return int.from_bytes(digest.digest()[:16])
