"""One set of worker processes, from its start to its end, with its channels and shared memory.

loky's pool does not fit: it has one queue for all workers, joins them at exit, and lets them
outlive a parent that was killed.
"""

import contextlib
import os
import queue
import select
import signal
import socket
import threading
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import STAGES, Job, Progress, StageName, Step
from asyncloader._util import forks
from asyncloader._util.dtypes import Array
from asyncloader._workers.core import IDLE, OFFSET, STAGE, UNPICKLING
from asyncloader._workers.pool import DEPTH
from asyncloader._workers.process import supervisor
from asyncloader._workers.process.slabs import BatchMemory
from asyncloader._workers.process.spec_file import as_socket
from asyncloader.errors import WorkerError
from asyncloader.memory import SharedMemory
from asyncloader.memory._lease import lease

_GRACE = 0.5  # seconds for a call in progress, which may be writing a file, before it is killed
_REAP_TIMEOUT = 0.3  # seconds for the supervisor to end its workers
_POLL = 0.1  # seconds between checks that a task which waits for a worker is still wanted
_FETCH = Step("fetch", id, "remote")

# Starts a process with these descriptors. If it is our child, the result kills and reaps it.
Start = Callable[[supervisor.Supervisor, list[int]], Callable[[], None] | None]


class Channel:
    """Carries one task at a time to one worker."""

    def __init__(self, worker: int, connection: "Connection[Any, Any]", status: Any) -> None:
        self.worker = worker
        self.connection = connection
        self.status = status
        self.busy = False
        # These are set until an answer comes. They outlast a failure: a worker may still write.
        self.job: Job[Any] | None = None
        self.context: RunContext | None = None
        self.slabs: list[Array] = []

    @property
    def stage(self) -> StageName:
        return STAGES[stage] if (stage := self.status[STAGE]) >= 0 else "fetch"

    @property
    def offset(self) -> int | None:
        """The offset in its batch of the sample being loaded."""
        offset: int = self.status[OFFSET]
        return offset if offset >= 0 and self.status[STAGE] >= 0 else None

    def location(self) -> str:
        """Describe how far the worker is in this channel's task, or "" if it is not loading it."""
        job, context = self.job, self.context
        if job is None or context is None or self.status[STAGE] < 0:
            return ""
        return context.explain(job, _FETCH, Progress(self.offset, self.stage))


