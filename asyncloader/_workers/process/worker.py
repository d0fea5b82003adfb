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
_MAX_OVERSIZE = 4  # a slab may be this many times too large, since a kept batch keeps all of it

Offer = tuple[int, int]  # a slab's offset in the shared file, and its size


class Message(NamedTuple):
    serial: int
    spec_version: int
    offers: list[Offer]
    task: bytes


class Reply(NamedTuple):
    result: bytes
    places: list[tuple[int, int, int]]  # for each buffer of the result: offer, start and size
    sizes: list[int]  # of the slabs that the batch took


class _OfferedMemory(MemoryResource):
    """Allocates from the slabs offered with one task, and asks the loader if none fits."""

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
            if nbytes <= size <= _MAX_OVERSIZE * nbytes and number not in self.taken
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
        """Tell pickle to leave out an array that lies in a slab, and note where it lies."""
        raw = np.frombuffer(buffer.raw(), np.uint8)
        address = raw.ctypes.data
        for number, slab in self.taken.items():
            if 0 <= address - slab.ptr < slab.nbytes:
                self.places.append((number, address - slab.ptr, len(raw)))
                return False
        return True


def serve(
    connections: "list[Connection[Any, Any]]",
    statuses: list[Any],
    batches: int,
    spec: WorkerSpec | None = None,
) -> NoReturn:
    """Answer tasks, oldest first, until the loader closes a connection.

    A worker that has not inherited its `spec` asks the loader for each version.
    """
    offers = _OfferedMemory(batches)
    core, poller = WorkerCore(offers), select.poll()
    numbers = {connection.fileno(): number for number, connection in enumerate(connections)}
    for descriptor in numbers:
        poller.register(descriptor, select.POLLIN)
    waiting: dict[int, Message] = {}
    while True:
        for descriptor, _ in poller.poll(0 if waiting else None):
            waiting[numbers[descriptor]] = connections[numbers[descriptor]].recv()
        number = min(waiting, key=lambda number: waiting[number].serial)
        serial, spec_version, offered, task = waiting.pop(number)
        offers.begin(connections[number], offered)
        result = core.answer(
            spec_version,
            functools.partial(_spec, spec, connections[number]),
            task,
            status=statuses[number],
            serial=serial,
            keep_inside=offers.keep_inside,
        )
        sizes = [buffer.nbytes for buffer in offers.taken.values()]
        pickling.send(connections[number], Reply(result, offers.places, sizes))


def _spec(spec: WorkerSpec | None, connection: "Connection[Any, Any]") -> WorkerSpec:
    if spec is None:
        pickling.send(connection, None)
        spec = pickling.unpack_apart(receive(connection))
    assert spec is not None
    return spec
