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
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from asyncloader._dtypes import Array
from asyncloader._engine.job import Job
from asyncloader._errors import WorkerError
from asyncloader._workers import leader
from asyncloader._workers.host import STAGE
from asyncloader._workers.pool import DEPTH
from asyncloader.memory import Pooled, SharedMemory
from asyncloader.memory._lease import lease

_GRACE = 0.5  # seconds for a call in progress, which may be writing a file, before it is killed
_REAPING = 0.3
_START = (
    "import json, sys; plan = json.loads(sys.argv[1]); sys.path[:] = plan.pop('path'); "
    "from asyncloader._workers.leader import main; main(**plan)"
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
        self.slabs: list[Array] = []


class Crew:
    def __init__(self, count: int, gpu: int | None) -> None:
        self.parent = os.getpid()
        self.pinned = gpu is not None
        self.control = SharedMemory()
        self.arena = SharedMemory(False if gpu is None else f"cuda:{gpu}")
        self.batches = Pooled(self.arena)
        self._board = lease(self.control, 8 * leader.board_size(count)).view(np.int64)
        self._board[:] = 0
        self._fates, gauges = leader.divide(self._board.data.cast("B").cast("q"), count)
        for gauge in gauges:
            gauge[STAGE] = -1
        self._changed = threading.Condition()
        self._dismissed: queue.SimpleQueue[None] = queue.SimpleQueue()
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
            self._leader = self._start([far for _, far in pairs], files)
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
            "path": [os.fspath(entry) for entry in sys.path],
            "parent": self.parent,
            "sockets": sockets,
            "files": files,
            "board": self.control._offset(self._board.ctypes.data),
            "modules": [name for name in leader.PRELOADED if name in sys.modules],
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

    def take(self, job: Job, slabs: list[Array]) -> Channel:
        """A free channel, of the worker that has least to do."""
        with self._changed:
            loads = [0] * len(self._fates)
            for channel in self.channels:
                loads[channel.worker] += channel.job is not None
            free = [channel for channel in self.channels if channel.job is None]
            if not (free and self._open):
                raise WorkerError("The worker processes have ended. The next loop starts new ones.")
            channel = min(free, key=lambda channel: loads[channel.worker])
            channel.busy, channel.job, channel.slabs = True, job, slabs
            return channel

    def give_back(self, channel: Channel, *, answered: bool) -> None:
        """A channel that got no answer is never used again."""
        with self._changed:
            channel.busy = False
            if answered:
                channel.job, channel.slabs = None, []
            if not self._open:
                self._changed.notify_all()

    def dismiss(self) -> None:
        """Safe in a finalizer."""
        self._dismissed.put(None)

    def _keep(self) -> None:
        self._dismissed.get()
        with self._changed:
            self._open = False
            self._changed.wait_for(self._is_idle, _GRACE)
        # The leader ends and reaps its workers. What they started themselves goes with the group.
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._lifeline.settimeout(_REAPING if self.fate(0)[0] else 0)
            self._lifeline.recv(1)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader.pid, signal.SIGKILL)
        self._leader.wait()
        with self._changed:
            self._changed.wait_for(self._is_idle)
            self.channels = []
        self._resources.close()
        self.batches.release()

    def _is_idle(self) -> bool:
        return not any(channel.busy for channel in self.channels)
