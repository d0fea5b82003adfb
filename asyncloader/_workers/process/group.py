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
from types import SimpleNamespace
from typing import Any

import numpy as np

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import STAGES, Job, StageName, Step
from asyncloader._util.dtypes import Array
from asyncloader._workers.core import IDLE, OFFSET, STAGE, UNPICKLING
from asyncloader._workers.pool import DEPTH
from asyncloader._workers.process import forkserver
from asyncloader.errors import WorkerError
from asyncloader.memory import Pooled, SharedMemory
from asyncloader.memory._lease import lease

_GRACE = 0.5  # seconds for a call in progress, which may be writing a file, before it is killed
_REAPING = 0.3
_LOOK = 0.1  # seconds between looks at whether a task that waits for a worker is still wanted
_FETCH = Step("fetch", id, "remote")
_START = (
    "import json, sys; plan = json.loads(sys.argv[1]); "
    "sys.path[:], sys.argv[:] = plan.pop('path'), plan.pop('argv'); "
    "from asyncloader._workers.process.forkserver import main; main(**plan)"
)
# The workers are the parallelism. A library's own threads would also make forking unsafe.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Channel:
    """Carries one task at a time to one worker."""

    def __init__(self, worker: int, connection: "Connection[Any, Any]", gauge: Any) -> None:
        self.worker = worker
        self.connection = connection
        self.gauge = gauge
        self.busy = False
        # Until an answer has come. After a failure they stay, since a worker may yet write there.
        self.job: Job | None = None
        self.context: RunContext | None = None
        self.slabs: list[Array] = []

    @property
    def stage(self) -> StageName:
        return STAGES[stage] if (stage := self.gauge[STAGE]) >= 0 else "fetch"

    @property
    def offset(self) -> int | None:
        """Of the sample in hand."""
        offset: int = self.gauge[OFFSET]
        return offset if offset >= 0 and self.gauge[STAGE] >= 0 else None

    def place(self) -> str:
        """Where the worker is in this channel's task. Empty unless it is loading it."""
        job, context = self.job, self.context
        if job is None or context is None or self.gauge[STAGE] < 0:
            return ""
        view = Job(job.number)  # its progress never points to another task
        view.request, view.size = job.request, job.size
        view.progress = SimpleNamespace(stage=self.stage)
        return context.explain(view, _FETCH, self.offset)


