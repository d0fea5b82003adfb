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
from asyncloader.errors import DeviceError, LoaderError, OutOfMemory
from asyncloader.memory import Buffer, DeviceMemory, MemoryResource, Pooled, TorchMemory
from asyncloader.memory._driver import Driver, cuda
from asyncloader.memory._lease import borrow, give_back

_Copy = tuple[SlabCopy, Array]

_BATCHES_AHEAD = 2  # dropped batches whose kernels may be unfinished before a copy waits for them

# Streams pass from loader to loader and are never destroyed, because torch keeps cached blocks
# for the stream that they were allocated on.
_spare_streams: dict[tuple[Driver, int], list[Any]] = {}
# After a CUDA error a copy may still be running, so its memory is never used again.
_poisoned: list[object] = []


class _Transfer:
    """The device buffers of one slab copy: its outputs, then any input of a conversion."""

    def __init__(self, slab_copy: SlabCopy, host: Array, resource: MemoryResource) -> None:
        self.slab_copy = slab_copy
        self.host = host
        self.resource = resource
        self.buffers: list[Buffer] = []

    def sizes(self) -> list[int]:
        outputs = [layout.nbytes for layout in self.slab_copy.outputs]
        return [*outputs, self.slab_copy.nbytes] if self.slab_copy.conversions else outputs

    @property
    def destination(self) -> int:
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
        self._reclaimer: Reclaimer | None = None

    @property
    def open(self) -> bool:
        return self._reclaimer is not None and self._reclaimer.active

    def close(self) -> None:
        """Free what was dropped. A batch that is still held frees its own memory later."""
        if self._reclaimer is not None:
            self._reclaimer.active = False
            self._reclaimer.drain()
        for resource in self._defaults.values():
            if isinstance(resource, Pooled):
                resource.release()

    def transfer(self, copies: Sequence[_Copy], arrays: dict[int, Any]) -> Callable[[], None]:
        """Copy the slabs, convert them, and put the device arrays in `arrays`.

        This returns only when the GPU has finished, so the calling thread owns the host slabs for
        the whole copy, even if it is cancelled. Call the result when the batch is delivered.
        """
        driver = self._driver
        transfers = [_Transfer(copy, host, self._resource(copy.backend)) for copy, host in copies]
        try:
            with driver.on(self._device):
                reclaimer = self._activate()
                kernels = {
                    leaf: driver.load(conversion.code, self._device)
                    for slab_copy, _ in copies
                    for leaf, conversion in slab_copy.conversions.items()
                }
                reclaimer.collect(_BATCHES_AHEAD * sum(len(t.slab_copy.outputs) for t in transfers))
                try:
                    self._allocate(transfers)
                except OutOfMemory:
                    reclaimer.collect(0)
                    reclaimer.drain_all()
                    self._allocate(transfers)
                try:
                    for part in transfers:
                        self._enqueue(part, kernels)
                    driver.wait(driver.record(self._stream.ptr))
                except BaseException:
                    _poisoned.append(transfers)
                    raise
                try:
                    return self._export(transfers, reclaimer, arrays)
                finally:
                    self._free(transfers)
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

    def _activate(self) -> Reclaimer:
        with self._lock:
            if self._reclaimer is None:
                spare = _spare_streams.setdefault((self._driver, self._device), [])
                try:
                    self._stream = spare.pop()
                except IndexError:
                    self._stream = self._driver.stream()
                weakref.finalize(self, spare.append, self._stream)
                self._reclaimer = Reclaimer(self._driver, self._device, self._stream)
            self._reclaimer.active = True
            return self._reclaimer

    def _allocate(self, transfers: list[_Transfer]) -> None:
        try:
            for part in transfers:
                for nbytes in part.sizes():
                    part.buffers.append(borrow(part.resource, max(1, nbytes), self._stream))
        except BaseException:
            self._free(transfers)
            raise

    def _free(self, transfers: list[_Transfer]) -> None:
        for part in transfers:
            while part.buffers:
                give_back(part.resource, part.buffers.pop(), self._stream)

    def _enqueue(self, part: _Transfer, kernels: dict[int, Any]) -> None:
        slab_copy, destination = part.slab_copy, part.destination
        if slab_copy.nbytes:
            source = part.host.__array_interface__["data"][0]
            self._driver.copy(destination, source, slab_copy.nbytes, self._stream)
        for layout, buffer in zip(slab_copy.outputs, part.buffers, strict=False):
            for leaf, field, offset in layout.members:
                if (conversion := slab_copy.conversions.get(leaf)) and field.nbytes:
                    count = math.prod(field.shape)
                    arguments = (
                        buffer.ptr + offset,
                        destination + slab_copy.offsets[leaf],
                        destination + slab_copy.constant_offsets.get(leaf, 0),
                        count,
                        conversion.inner,
                        conversion.channels,
                    )
                    self._driver.launch(kernels[leaf], arguments, count, self._stream)

    def _export(
        self, transfers: list[_Transfer], reclaimer: Reclaimer, arrays: dict[int, Any]
    ) -> Callable[[], None]:
        """Make the arrays. The buffers that a lease takes over are removed from `transfers`."""
        driver, device = self._driver, self._device
        leased: list[DeviceSlab] = []
        tracked: list[tuple[DeviceSlab, Any]] = []  # slabs that torch's allocator looks after
        for part in transfers:
            backend = part.slab_copy.backend
            for layout, buffer in list(zip(part.slab_copy.outputs, part.buffers, strict=False)):
                if backend == "jax":
                    for leaf, field, at in layout.members:
                        ptr = buffer.ptr + at
                        arrays[leaf] = frameworks.copied_to_jax(driver, ptr, field, device)
                elif backend == "torch" and type(part.resource) is TorchMemory:
                    tracked.append((DeviceSlab(part.resource, None), buffer.owner))
                    for leaf, field, at in layout.members:
                        arrays[leaf] = frameworks.torch_view(buffer, at, field)
                else:
                    part.buffers.remove(buffer)
                    leased.append(DeviceSlab(part.resource, buffer))
                    owner = DeviceLease(reclaimer, leased[-1])
                    for leaf, field, at in layout.members:
                        ptr = buffer.ptr + at
                        arrays[leaf] = frameworks.view_of(
                            driver, backend, ptr, field, owner, device
                        )

        def hand_over() -> None:
            streams = frameworks.current_streams(driver, device) if leased or tracked else {}
            for slab in leased:
                slab.streams.update(streams)
            for marker, tensor in tracked:
                for stream in streams.values():
                    tell_torch(tensor, stream)
                marker.streams.update(streams)
                reclaimer.drop(marker)

        return hand_over
