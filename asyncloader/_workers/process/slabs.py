"""Both sides of the exchange of slabs. The loader owns them, and offers some with each task."""

import itertools
import mmap
import os
import pickle
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._workers import pickling
from asyncloader.errors import OutOfMemory
from asyncloader.memory import Buffer, Device, HostMemory, MemoryResource, Pooled, SharedMemory
from asyncloader.memory._lease import lease

_CONSTANTS_ROOM = 4096  # bytes after a pinned field, for the constants of its conversion kernel
SHARED_FROM = 32 << 10  # a smaller slab is cheaper to send inside the reply
_MAX_OVERSIZE = 4  # a slab may be this many times too large, since a kept batch keeps all of it

Offer = tuple[int, int]  # a slab's offset in the shared file, and its size
Place = tuple[int, int, int]  # of a buffer: the number of its offer, its start and its size


class BatchMemory:
    """The shared memory that workers write batches into. With `gpu`, it is pinned for that."""

    def __init__(self, gpu: int | None) -> None:
        self.owner = os.getpid()
        self.pinned = gpu is not None
        self.shared = SharedMemory(False if gpu is None else f"cuda:{gpu}")
        self.slabs = Pooled(self.shared)
        self.unanswered: list[Array] = []  # never used again, since a dying worker may still write


class SlabOffers:
    """The loader's side. It sizes the slabs for a task by the latest batches."""

    def __init__(self, memory: BatchMemory) -> None:
        self._memory = memory
        self._room = _CONSTANTS_ROOM * memory.pinned
        self._sizes: Sequence[int] = ()

    def expected(self) -> list[Array]:
        """The slabs that the next batch will probably need."""
        return list(map(self._slab, self._sizes))

    def learn(self, sizes: Sequence[int]) -> None:
        """Note the sizes of the slabs that a batch took."""
        previous = itertools.chain(self._sizes, itertools.repeat(0))
        self._sizes = [
            max(size, old - old // 64) for size, old in zip(sizes, previous, strict=False)
        ]

    def offer(self, slab: Array) -> Offer:
        offset = self._memory.shared._offset(slab.ctypes.data)
        assert offset is not None
        return offset, len(slab) - self._room

    def grant(
        self, connection: "Connection[Any, Any]", size: int, slabs: list[Array]
    ) -> Exception | None:
        """Add a slab for a worker that found none to fit. It waits, so a failure is not raised."""
        try:
            slabs.append(self._slab(size))
        except Exception as error:
            pickling.send(connection, str(error))
            return error
        pickling.send(connection, self.offer(slabs[-1]))
        return None

    def _slab(self, size: int) -> Array:
        return lease(self._memory.slabs, size + self._room)


class OfferedMemory(MemoryResource):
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
        self.places: list[Place] = []

    def allocate(self, nbytes: int, *, alignment: int = 256, stream: Any = None) -> Buffer:
        if nbytes < SHARED_FROM:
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
        if buffer.nbytes < SHARED_FROM:
            self._private.deallocate(buffer)

    def _ask(self, nbytes: int) -> int:
        pickling.send(self._connection, nbytes)
        if isinstance(offer := self._connection.recv(), str):
            raise OutOfMemory(offer)
        self._offers.append(offer)
        return len(self._offers) - 1

    def keep_inside(self, buffer: pickle.PickleBuffer) -> bool:
        """Tell pickle to leave out an array that lies in a slab, and note where it lies."""
        if place := self.place(np.frombuffer(buffer.raw(), np.uint8)):
            self.places.append(place)
        return place is None

    def place(self, raw: Array) -> Place | None:
        """Where some bytes lie, if that is in a slab of this task."""
        address = raw.ctypes.data
        for number, slab in self.taken.items():
            if 0 <= address - slab.ptr < slab.nbytes:
                return number, address - slab.ptr, len(raw)
        return None
