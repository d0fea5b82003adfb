"""The workers of one iterator, as the loader's process sees them."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from asyncloader._util.dtypes import Array
from asyncloader._workers.core import CANCELLED
from asyncloader._workers.process import fork, spawn
from asyncloader._workers.process.group import Channel, ProcessGroup, Start
from asyncloader._workers.process.slabs import BatchMemory, SlabOffers
from asyncloader._workers.process.spec_file import as_socket
from asyncloader._workers.process.supervisor import Work
from asyncloader.torch._transfer import Transfer
from asyncloader.torch._workers import worker
from asyncloader.torch._workers.worker import Begin, Reply, Task, WorkerSpec

LINGER = 5.0  # seconds, as torch gives. A worker that is killed may hold a lock of the user's.
_SPARE_BYTES = 32 << 20


@dataclass(slots=True)
class Arrival:
    """The answer to one message, or with no `reply` the news that the worker has gone."""

    worker: int
    reply: Reply | None = None
    slabs: Sequence[Array] = ()  # that were offered for it
    batch: Any = None
    error: BaseException | None = None  # raised in this process

    def unpack(self, transfer: Transfer | None = None) -> None:
        """Set `batch` or `error`, if the reply holds a batch. For a GPU the slabs are pinned."""
        reply, slabs, self.slabs = self.reply, self.slabs, ()
        if reply is None or reply.batch is None:
            return
        buffers = [slabs[slab][start : start + size].data for slab, start, size in reply.places]
        try:
            batch = pickle.loads(reply.batch, buffers=buffers)
            if transfer:
                batch = transfer.stage(batch, {slab.ctypes.data: slab for slab in slabs})
            self.batch = batch
        except Exception as error:
            self.error = error


class WorkerGroup:
    """A thread for each worker passes its answers to `arrive`, in the order of the messages."""

    def __init__(
        self,
        spec: WorkerSpec,
        context: Any,
        memory: BatchMemory,
        in_flight: int,
        arrive: Callable[[Arrival], None],
    ) -> None:
        context = context or multiprocessing.get_context()
        start: Start
        work: Work
        if context.get_start_method() == "fork":
            start, work = fork.start, worker.ForkedWork(spec, context)
        else:
            start = functools.partial(spawn.start, context)
            work = functools.partial(worker.serve, spec)
        self._processes = ProcessGroup(spec.count, memory, start, work, linger=LINGER)
        self._arrive = arrive
        self._in_flight, self._most_idle = in_flight, 0
        self._offers = SlabOffers(memory)
        self._stopped = False
        self.restarts = 0  # of epochs, whose answers the consumer has yet to take
        channels = self._processes.channels
        self._senders = [_Sender(self._processes, channel) for channel in channels[::2]]
        # For each worker, the slabs of each message that it has yet to answer.
        self._offered = [deque[list[Array]]() for _ in range(spec.count)]
        self.receivers = []
        for number, channel in enumerate(channels[1::2]):
            channel.busy = True
            channel.connection.send(number)
            name = f"asyncloader.worker-{number}"
            thread = threading.Thread(target=self._receive, args=(channel,), name=name, daemon=True)
            thread.start()
            self.receivers.append(thread)

    def is_usable(self) -> bool:
        return self._processes.is_healthy()

    def describe_death(self, number: int) -> str:
        """It begins in torch's words, which people search for."""
        pid, code = self._processes.exit_status(number)
        advice = " The system does that when memory runs out." * (code == -signal.SIGKILL)
        return (
            f"DataLoader worker (pid(s) {pid}) exited unexpectedly: worker {number} "
            f"{self._processes.fate(number)}.{advice}"
        )

    def send(self, number: int, message: Begin) -> None:
        if message.resume is None:
            self.restarts += 1
            self._offered[number].append([])
        self._senders[number].send(message)

    def submit(self, number: int, serial: int, keys: bytes) -> None:
        try:
            slabs = self._offers.expected()
        except MemoryError:  # the worker asks, and so that error comes in the batch's place
            slabs = []
        self._offered[number].append(slabs)
        self._senders[number].send(Task(serial, keys, list(map(self._offers.offer, slabs))))

    def stop(self) -> None:
        """Let each worker finish the batch in hand, and end. This does not wait."""
        if self._processes.parent == os.getpid() and not self._stopped:
            self._stopped = True
            for sender in self._senders:
                sender.close()
            self._processes.retire()

    def _receive(self, channel: Channel) -> None:
        offered = self._offered[channel.worker]
        try:
            while True:
                if (reply := channel.connection.recv()) is None:
                    offered.clear()
                elif isinstance(reply, Reply):
                    self._accept(channel.worker, reply, offered.popleft())
                else:
                    self._offers.grant(channel.connection, reply, offered[0])
        except (EOFError, OSError):
            channel.slabs = [slab for slabs in offered.copy() for slab in slabs]
            self._arrive(Arrival(channel.worker))
        finally:
            self._processes.release(channel, answered=False)

    def _accept(self, number: int, reply: Reply, slabs: list[Array]) -> None:
        if self._stopped:
            return
        if reply.batch is not None:
            self._offers.learn(reply.sizes)
            # A pool keeps as much as was ever in use, which may be every batch of an epoch.
            needed = 2 * (self._in_flight + 2) * sum(reply.sizes)
            self._most_idle = max(self._most_idle, needed + _SPARE_BYTES)
            self._processes.memory.slabs._max_idle = self._most_idle
        self._arrive(Arrival(number, reply, slabs))


class _Sender:
    """Never waits for its worker: a thread takes over once the socket has been full."""

    def __init__(self, group: ProcessGroup, channel: Channel) -> None:
        self._group, self._channel = group, channel
        self._descriptor = channel.connection.fileno()
        self._backlog: SimpleQueue[bytes] | None = None
        os.set_blocking(self._descriptor, False)

    def send(self, message: Begin | Task) -> None:
        data = pickle.dumps(message, 5)
        if self._backlog is None:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                pass
            except OSError:  # the worker's thread reports its end
                return
            if not data:
                return
            self._backlog, self._channel.busy = SimpleQueue(), True
            threading.Thread(target=self._flush, name="asyncloader.keys", daemon=True).start()
        self._backlog.put(data)

    def close(self) -> None:
        self._channel.status[CANCELLED] = 1
        with contextlib.suppress(OSError), as_socket(self._channel.connection) as near:
            near.shutdown(socket.SHUT_WR)
        if self._backlog is not None:
            self._backlog.put(b"")

    def _flush(self) -> None:
        assert self._backlog is not None
        with contextlib.suppress(OSError), as_socket(self._channel.connection) as near:
            while data := self._backlog.get():
                near.sendall(data)
        self._group.release(self._channel, answered=False)