class ProcessGroup:
    def __init__(
        self,
        count: int,
        memory: BatchMemory,
        start: Start,
        work: supervisor.Work,
        *,
        linger: float = 0,
    ) -> None:
        """At the end, busy channels have `linger` seconds to be released."""
        self._linger = linger
        self.parent = os.getpid()
        self.memory = memory
        control, shared = SharedMemory(), memory.shared
        self._table = lease(control, 8 * supervisor.table_size(count)).view(np.int64)
        self._table[:] = 0
        self._exits, statuses = supervisor.split_table(self._table.data.cast("B").cast("q"), count)
        for status in statuses:
            status[STAGE] = IDLE
        self._changed = threading.Condition()
        self._dismissed: queue.SimpleQueue[bool | None] = queue.SimpleQueue()
        self._open = True
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            shared._hold()
            ours.callback(shared._unhold)
            pairs = []
            for _ in range(1 + len(statuses)):
                near, far = socket.socketpair()
                near.setblocking(True)  # whatever socket.setdefaulttimeout says
                pairs.append((ours.enter_context(near), theirs.enter_context(far).fileno()))
            files = []
            for each in (control, shared):
                files.append(each._descriptor())
                theirs.callback(os.close, files[-1])
            self._socket = pairs[0][0]
            self.channels = [
                Channel(n // DEPTH, ours.enter_context(Connection(near.detach())), statuses[n])
                for n, (near, _) in enumerate(pairs[1:])
            ]
            forks.renew_in_child(self, ProcessGroup._close_copies)
            offset = control._offset(self._table.ctypes.data)
            assert offset is not None
            main = supervisor.Supervisor(work, offset)
            self._end = start(main, [*files, *(far for _, far in pairs)])
            self._resources = ours.pop_all()
        self.closer = threading.Thread(target=self._close, name="asyncloader.workers", daemon=True)
        self.closer.start()

    def is_healthy(self) -> bool:
        """Whether this process started the group, and no worker has been lost."""
        if self.parent != os.getpid() or any(c.job and not c.busy for c in self.channels):
            return False
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)  # the supervisor's end
        return not (poller.poll(0) or any(ended for _, ended, _ in self._exits))

    def exit_status(self, worker: int) -> tuple[int, int | None]:
        """A worker's pid, 0 before it has started, and its exit code once that is known."""
        pid, ended, code = self._exits[worker]
        return pid, code if ended else None

    def fate(self, worker: int) -> str:
        """Describe how a worker has ended."""
        code = self.exit_status(worker)[1]
        if code is not None and code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return "ended" if code is None else f"exited with code {code}"

    def delay(self, channel: Channel) -> str:
        """What keeps a channel's worker from its task, if anything does."""
        if not self.exit_status(channel.worker)[0]:
            return "in the start of the worker processes"
        for other in self._channels_of(channel.worker):
            if other.status[STAGE] == UNPICKLING:
                return "in the unpickling of the dataset and the functions"
            if other is not channel and (location := other.location()):
                return location
        return ""

    def stragglers(self) -> str:
        """Describe where a worker is in a task that is no longer wanted."""
        locations = (c.location() for c in self.channels if c.context and c.context.stopped)
        return next(filter(None, locations), "")

    def acquire(self, job: Job[Any], context: RunContext, slabs: list[Array]) -> Channel:
        """Wait for a free channel, and choose that of the least busy worker.

        A worker that still runs a task of an earlier loop may be stuck, so it gets no other.
        """
        with self._changed:
            while self._open and not context.stopped:
                loads, blocked = [0] * len(self._exits), set()
                for c in self.channels:
                    if c.context is not None:
                        loads[c.worker] += 1
                        if c.context.stopped or not c.busy:
                            blocked.add(c.worker)
                if free := [c for c in self.channels if not (c.job or c.worker in blocked)]:
                    channel = min(free, key=lambda channel: loads[channel.worker])
                    channel.busy, channel.job = True, job
                    channel.context, channel.slabs = context, slabs
                    return channel
                if self._is_idle():
                    break
                self._changed.wait(_POLL)
        raise WorkerError("The worker processes have ended. The next loop starts new ones.")

    def release(self, channel: Channel, *, answered: bool) -> None:
        """A channel that got no answer is never used again."""
        with self._changed:
            channel.busy = False
            if answered:
                channel.job, channel.context, channel.slabs = None, None, []
            self._changed.notify_all()

    def dismiss(self, *, warn: bool = False) -> None:
        """End the workers without waiting. Safe in a finalizer. Only the first call counts."""
        self._dismissed.put(warn)

    def retire(self) -> None:
        """Like `dismiss`, but calls in progress may take their time until that is called."""
        self._dismissed.put(None)

    def _close_copies(self) -> None:
        """In a forked child, or the workers would not find the sockets closed when we die."""
        if self._open:
            self._open = False
            self._socket.close()
            for channel in self.channels:
                channel.connection.close()

    def _channels_of(self, worker: int) -> list[Channel]:
        return self.channels[worker * DEPTH : (worker + 1) * DEPTH]

    def _close(self) -> None:
        """Wait for `dismiss`, and then end the workers. The `closer` thread runs this."""
        warn = self._dismissed.get()
        while warn is None and self._running_calls():
            with contextlib.suppress(queue.Empty):
                warn = self._dismissed.get(timeout=_POLL)
        with self._changed:
            self._changed.wait_for(self._is_idle, self._linger)
            self._open = False
            self._changed.wait_for(lambda: not self._running_calls(), _GRACE)
            killed = self._running_calls()
        # The supervisor ends and reaps its workers, and then kills its group.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(_REAP_TIMEOUT if self.exit_status(0)[0] else 0)
            self._socket.recv(1)
        if self._end:
            self._end()
        self._hang_up()  # the fork server may not have come to this group yet
        with self._changed:
            self._changed.wait_for(self._is_idle)
            if warn is None:  # another group goes on with this memory
                self.memory.unanswered += [slab for c in self.channels for slab in c.slabs]
            self.channels = []
        self._resources.close()
        if warn is not None:
            self.memory.slabs.release()
        if warn and killed:
            warnings.warn(
                "asyncloader closed, and killed a worker process whose call was still running "
                f"after {_GRACE:g} s: {killed[0]}.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _hang_up(self) -> None:
        for channel in self.channels:
            with contextlib.suppress(OSError), as_socket(channel.connection) as near:
                near.shutdown(socket.SHUT_RDWR)

    def _running_calls(self) -> list[str]:
        """Describe each call of the user's code that is still running."""
        return [location for c in self.channels if c.busy and (location := c.location())]

    def _is_idle(self) -> bool:
        return not any(channel.busy for channel in self.channels)
