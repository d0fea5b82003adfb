"""Deals batches of keys to the workers, and hands their answers over, by torch's rules."""

import functools
import os
import pickle
import queue
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from asyncloader._util.threads import ThreadPool, join
from asyncloader._workers.process.slabs import BatchMemory
from asyncloader.torch._position import Position
from asyncloader.torch._transfer import Transfer
from asyncloader.torch._workers import pickling
from asyncloader.torch._workers.group import LINGER, Arrival, WorkerGroup
from asyncloader.torch._workers.progress import Progress
from asyncloader.torch._workers.worker import BEGUN, Begin, Reply, WorkerSpec

if TYPE_CHECKING:
    from asyncloader.torch._loader import DataLoader

# A loader keeps its slabs from loop to loop, since fresh and pinned pages are slow.
_memories = weakref.WeakKeyDictionary[object, tuple[BatchMemory, int | None]]()


class Workers:
    """One epoch at a time. One thread calls it, but any may call `close`."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        """`loader` is the iterator's own copy."""
        self._loader = loader
        self._count = loader.num_workers
        if (factor := loader.prefetch_factor) is None or factor <= 0:  # torch's type of error
            raise AssertionError(
                f"prefetch_factor must be greater than 0 with workers, not {factor}"
            )
        self._most = factor * self._count
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._in_order = loader.in_order
        self._group: WorkerGroup | None = None
        self._arrivals = queue.SimpleQueue[Arrival | None]()
        self._death = ""  # the text of the error, once a worker has died

    def begin(self, position: Position) -> None:
        self._position = position
        self._progress = Progress(position, self._count, is_stream=self._is_stream)
        self._due: dict[int, int] = {}  # the worker of each undelivered task, oldest first
        self._ready: dict[int, Arrival] = {}
        self._active = [True] * self._count
        self._loads = [0] * self._count
        self._turn, self._serial = self._progress.turn, 0
        if self._group and self._group.is_usable() and not self._death:
            self._restart(self._group)
        else:
            self._start()
        for _ in range(self._most):
            self._submit()

    def next(self) -> Any:
        while self._due:
            arrival = self._take()
            reply, worker = arrival.reply, arrival.worker
            assert reply is not None
            self._progress.advance(worker, reply.snapshot)
            if reply.batch is None and not (reply.error or arrival.error):
                self._active[worker] = False
                self._due = {serial: w for serial, w in self._due.items() if w != worker}
                self._submit()
                continue
            if not self._position.transfer.active:
                arrival.unpack()
            error, arrival.error = arrival.error, None
            self._position.deliver(reply.serial, None if error or reply.error else reply.samples)
            self._count_time(reply)
            self._submit()
            if reply.error:
                error = _rebuilt(reply.error)
            if error is None:
                return arrival.batch
            try:
                raise error
            finally:
                del error  # it would be in a cycle with this frame
        if (group := self._group) and not self._loader.persistent_workers:
            self.close()
            join(group.receivers, LINGER)  # so what the workers wrote is there after the loop
        raise StopIteration

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.stop()
            self._arrivals.put(None)

    def _start(self) -> None:
        self.close()
        loader, position = self._loader, self._position
        spec = WorkerSpec(
            loader.dataset,
            self._is_stream,
            None if loader.batch_sampler is None else loader.batch_size or 1,
            loader.drop_last,
            loader.collate_fn,
            loader.worker_init_fn,
            self._count,
            position.base_seed,
            position.world_size,
            position.rank,
        )
        self._arrivals, self._death = queue.SimpleQueue(), ""
        arrive: Callable[[Arrival], None] = self._arrivals.put
        if position.transfer.active:
            arrive = functools.partial(_post, ThreadPool("transfer", 1), position.transfer, arrive)
        memory = _memory_of(loader._history, position.transfer.gpu)
        context = loader.multiprocessing_context
        self._group = group = WorkerGroup(spec, context, memory, self._most, arrive)
        for worker in range(self._count):
            group.send(worker, Begin(position.shared_seed, self._progress.resume(worker)))

    def _restart(self, group: WorkerGroup) -> None:
        """As in torch, the workers first make all batches that the last epoch asked for."""
        for worker in range(self._count):
            group.send(worker, Begin(self._position.shared_seed, None))
        while group.restarts:
            arrival = self._wait()
            if arrival.reply and arrival.reply.serial == BEGUN and arrival.reply.snapshot:
                group.restarts -= 1
                self._progress.restart(arrival.worker, arrival.reply.snapshot)

    def _submit(self) -> None:
        if (group := self._group) is None:
            return
        if self._is_stream:
            serial, keys = self._serial, None
            self._serial += 1
        else:
            try:
                serial, keys = self._position.keys.draw()
            except StopIteration:
                return
        if (worker := self._choose_worker(serial)) is None:
            return
        self._due[serial] = worker
        self._loads[worker] += 1
        try:
            data = pickling.dumps(keys)
        except Exception as error:
            error.add_note("asyncloader: the sampler's keys must be pickled to reach a worker")
            self._ready[serial] = Arrival(worker, Reply(serial), error=error)
        else:
            group.submit(worker, serial, data)

    def _choose_worker(self, serial: int) -> int | None:
        if self._in_order and not self._is_stream:
            return serial % self._count
        for _ in range(self._count):
            worker, self._turn = self._turn, (self._turn + 1) % self._count
            if self._active[worker] and (
                self._in_order or self._loads[worker] < self._most // sum(self._active)
            ):
                return worker
        return None

    def _take(self) -> Arrival:
        """Wait for the answer that is to be delivered next."""
        due, ready = self._due, self._ready
        while (serial := next(iter(due if self._in_order else ready), None)) not in ready:
            arrival = self._wait()
            if arrival.reply and arrival.reply.serial in due:
                ready[arrival.reply.serial] = arrival
        self._loads[due.pop(serial)] -= 1
        return ready.pop(serial)

    def _wait(self) -> Arrival:
        if self._death:
            raise RuntimeError(self._death)
        group, timeout = self._group, self._loader.timeout
        try:
            arrival = self._arrivals.get(timeout=timeout or None) if group else None
        except queue.Empty:
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds") from None
        if arrival is None or group is None:
            raise StopIteration
        if arrival.reply is None and (self._active[arrival.worker] or group.restarts):
            self._death = group.describe_death(arrival.worker)
            self.close()
            raise RuntimeError(self._death)
        return arrival

    def _count_time(self, reply: Reply) -> None:
        began, fetched, ended = reply.times
        stages = self._position.counters.stages
        stages["fetch"].busy += fetched - began
        stages["collate"].busy += ended - fetched


def _rebuilt(wrapper: bytes) -> Any:
    """A worker's error as torch raises it, less the frame of torch's that is in a cycle with it."""
    try:
        pickle.loads(wrapper).reraise()
    except BaseException as error:
        return error.with_traceback(None)


def _memory_of(history: object, gpu: int | None) -> BatchMemory:
    memory, its_gpu = _memories.get(history, (None, None))
    if memory is None or memory.unanswered or (memory.owner, its_gpu) != (os.getpid(), gpu):
        _memories[history] = (memory := BatchMemory(gpu)), gpu
    return memory


def _post(
    thread: ThreadPool, transfer: Transfer, arrive: Callable[[Arrival], None], arrival: Arrival
) -> None:
    """Pin or copy a batch on the transfer stage's thread. Other news keeps its place in line."""

    def stage() -> None:
        arrival.unpack(transfer)
        arrive(arrival)

    thread.post(stage)
