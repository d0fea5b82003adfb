"""Worker processes on this machine, as the loader sees them."""

import functools
import itertools
import os
import pickle
import signal
import threading
import weakref
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job, Progress
from asyncloader._workers import pickling
from asyncloader._workers.core import CANCELLED, Task, WorkerSpec
from asyncloader._workers.pool import Answer, Exchange, WorkerPool, fingerprint, packed, packed_task
from asyncloader._workers.process import fork, forkserver
from asyncloader._workers.process.group import Channel, ProcessGroup
from asyncloader._workers.process.slabs import BatchMemory, SlabOffers
from asyncloader._workers.process.spec_file import SpecFile
from asyncloader._workers.process.worker import Message, Reply, serve
from asyncloader.errors import WorkerError

_serials = itertools.count(1)


class _LocalPool(WorkerPool):
    """With `gpu`, batches arrive in memory that is pinned for it."""

    def __init__(self, count: int, gpu: int | None) -> None:
        self.count = count
        self._gpu = gpu

    def __str__(self) -> str:
        return f"{self.count} process{'es' * (self.count != 1)}"


class ProcessPool(_LocalPool):
    """Workers from the fork server, which get each version of the spec as a pickle."""

    def __init__(self, count: int, gpu: int | None) -> None:
        super().__init__(count, gpu)
        self._lock = threading.Lock()
        self._group: ProcessGroup | None = None
        self._latest: _LoadedSpec | None = None

    def open(self, spec: WorkerSpec, context: RunContext) -> Exchange:
        with self._lock:
            group, latest = self._group, self._latest
            if group is None or not group.is_healthy():
                self.dismiss()
                # It starts up while we pickle.
                group = ProcessGroup(self.count, BatchMemory(self._gpu), forkserver.start, serve)
                self._dismiss = weakref.finalize(self, group.dismiss)
                self._group, self._latest = group, latest
            file, mark = latest.spec_file if latest else None, fingerprint(spec, local=True)
            if file is None or mark is None or mark != self._fingerprint:
                new = packed(spec, has_earlier=file is not None, local=True)
                if new and not (file and pickling.same(new, file.packed)):
                    file = SpecFile(new)
                self._fingerprint = mark
            if latest is None or latest.group is not group or latest.spec_file is not file:
                latest = _LoadedSpec(group, file)
            if self._group is group:  # unless the loader was closed meanwhile
                self._latest = latest
            return latest.exchange

    def dismiss(self) -> list[threading.Thread]:
        group, self._group, self._latest = self._group, None, None
        if group is None:
            return []
        self._dismiss()
        return [group.closer] if group.parent == os.getpid() else []


class ForkPool(_LocalPool):
    """Workers that are forked from the caller for each run, and so inherit the spec."""

    opens_in_caller = True

    def __init__(self, count: int, gpu: int | None) -> None:
        super().__init__(count, gpu)
        self._memory: BatchMemory | None = None  # kept, since fresh and pinned pages are slow
        self._groups = weakref.WeakSet[ProcessGroup]()

    def open(self, spec: WorkerSpec, context: RunContext) -> Exchange:
        memory = self._memory
        if memory is None or memory.unanswered or memory.owner != os.getpid():
            memory = self._memory = BatchMemory(self._gpu)
        files, classes = fork.open_files(), pickling.InheritedClasses()

        def work(*arguments: Any) -> None:
            fork.prepare_worker(files)
            serve(*arguments, spec=spec)  # type: ignore[misc]

        group = ProcessGroup(self.count, memory, fork.start, work)
        self._groups.add(group)
        context.stop_hooks[group.retire] = None
        return _LoadedSpec(group, None, classes).exchange

    def close(self) -> list[threading.Thread]:
        for group in list(self._groups):
            group.dismiss(warn=True)
        return self.dismiss()

    def dismiss(self) -> list[threading.Thread]:
        memory, self._memory = self._memory, None
        groups = [group for group in list(self._groups) if group.parent == os.getpid()]
        for group in groups:
            group.dismiss()
        if memory and memory.owner == os.getpid():
            memory.slabs.release()
        return [group.closer for group in groups]


class _LoadedSpec:
    """One version of the `WorkerSpec`, and the workers that load batches with it.

    It has the spec's file or, if the workers have inherited the spec, the classes that they know.
    """

    def __init__(
        self,
        group: ProcessGroup,
        spec_file: SpecFile | None,
        classes: pickling.InheritedClasses | None = None,
    ) -> None:
        self.group = group
        self.spec_file = spec_file
        self._classes = classes
        self._memory = group.memory
        self._offers = SlabOffers(group.memory)

    def exchange(self, task: Task, job: Job[Any], context: RunContext) -> Answer:
        group, serial, data = self.group, next(_serials), packed_task(task, self._classes)
        slabs = self._offers.expected()
        job.progress = lambda: Progress(blocked_by=group.stragglers())
        try:
            channel = group.acquire(job, context, slabs)
        except WorkerError:
            job.progress = Progress
            raise
        job.progress = lambda: Progress(channel.offset, channel.stage, "", group.delay(channel))

        def cancel() -> None:
            channel.status[CANCELLED] = serial

        reply, failures = None, list[Exception]()
        try:
            with context.on_stop(cancel):
                offers = list(map(self._offers.offer, slabs))
                version = self.spec_file.number if self.spec_file else 0
                reply = self._request(channel, Message(serial, version, offers, data), failures)
            job.progress = Progress
        except (EOFError, OSError):
            raise self._death_error(channel, job) from None
        finally:
            group.release(channel, answered=reply is not None)
        if failures:
            raise failures.pop()
        self._offers.learn(reply.sizes)
        buffers = [slabs[number][start : start + size].data for number, start, size in reply.places]
        pinned = {slab.ctypes.data: slab for slab in slabs} if self._memory.pinned else {}
        return Answer(pickle.loads(reply.result, buffers=buffers), channel.worker, pinned)

    def _request(self, channel: Channel, message: Message, failures: list[Exception]) -> Reply:
        """Send a task and await its reply. A failed allocation is added to `failures`."""
        pickling.send(channel.connection, message)
        while not isinstance(reply := channel.connection.recv(), Reply):
            if reply is None:  # the worker asks for this version of the spec
                assert self.spec_file is not None
                self.spec_file.send(channel.connection)
            elif failure := self._offers.grant(channel.connection, reply, channel.slabs):
                failures.append(failure)
        return reply

    def _death_error(self, channel: Channel, job: Job[Any]) -> WorkerError:
        job.progress = functools.partial(Progress, channel.offset, channel.stage)
        pid, code = self.group.exit_status(channel.worker)
        if not pid:
            return WorkerError("The worker processes could not start. They printed the cause.")
        how = self.group.fate(channel.worker)
        if delay := self.group.delay(channel):
            how += f" before it came to this batch, {delay}"
        advice = " The system does that when memory runs out." * (code == -signal.SIGKILL)
        return WorkerError(
            f"Worker process {pid} {how}.{advice} The next loop starts new workers, and "
            "passing state_dict() to load_state_dict() makes it go on from here."
        )
