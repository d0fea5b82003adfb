"""The actors of a Ray cluster, as the loader sees them."""

import functools
import pickle
import threading
import weakref
from time import perf_counter
from typing import Any

import numpy as np

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job
from asyncloader._steps.ray_executor import RayExecutor
from asyncloader._util.dtypes import Array
from asyncloader._workers import pickling
from asyncloader._workers.core import Result, Task, WorkerSpec
from asyncloader._workers.pool import Answer, Exchange, WorkerPool, fingerprint, packed, packed_task
from asyncloader._workers.ray import cluster
from asyncloader._workers.ray.actor import Reply
from asyncloader._workers.ray.group import ActorDied, ActorGroup, Call, actor_class
from asyncloader.errors import OptionError, WorkerError
from asyncloader.memory import HostMemory, Pooled
from asyncloader.memory._lease import lease


class ActorPool(WorkerPool):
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
        self._group: ActorGroup | None = None
        self._memory = Pooled(HostMemory())

    def __str__(self) -> str:
        return f"{self.count} Ray actor{'s' * (self.count != 1)}"

    def open(self, spec: WorkerSpec, context: RunContext) -> Exchange:
        with self._lock:
            group = self._group
            if group is None or not group.is_healthy():
                for closer in self.dismiss():
                    closer.join()  # references of an earlier cluster can look like the next one's
                group = ActorGroup(self.count, self._options, self._retries)
                self._dismiss = weakref.finalize(self, group.dismiss)
                self._group = group  # it starts up while we pickle
            earlier, mark = group.spec, fingerprint(spec, local=False)
            if earlier is None or mark is None or mark != self._fingerprint:
                new = packed(spec, has_earlier=earlier is not None, local=False)
                if new and (digest := pickling.digest(new)) != (earlier and earlier[0]):
                    with group.connection.locked() as ray:
                        group.spec = digest, [ray.put(tuple(new))]
                self._fingerprint = mark
            return functools.partial(self._exchange, group)

    def dismiss(self) -> list[threading.Thread]:
        group, self._group = self._group, None
        if group is None:
            return []
        self._dismiss()
        self._memory.release()
        return [group.closer]

    def _exchange(
        self, group: ActorGroup, task: Task, job: Job[Any], context: RunContext
    ) -> Answer:
        """Retry until an actor answers. A death counts only if the actor had no other task."""
        call, data, deaths = Call(job, context, alone=False), packed_task(task), 0
        while True:
            try:
                return self._answer(call, group.perform(call, data))
            except ActorDied as died:
                deaths += call.actor.calls_at_death == 1
                if deaths > self._retries and (cause := died.__cause__):
                    raise WorkerError(
                        f"A Ray actor died on this batch, and retries={self._retries} allows no "
                        "further try. loader.load_state_dict(loader.state_dict()) makes the next "
                        f"loop go on from here. Ray says: {cluster.reason(cause)}"
                    ) from cause
            call = Call(job, context, alone=True)

    def _answer(self, call: Call, reply: Reply) -> Answer:
        shift = call.actor.clock.observe(call.sent, reply.began, reply.ended, perf_counter())
        result: Result = pickle.loads(reply.result, buffers=map(self._copy, reply.buffers))
        spans = [(stage, began + shift, ended + shift) for stage, began, ended in result.spans]
        return Answer(result._replace(spans=spans), call.actor.number, {})

    def _copy(self, stored: Array) -> memoryview:
        """Copy a buffer, since a batch must be writable and must not fill the object store."""
        slab = lease(self._memory, len(stored))
        np.copyto(slab, stored)
        return slab.data
