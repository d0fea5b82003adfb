"""The three kinds of memory that the CUDA runtime allocates."""

import contextlib
from typing import Any, ClassVar

from asyncloader.errors import OptionError, OutOfMemory
from asyncloader.memory._device import Device
from asyncloader.memory._driver import Kind, cuda
from asyncloader.memory._resolve import resolve_device
from asyncloader.memory._resource import Buffer, MemoryResource, check_request

_NATIVE_ALIGNMENT = 256


class _CudaMemory(MemoryResource):
    _kind: ClassVar[Kind]
    device_accessible = True

    def __init__(self, device: Any = "cuda") -> None:
        gpu = resolve_device(device)
        if gpu.index is None:
            raise OptionError(f"{type(self).__name__} needs a GPU, not {device!r}.")
        self._gpu = gpu.index
        self._driver = cuda()
        self._live: dict[Buffer, int] = {}
        self.device = Device("cpu") if self._kind == "pinned" else gpu

    def allocate(self, nbytes: int, *, alignment: int = 256, stream: Any = None) -> Buffer:
        nbytes, alignment = check_request(nbytes, alignment)
        size = max(1, nbytes) + max(0, alignment - _NATIVE_ALIGNMENT)
        try:
            if size >= 1 << 62:
                raise OutOfMemory
            with self._driver.on(self._gpu):
                base = self._driver.allocate(self._kind, size)
        except OutOfMemory as error:
            raise OutOfMemory(
                f"Cannot allocate {nbytes:,} bytes of {self._kind} memory for cuda:{self._gpu}. "
                "Lower batch_size or prefetch, keep fewer batches, or leave more memory free "
                "(JAX takes 75% of a GPU unless XLA_PYTHON_CLIENT_MEM_FRACTION says less)."
            ) from error
        buffer = Buffer(base + -base % alignment, nbytes)
        self._live[buffer] = base
        return buffer

    def deallocate(self, buffer: Buffer, *, stream: Any = None) -> None:
        base = self._live.pop(buffer, None)
        if base is None:
            raise self._not_allocated(buffer)
        # After a CUDA error nothing can be freed, and every other call reports that error.
        with contextlib.suppress(RuntimeError), self._driver.on(self._gpu):
            self._driver.free(self._kind, base)

    def __repr__(self) -> str:
        return f"{type(self).__name__}('cuda:{self._gpu}')"


class PinnedMemory(_CudaMemory):
    """Page-locked host memory of the exact size, which any GPU can copy from asynchronously.

    Pinning is slow, so wrap it in `Pooled`. `device` is the GPU whose context makes the calls.
    """

    _kind = "pinned"
    host_accessible = True


class DeviceMemory(_CudaMemory):
    """A GPU's own memory. Freeing it waits for the whole GPU, so wrap it in `Pooled`."""

    _kind = "device"
    host_accessible = False


class ManagedMemory(_CudaMemory):
    """Memory that moves between the host and a GPU on demand, for `memory` or `device_memory`."""

    _kind = "managed"
    host_accessible = True
