"""Where batches live. A resource allocates; an adaptor wraps an `upstream` and adds one thing."""

from asyncloader.memory._cuda import DeviceMemory, ManagedMemory, PinnedMemory
from asyncloader.memory._device import Device
from asyncloader.memory._host import HostMemory
from asyncloader.memory._limited import Limited
from asyncloader.memory._pooled import Pooled
from asyncloader.memory._resource import Buffer, MemoryResource
from asyncloader.memory._shared import SharedMemory
from asyncloader.memory._torch import TorchMemory
from asyncloader.memory._tracked import Tracked

__all__ = [
    "Buffer",
    "Device",
    "DeviceMemory",
    "HostMemory",
    "Limited",
    "ManagedMemory",
    "MemoryResource",
    "PinnedMemory",
    "Pooled",
    "SharedMemory",
    "TorchMemory",
    "Tracked",
]
