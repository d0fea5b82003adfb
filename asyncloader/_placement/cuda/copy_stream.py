"""Copying one batch's slabs to one GPU."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from asyncloader._placement.cuda import frameworks
from asyncloader._placement.cuda.leases import DeviceLease, DeviceSlab, Reclaimer, tell_torch
from asyncloader._placement.cuda.slab_copy import SlabCopy
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import SlabLayout
from asyncloader.errors import DeviceError, LoaderError, OutOfMemory
from asyncloader.memory import Buffer, DeviceMemory, MemoryResource, Pooled, TorchMemory
from asyncloader.memory._driver import Driver, cuda
from asyncloader.memory._lease import borrow, give_back

Load = tuple[SlabCopy, Array]

_BATCHES_AHEAD = 2  # dropped batches whose kernels may be unfinished before a copy waits for them

# Streams pass from loader to loader and are never destroyed, because torch keeps cached blocks
# for the stream that they were allocated on.
_spare_streams: dict[tuple[Driver, int], list[Any]] = {}
# After a CUDA error a copy may still be running, so its memory is never used again.
_poisoned: list[object] = []


class _Slabs:
    """One parcel's device memory: where it arrives, and where its fields are delivered from."""

    def __init__(self, slab_copy: SlabCopy, host: Array, resource: MemoryResource) -> None:
        self.slab_copy = slab_copy
        self.host = host
        self.resource = resource
        self.buffers: list[Buffer] = []

    def sizes(self) -> list[int]:
        outputs = [layout.nbytes for layout in self.slab_copy.outputs]
        return [*outputs, self.slab_copy.nbytes] if self.slab_copy.conversions else outputs

    @property
    def arrival(self) -> int:
        return self.buffers[-1].ptr


