"""The contract of a memory resource, and what our own resources share.

`deallocate` runs in finalizers, so it can interrupt any other call on the same thread, or come from
a thread that holds any lock. Our resources therefore change their containers only by single atomic
calls. Under their re-entrant locks they do only integer arithmetic, because a call or a new
container could start a garbage collection, or wait.
"""

from abc import ABC, abstractmethod
from typing import Any

from asyncloader._util import checks
from asyncloader.errors import OptionError, OptionTypeError, UsageError
from asyncloader.memory._device import Device


class Buffer:
    """`nbytes` bytes at the address `ptr`. `owner` is whatever must stay alive while they are used.

    Buffers compare by identity: give back the very object that `allocate` returned.
    """

    __slots__ = ("nbytes", "owner", "ptr")

    def __init__(self, ptr: int, nbytes: int, owner: Any = None) -> None:
        self.ptr = ptr
        self.nbytes = nbytes
        self.owner = owner

    def __repr__(self) -> str:
        return f"Buffer(ptr={self.ptr:#x}, nbytes={self.nbytes})"


class MemoryResource(ABC):
    """A source of memory. Both methods must be thread-safe."""

    device: Device
    """Where the memory lies."""
    host_accessible: bool
    """Whether the CPU can read and write it."""
    device_accessible: bool
    """Whether a GPU can."""

    @abstractmethod
    def allocate(self, nbytes: int, *, alignment: int = 256, stream: Any = None) -> Buffer:
        """Return `nbytes` uninitialised bytes at a multiple of `alignment`, a power of two.

        Zero bytes is a valid request. Raises `OutOfMemory` when the memory cannot be had.
        """

    @abstractmethod
    def deallocate(self, buffer: Buffer, *, stream: Any = None) -> None:
        """Take back a buffer that `allocate` returned, once.

        Finalizers call this: on any thread, and even in the middle of this resource's `allocate`.
        """

    def _not_allocated(self, buffer: object) -> UsageError:
        """The error for a double or foreign deallocation."""
        return UsageError(
            f"{buffer!r} is not in use from {self!r}: it was deallocated already, "
            "or it came from another resource."
        )


class Adaptor(MemoryResource):
    """A resource whose memory comes from `upstream`, and lies where that one's does."""

    def __init__(self, upstream: MemoryResource) -> None:
        if not isinstance(upstream, MemoryResource):
            raise OptionTypeError(
                f"upstream must be a memory resource, such as HostMemory(), not {upstream!r}."
            )
        self.upstream = upstream
        self.device = upstream.device
        self.host_accessible = upstream.host_accessible
        self.device_accessible = upstream.device_accessible

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.upstream!r})"


class OwnedMemory(MemoryResource):
    """A resource whose buffers are freed by dropping their `owner`."""

    _live: set[Buffer]

    def deallocate(self, buffer: Buffer, *, stream: Any = None) -> None:
        try:
            self._live.remove(buffer)
        except KeyError:
            raise self._not_allocated(buffer) from None
        buffer.owner = None


def check_request(nbytes: int, alignment: int) -> tuple[int, int]:
    """Return the arguments of `allocate` as plain ints, or say what is wrong with them."""
    if type(nbytes) is not int or nbytes < 0:
        nbytes = checks.integer("nbytes", nbytes)
    if type(alignment) is not int or alignment < 1:
        alignment = checks.integer("alignment", alignment, minimum=1)
    if alignment & (alignment - 1):
        raise OptionError(f"alignment must be a power of two, not {alignment}.")
    return nbytes, alignment
