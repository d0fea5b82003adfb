"""Slabs leased to batches: the memory is freed when the last view of it is dropped."""

import gc
import sys
from collections import deque
from threading import get_ident
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._util.layout import ALIGNMENT, Field
from asyncloader.errors import OutOfMemory, UsageError
from asyncloader.memory._resource import Buffer, MemoryResource

# Garbage collection can run a lease's finalizer during a call to its own resource, whose lock may
# not be re-entrant. So each thread that is in such a call postpones its deallocations here.
_postponed: dict[int, list[tuple[MemoryResource, Buffer, Any]]] = {}


def borrow(resource: MemoryResource, nbytes: int, stream: Any = None) -> Buffer:
    """Allocate a slab, and check the size and alignment of what the resource gave."""
    thread = get_ident()
    outer = thread not in _postponed
    if outer:
        _postponed[thread] = []
    try:
        buffer = resource.allocate(nbytes, alignment=ALIGNMENT, stream=stream)
    finally:
        if outer:
            _run_postponed(thread)
    if buffer.nbytes < nbytes or buffer.ptr % ALIGNMENT or not buffer.ptr:
        give_back(resource, buffer, stream)
        raise UsageError(
            f"{resource!r} was asked for {nbytes} bytes at a multiple of {ALIGNMENT}, "
            f"but gave {buffer.nbytes} at {buffer.ptr:#x}."
        )
    return buffer


def give_back(resource: MemoryResource, buffer: Buffer, stream: Any = None) -> None:
    """Deallocate a slab. Safe in a finalizer."""
    thread = get_ident()
    if thread in _postponed:
        _postponed[thread].append((resource, buffer, stream))
        return
    _postponed[thread] = []
    try:
        resource.deallocate(buffer, stream=stream)
    finally:
        _run_postponed(thread)


def _run_postponed(thread: int) -> None:
    for resource, buffer, stream in _postponed.pop(thread):
        give_back(resource, buffer, stream)


class Lease:
    """The base of every view of one host slab."""

    __slots__ = ("__array_interface__", "buffer", "resource")

    def __init__(self, resource: MemoryResource, buffer: Buffer, nbytes: int) -> None:
        self.resource = resource
        self.buffer = buffer
        self.__array_interface__ = {
            "data": (buffer.ptr, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }

    # The defaults outlive this module's globals at exit.
    def __del__(self, give_back: Any = give_back, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            give_back(self.resource, self.buffer)


def lease(resource: MemoryResource, nbytes: int) -> Array:
    """A slab of host memory as bytes."""
    if not nbytes:
        return np.empty(0, np.uint8)
    try:
        buffer = borrow(resource, nbytes)
    except OutOfMemory:
        if "jax" not in sys.modules:
            raise
        buffer = None
    if buffer is None:
        gc.collect(0)  # JAX lets go of a dropped array's memory when any collection starts
        buffer = borrow(resource, nbytes)
    return np.asarray(Lease(resource, buffer, nbytes))


class SlabRing:
    """Gives one thread arrays of one shape, each at a fifth of the cost of a lease.

    It keeps a few slabs, and reuses one once every view of it has been dropped.
    """

    _SLABS = 3

    def __init__(self, resource: MemoryResource, field: Field) -> None:
        self._resource = resource
        self._field = field
        self._arrays: deque[Array] = deque(maxlen=self._SLABS)

    def take(self) -> Array:
        for array in self._arrays:
            # Any view has the slab as its base, as do this array and the argument.
            if sys.getrefcount(array.base) == 2:
                return array[...]
        field = self._field
        array = np.ndarray(field.shape, field.dtype, lease(self._resource, field.nbytes))
        self._arrays.append(array)
        return array[...]


def is_leased(array: Array, resource: MemoryResource) -> bool:
    """Whether `array` is a view of a slab from `resource`."""
    owner = getattr(array.base, "base", None)
    return type(owner) is Lease and owner.resource is resource