class CopyStream:
    """A loader's copy stream on one GPU. Any number of threads may call `transfer`."""

    def __init__(self, device: int, resource: MemoryResource | None) -> None:
        self._driver = cuda()
        self._device = device
        self._given = resource
        self._defaults: dict[bool, MemoryResource] = {}
        self._lock = threading.Lock()
        self._stream: Any = None
        self._returns: Reclaimer | None = None

    @property
    def open(self) -> bool:
        return self._returns is not None and self._returns.attended

    def close(self) -> None:
        """Free what was dropped. A batch that is still held frees its own memory later."""
        if self._returns is not None:
            self._returns.attended = False
            self._returns.drain()
        for resource in self._defaults.values():
            if isinstance(resource, Pooled):
                resource.release()

    def transfer(self, loads: Sequence[Load], arrays: dict[int, Any]) -> Callable[[], None]:
        """Copy and convert, and put the device arrays in `arrays`.

        Returns only when the GPU has finished, so the calling thread owns the host slabs for the
        whole copy, whatever is cancelled meanwhile. The result is to be called at the hand-over.
        """
        driver = self._driver
        slabs = [
            _Slabs(slab_copy, host, self._resource(slab_copy.backend)) for slab_copy, host in loads
        ]
        try:
            with driver.on(self._device):
                returns = self._attend()
                kernels = {
                    leaf: driver.load(conversion.code, self._device)
                    for slab_copy, _ in loads
                    for leaf, conversion in slab_copy.conversions.items()
                }
                returns.collect(_BATCHES_AHEAD * sum(len(s.slab_copy.outputs) for s in slabs))
                try:
                    self._allocate(slabs)
                except OutOfMemory:
                    returns.collect(0)
                    returns.drain_neighbours()
                    self._allocate(slabs)
                try:
                    for group in slabs:
                        self._enqueue(group, kernels)
                    driver.wait(driver.record(self._stream.ptr))
                except BaseException:
                    _poisoned.append(slabs)
                    raise
                try:
                    return self._export(slabs, returns, arrays)
                finally:
                    self._free(slabs)
        except RuntimeError as error:
            if isinstance(error, LoaderError) or "CUDA" not in type(error).__name__:
                raise
            raise DeviceError(
                f"CUDA failed on cuda:{self._device}: {error}. An earlier kernel of the model may "
                "be the cause; CUDA_LAUNCH_BLOCKING=1 shows which."
            ) from error

    def _resource(self, backend: str) -> MemoryResource:
        if self._given is not None:
            return self._given
        torch = backend == "torch"
        if torch not in self._defaults:
            made = TorchMemory(self._device) if torch else Pooled(DeviceMemory(self._device))
            self._defaults.setdefault(torch, made)
        return self._defaults[torch]

    def _attend(self) -> Reclaimer:
        with self._lock:
            if self._returns is None:
                spare = _spare_streams.setdefault((self._driver, self._device), [])
                try:
                    self._stream = spare.pop()
                except IndexError:
                    self._stream = self._driver.stream()
                weakref.finalize(self, spare.append, self._stream)
                self._returns = Reclaimer(self._driver, self._device, self._stream)
            self._returns.attended = True
            return self._returns

    def _allocate(self, slabs: list[_Slabs]) -> None:
        try:
            for group in slabs:
                for nbytes in group.sizes():
                    group.buffers.append(borrow(group.resource, max(1, nbytes), self._stream))
        except BaseException:
            self._free(slabs)
            raise

    def _free(self, slabs: list[_Slabs]) -> None:
        for group in slabs:
            while group.buffers:
                give_back(group.resource, group.buffers.pop(), self._stream)

    def _enqueue(self, group: _Slabs, kernels: dict[int, Any]) -> None:
        slab_copy, arrival = group.slab_copy, group.arrival
        if slab_copy.nbytes:
            source = group.host.__array_interface__["data"][0]
            self._driver.copy(arrival, source, slab_copy.nbytes, self._stream)
        for layout, buffer in zip(slab_copy.outputs, group.buffers, strict=False):
            for leaf, field, offset in layout.members:
                if (conversion := slab_copy.conversions.get(leaf)) and field.nbytes:
                    count = math.prod(field.shape)
                    arguments = (
                        buffer.ptr + offset,
                        arrival + slab_copy.offsets[leaf],
                        arrival + slab_copy.constant_offsets.get(leaf, 0),
                        count,
                        conversion.inner,
                        conversion.channels,
                    )
                    self._driver.launch(kernels[leaf], arguments, count, self._stream)

    def _export(
        self, slabs: list[_Slabs], returns: Reclaimer, arrays: dict[int, Any]
    ) -> Callable[[], None]:
        """Make the arrays. The buffers that a lease takes over are removed from `slabs`."""
        driver, device = self._driver, self._device
        slots: list[DeviceSlab] = []
        tracked: list[tuple[DeviceSlab, Any]] = []  # slabs that torch's allocator looks after
        for group in slabs:
            backend = group.slab_copy.backend
            pairs: list[tuple[SlabLayout, Buffer]] = list(
                zip(group.slab_copy.outputs, group.buffers, strict=False)
            )
            for layout, buffer in pairs:
                if backend == "jax":
                    for leaf, field, at in layout.members:
                        arrays[leaf] = frameworks.copied_to_jax(
                            driver, buffer.ptr + at, field, device
                        )
                elif backend == "torch" and type(group.resource) is TorchMemory:
                    tracked.append((DeviceSlab(group.resource, None), buffer.owner))
                    for leaf, field, at in layout.members:
                        arrays[leaf] = frameworks.in_torch_storage(buffer, at, field)
                else:
                    group.buffers.remove(buffer)
                    slots.append(DeviceSlab(group.resource, buffer))
                    owner = DeviceLease(returns, slots[-1])
                    for leaf, field, at in layout.members:
                        ptr = buffer.ptr + at
                        arrays[leaf] = frameworks.borrowed(
                            driver, backend, ptr, field, owner, device
                        )

        def hand_over() -> None:
            streams = frameworks.current_streams(driver, device) if slots or tracked else {}
            for slot in slots:
                slot.streams.update(streams)
            for pace, slab in tracked:
                for stream in streams.values():
                    tell_torch(slab, stream)
                pace.streams.update(streams)
                returns.drop(pace)

        return hand_over
