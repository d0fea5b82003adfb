"""One set of worker processes, from its start to its end, with its channels and shared memory.

loky's pool does not fit: it has one queue for all workers, joins them at exit, and lets them
outlive a parent that was killed.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import warnings
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import STAGES, Job, Progress, StageName, Step
from asyncloader._util.dtypes import Array
from asyncloader._workers.core import IDLE, OFFSET, STAGE, UNPICKLING
from asyncloader._workers.pool import DEPTH
from asyncloader._workers.process import forkserver
from asyncloader.errors import WorkerError
from asyncloader.memory import Pooled, SharedMemory
from asyncloader.memory._lease import lease
from asyncloader.memory._shared_file import open_anonymous

_GRACE = 0.5  # seconds for a call in progress, which may be writing a file, before it is killed
_REAP_TIMEOUT = 0.3  # seconds for the fork server to end its workers
_POLL = 0.1  # seconds between checks that a task which waits for a worker is still wanted
_FETCH = Step("fetch", id, "remote")
_BOOTSTRAP = (
    "import json, sys; file = open(int(sys.argv[1])); plan = json.load(file); file.close(); "
    "sys.path[:], sys.argv[:] = plan.pop('path'), plan.pop('argv'); "
    "from asyncloader._workers.process.forkserver import main; main(**plan)"
)
# Libraries get one thread each, since the workers fill the cores and threads make forking unsafe.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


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
    def __init__(self, count: int, gpu: int | None) -> None:
        self.parent = os.getpid()
        self.pinned = gpu is not None
        self.control = SharedMemory()
        self.shared = SharedMemory(False if gpu is None else f"cuda:{gpu}")
        self.batches = Pooled(self.shared)
        self._table = lease(self.control, 8 * forkserver.table_size(count)).view(np.int64)
        self._table[:] = 0
        self._exits, statuses = forkserver.split_table(self._table.data.cast("B").cast("q"), count)
        for status in statuses:
            status[STAGE] = IDLE
        self._changed = threading.Condition()
        self._dismissed: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._open = True
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.shared._hold()
            ours.callback(self.shared._unhold)
            pairs = []
            for _ in range(1 + len(statuses)):
                near, far = socket.socketpair()
                near.setblocking(True)  # whatever socket.setdefaulttimeout says
                far.setblocking(True)
                pairs.append((ours.enter_context(near), theirs.enter_context(far).fileno()))
            files = []
            for memory in (self.control, self.shared):
                files.append(memory._descriptor())
                theirs.callback(os.close, files[-1])
            self._forkserver = self._start([far for _, far in pairs], files)
            self._socket = pairs[0][0]
            self.channels = [
                Channel(n // DEPTH, ours.enter_context(Connection(near.detach())), statuses[n])
                for n, (near, _) in enumerate(pairs[1:])
            ]
            self._resources = ours.pop_all()
        self.closer = threading.Thread(target=self._close, name="asyncloader.workers", daemon=True)
        self.closer.start()

    def _start(self, sockets: list[int], files: list[int]) -> "subprocess.Popen[bytes]":
        plan = {
            "path": [entry for entry in sys.path if isinstance(entry, str)],
            "argv": [str(word) for word in sys.argv],  # a module may parse them on import
            "parent": self.parent,
            "sockets": sockets,
            "files": files,
            "table": self.control._offset(self._table.ctypes.data),
            "modules": [name for name in forkserver.PRELOADED if name in sys.modules],
        }
        with open(open_anonymous(), "w") as file:  # an argument could hold only 128 KiB
            json.dump(plan, file)
            file.seek(0)
            return subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _BOOTSTRAP, str(file.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[*sockets, *files, file.fileno()],
                env={"PYTHONHASHSEED": "0", **os.environ, **_ONE_THREAD},
                start_new_session=True,  # Ctrl-C is for the parent alone
            )

    def is_healthy(self) -> bool:
        """Whether this process started the group, and no worker has been lost."""
        if self.parent != os.getpid() or any(c.job and not c.busy for c in self.channels):
            return False
        return all(self.exit_status(c.worker)[1] is None for c in self.channels[::DEPTH])

    def exit_status(self, worker: int) -> tuple[int, int | None]:
        """A worker's pid, 0 before it has started, and its exit code once that is known."""
        pid, ended, code = self._exits[worker]
        return pid, code if ended else None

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

    def _channels_of(self, worker: int) -> list[Channel]:
        return self.channels[worker * DEPTH : (worker + 1) * DEPTH]

    def _close(self) -> None:
        """Wait for `dismiss`, and then end the workers. The `closer` thread runs this."""
        warn = self._dismissed.get()
        with self._changed:
            self._open = False
            self._changed.wait_for(lambda: not self._running_calls(), _GRACE)
            killed = self._running_calls()
        # The fork server ends and reaps its workers. Killing its group ends their children too.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(_REAP_TIMEOUT if self.exit_status(0)[0] else 0)
            self._socket.recv(1)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._forkserver.pid, signal.SIGKILL)
        self._forkserver.wait()
        with self._changed:
            self._changed.wait_for(self._is_idle)
            self.channels = []
        self._resources.close()
        self.batches.release()
        if warn and killed:
            warnings.warn(
                "asyncloader closed, and killed a worker process whose call was still running "
                f"after {_GRACE:g} s: {killed[0]}.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _running_calls(self) -> list[str]:
        """Describe each call of the user's code that is still running."""
        return [location for c in self.channels if c.busy and (location := c.location())]

    def _is_idle(self) -> bool:
        return not any(channel.busy for channel in self.channels)
