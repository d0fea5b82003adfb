"""A worker process: it answers tasks, and writes large fields into the loader's shared memory."""

import functools
import mmap
import pickle
import select
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._workers import pickling
from asyncloader._workers.core import WorkerCore, WorkerSpec
from asyncloader._workers.process.spec_file import receive
from asyncloader.errors import OutOfMemory
from asyncloader.memory import Buffer, Device, HostMemory, MemoryResource, Pooled

_SHARED_FROM = 32 << 10  # a smaller slab is cheaper to send inside the reply
_WASTE = 4  # a batch that is kept keeps its slabs, so none is taken that is this much too large

Offer = tuple[int, int]  # a slab's offset in the shared file, and its size


class Message(NamedTuple):
    serial: int
    edition: int
    offers: list[Offer]
    task: bytes


class Reply(NamedTuple):
    result: bytes
    places: list[tuple[int, int, int]]  # of each buffer of the result: offer, start and size
    sizes: list[int]  # of the slabs that the batch took


class _Offers(MemoryResource):
    """The slabs that the loader offered for one task. If none fits, it is asked for another."""

    device = Device("cpu")
    host_accessible = True
    device_accessible = False

    def __init__(self, file: int) -> None:
        self._file = file
        self._mapped: Array = np.empty(0, np.uint8)
        self._private = Pooled(HostMemory())

    def begin(self, connection: "Connection[Any, Any]", offers: list[Offer]) -> None:
        self._connection, self._offers = connection, offers
        self.taken: dict[int, Buffer] = {}
        self.places: list[tuple[int, int, int]] = []

    def allocate(self, nbytes: int, *, alignment: int = 256, stream: Any = None) -> Buffer:
        if nbytes < _SHARED_FROM:
            return self._private.allocate(nbytes, alignment=alignment)
        fitting = [
            (size, number)
            for number, (_, size) in enumerate(self._offers)
            if nbytes <= size <= _WASTE * nbytes and number not in self.taken
        ]
        number = min(fitting)[1] if fitting else self._ask(nbytes)
        offset = self._offers[number][0]
        if offset + nbytes > len(self._mapped):
            self._mapped = np.frombuffer(mmap.mmap(self._file, 0), np.uint8)
        buffer = Buffer(self._mapped.ctypes.data + offset, nbytes, self._mapped)
        self.taken[number] = buffer
        return buffer

    def deallocate(self, buffer: Buffer, *, stream: Any = None) -> None:
        if buffer.nbytes < _SHARED_FROM:
            self._private.deallocate(buffer)

    def _ask(self, nbytes: int) -> int:
        pickling.send(self._connection, nbytes)
        if isinstance(offer := self._connection.recv(), str):
            raise OutOfMemory(offer)
        self._offers.append(offer)
        return len(self._offers) - 1

    def keep_inside(self, buffer: pickle.PickleBuffer) -> bool:
        """False for an array in a slab, whose place is then noted."""
        raw = np.frombuffer(buffer.raw(), np.uint8)
        address = raw.ctypes.data
        for number, slab in self.taken.items():
            if 0 <= address - slab.ptr < slab.nbytes:
                self.places.append((number, address - slab.ptr, len(raw)))
                return False
        return True


def serve(connections: "list[Connection[Any, Any]]", gauges: list[Any], batches: int) -> NoReturn:
    """Answer tasks, oldest first, until the loader closes a connection."""
    offers = _Offers(batches)
    host, watch = WorkerCore(offers), select.poll()
    numbers = {connection.fileno(): number for number, connection in enumerate(connections)}
    for descriptor in numbers:
        watch.register(descriptor, select.POLLIN)
    waiting: dict[int, Message] = {}
    while True:
        for descriptor, _ in watch.poll(0 if waiting else None):
            waiting[numbers[descriptor]] = connections[numbers[descriptor]].recv()
        number = min(waiting, key=lambda number: waiting[number].serial)
        serial, edition, offered, task = waiting.pop(number)
        offers.begin(connections[number], offered)
        result = host.answer(
            edition,
            functools.partial(_spec, connections[number]),
            task,
            gauge=gauges[number],
            serial=serial,
            keep_inside=offers.keep_inside,
        )
        sizes = [buffer.nbytes for buffer in offers.taken.values()]
        pickling.send(connections[number], Reply(result, offers.places, sizes))


def _spec(connection: "Connection[Any, Any]") -> WorkerSpec:
    pickling.send(connection, None)
    spec: WorkerSpec = pickling.unpack(*receive(connection))
    return spec
