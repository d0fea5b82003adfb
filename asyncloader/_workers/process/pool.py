"""Worker processes on this machine, as the loader sees them."""

import functools
import itertools
import os
import pickle
import signal
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job, Progress
from asyncloader._util.dtypes import Array
from asyncloader._workers import pickling
from asyncloader._workers.core import CANCELLED, WorkerSpec
from asyncloader._workers.pool import Answer, Exchange, WorkerPool, packed
from asyncloader._workers.process.group import Channel, ProcessGroup
from asyncloader._workers.process.spec_file import SpecFile
from asyncloader._workers.process.worker import Message, Reply
from asyncloader.errors import WorkerError
from asyncloader.memory._lease import lease

_CONSTANTS_ROOM = 4096  # bytes after a pinned field, for the constants of its conversion kernel
_serials = itertools.count(1)


class ProcessPool(WorkerPool):
    """With `gpu`, batches arrive in memory that is pinned for it."""

    def __init__(self, count: int, gpu: int | None) -> None:
        self.count = count
        self._gpu = gpu
        self._lock = threading.Lock()
        self._group: ProcessGroup | None = None
        self._latest: _LoadedSpec | None = None

    def __str__(self) -> str:
        return f"{self.count} process{'es' * (self.count != 1)}"

    def open(self, spec: WorkerSpec) -> Exchange:
        with self._lock:
            group, latest = self._group, self._latest
            if group is None or not group.is_healthy():
                self.dismiss()
                group = ProcessGroup(self.count, self._gpu)  # it starts up while we pickle
                self._dismiss = weakref.finalize(self, group.dismiss)
                self._group, self._latest = group, latest
            new = packed(spec, has_earlier=latest is not None, local=True)
            if latest is None or (new and not pickling.same(new, latest.spec_file.packed)):
                assert new is not None
                latest = _LoadedSpec(group, SpecFile(new))
            elif latest.group is not group:
                latest = _LoadedSpec(group, latest.spec_file)
            if self._group is group:  # unless the loader was closed meanwhile
                self._latest = latest
            return latest.exchange

    def dismiss(self) -> list[threading.Thread]:
        group, self._group, self._latest = self._group, None, None
        if group is None:
            return []
        self._dismiss()
        return [group.closer] if group.parent == os.getpid() else []


class _LoadedSpec:
    """One version of the `WorkerSpec`, and the workers that load batches with it."""

    def __init__(self, group: ProcessGroup, spec_file: SpecFile) -> None:
        self.group = group
        self.spec_file = spec_file
        self._sizes: Sequence[int] = ()  # of the slabs that the next batch will probably need

    def exchange(self, task: bytes, job: Job[Any], context: RunContext) -> Answer:
        group, serial = self.group, next(_serials)
        slabs = [self._slab(size) for size in self._sizes]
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
                offers = list(map(self._offer, slabs))
                message = Message(serial, self.spec_file.number, offers, task)
                reply = self._request(channel, message, failures)
            job.progress = Progress
        except (EOFError, OSError):
            raise self._death_error(channel, job) from None
        finally:
            group.release(channel, answered=reply is not None)
        if failures:
            raise failures.pop()
        previous = itertools.chain(self._sizes, itertools.repeat(0))
        self._sizes = [
            max(size, old - old // 64) for size, old in zip(reply.sizes, previous, strict=False)
        ]
        buffers = [slabs[number][start : start + size].data for number, start, size in reply.places]
        pinned = {slab.ctypes.data: slab for slab in slabs} if group.pinned else {}
        return Answer(pickle.loads(reply.result, buffers=buffers), channel.worker, pinned)

    def _request(self, channel: Channel, message: Message, failures: list[Exception]) -> Reply:
        """Send a task and await its reply. A failed allocation is added to `failures`."""
        pickling.send(channel.connection, message)
        while not isinstance(reply := channel.connection.recv(), Reply):
            if reply is None:  # the worker asks for this version of the spec
                self.spec_file.send(channel.connection)
                continue
            try:
                channel.slabs.append(self._slab(reply))  # no offer was that large
            except Exception as error:
                failures.append(error)  # not raised, since the worker is waiting for an answer
                pickling.send(channel.connection, str(error))
            else:
                pickling.send(channel.connection, self._offer(channel.slabs[-1]))
        return reply

    def _slab(self, size: int) -> Array:
        return lease(self.group.batches, size + _CONSTANTS_ROOM * self.group.pinned)

    def _offer(self, slab: Array) -> tuple[int, int]:
        offset = self.group.shared._offset(slab.ctypes.data)
        assert offset is not None
        return offset, len(slab) - _CONSTANTS_ROOM * self.group.pinned

    def _death_error(self, channel: Channel, job: Job[Any]) -> WorkerError:
        job.progress = functools.partial(Progress, channel.offset, channel.stage)
        pid, code = self.group.exit_status(channel.worker)
        if not pid:
            return WorkerError("The worker processes could not start. They printed the cause.")
        how = "ended" if code is None else f"exited with code {code}"
        if code is not None and code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if delay := self.group.delay(channel):
            how += f" before it came to this batch, {delay}"
        advice = " The system does that when memory runs out." * (code == -signal.SIGKILL)
        return WorkerError(
            f"Worker process {pid} {how}.{advice} The next loop starts new workers, and "
            "loader.load_state_dict(loader.state_dict()) makes it go on from here."
        )