class ProcessGroup:
    def __init__(self, count: int, gpu: int | None) -> None:
        self.parent = os.getpid()
        self.pinned = gpu is not None
        self.control = SharedMemory()
        self.arena = SharedMemory(False if gpu is None else f"cuda:{gpu}")
        self.batches = Pooled(self.arena)
        self._board = lease(self.control, 8 * forkserver.board_size(count)).view(np.int64)
        self._board[:] = 0
        self._fates, gauges = forkserver.divide(self._board.data.cast("B").cast("q"), count)
        for gauge in gauges:
            gauge[STAGE] = IDLE
        self._changed = threading.Condition()
        self._dismissed: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._open = True
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.arena._hold()
            ours.callback(self.arena._unhold)
            pairs = []
            for _ in range(1 + len(gauges)):
                near, far = socket.socketpair()
                near.setblocking(True)  # whatever socket.setdefaulttimeout says
                far.setblocking(True)
                pairs.append((ours.enter_context(near), theirs.enter_context(far).fileno()))
            files = []
            for memory in (self.control, self.arena):
                files.append(memory._descriptor())
                theirs.callback(os.close, files[-1])
            self._forkserver = self._start([far for _, far in pairs], files)
            self._lifeline = pairs[0][0]
            self.channels = [
                Channel(n // DEPTH, ours.enter_context(Connection(near.detach())), gauges[n])
                for n, (near, _) in enumerate(pairs[1:])
            ]
            self._resources = ours.pop_all()
        self.keeper = threading.Thread(target=self._keep, name="asyncloader.workers", daemon=True)
        self.keeper.start()

    def _start(self, sockets: list[int], files: list[int]) -> "subprocess.Popen[bytes]":
        plan = {
            "path": [entry for entry in sys.path if isinstance(entry, str)],
            "argv": [str(word) for word in sys.argv],  # a module may parse them on import
            "parent": self.parent,
            "sockets": sockets,
            "files": files,
            "board": self.control._offset(self._board.ctypes.data),
            "modules": [name for name in forkserver.PRELOADED if name in sys.modules],
        }
        return subprocess.Popen(
            [sys.executable, "-u", "-P", "-c", _START, json.dumps(plan)],
            stdin=subprocess.DEVNULL,
            pass_fds=[*sockets, *files],
            env={"PYTHONHASHSEED": "0", **os.environ, **_ONE_THREAD},
            start_new_session=True,  # Ctrl-C is for the parent alone
        )

    def is_sound(self) -> bool:
        """Whether it is this process's, and has lost no worker."""
        if self.parent != os.getpid() or any(c.job and not c.busy for c in self.channels):
            return False
        return all(self.fate(channel.worker)[1] is None for channel in self.channels[::DEPTH])

    def fate(self, worker: int) -> tuple[int, int | None]:
        """A worker's pid, 0 before it has started, and its exit code once that is known."""
        pid, ended, code = self._fates[worker]
        return pid, code if ended else None

    def delay(self, channel: Channel) -> str:
        """What keeps a channel's worker from its task, if anything does."""
        if not self.fate(channel.worker)[0]:
            return "in the start of the worker processes"
        for other in self._of(channel.worker):
            if other.gauge[STAGE] == UNPICKLING:
                return "in the unpickling of the dataset and the functions"
            if other is not channel and (place := other.place()):
                return place
        return ""

    def stragglers(self) -> str:
        """Where a worker is in a task that is no longer wanted."""
        places = (c.place() for c in self.channels if c.context and c.context.stopped)
        return next(filter(None, places), "")

    def take(self, job: Job, context: RunContext, slabs: list[Array]) -> Channel:
        """A free channel, of the worker that has least to do.

        A worker that has not left a task of an earlier loop may be stuck in it, and gets no other.
        """
        with self._changed:
            while self._open and not context.stopped:
                loads, unfit = [0] * len(self._fates), set()
                for c in self.channels:
                    if c.context is not None:
                        loads[c.worker] += 1
                        if c.context.stopped or not c.busy:
                            unfit.add(c.worker)
                if free := [c for c in self.channels if not (c.job or c.worker in unfit)]:
                    channel = min(free, key=lambda channel: loads[channel.worker])
                    channel.busy, channel.job, channel.context, channel.slabs = (
                        True,
                        job,
                        context,
                        slabs,
                    )
                    return channel
                if self._is_idle():
                    break
                self._changed.wait(_LOOK)
        raise WorkerError("The worker processes have ended. The next loop starts new ones.")

    def give_back(self, channel: Channel, *, answered: bool) -> None:
        """A channel that got no answer is never used again."""
        with self._changed:
            channel.busy = False
            if answered:
                channel.job, channel.context, channel.slabs = None, None, []
            self._changed.notify_all()

    def dismiss(self, *, warn: bool = False) -> None:
        """Safe in a finalizer. Only the first call counts."""
        self._dismissed.put(warn)

    def _of(self, worker: int) -> list[Channel]:
        return self.channels[worker * DEPTH : (worker + 1) * DEPTH]

    def _keep(self) -> None:
        warn = self._dismissed.get()
        with self._changed:
            self._open = False
            self._changed.wait_for(lambda: not self._calls(), _GRACE)
            killed = self._calls()
        # The leader ends and reaps its workers. What they started themselves goes with the group.
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._lifeline.settimeout(_REAPING if self.fate(0)[0] else 0)
            self._lifeline.recv(1)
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

    def _calls(self) -> list[str]:
        """Where the workers are that run the user's code."""
        return [place for channel in self.channels if channel.busy and (place := channel.place())]

    def _is_idle(self) -> bool:
        return not any(channel.busy for channel in self.channels)
