"""Copying one batch's slabs to one GPU."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from asyncloader._placement.cuda import frameworks, jpeg_decoder
from asyncloader._placement.cuda.image_copy import ImageCopy
from asyncloader._placement.cuda.leases import DeviceLease, DeviceSlab, Reclaimer, tell_torch
from asyncloader._placement.cuda.slab_copy import SlabCopy
from asyncloader._util.dtypes import Array
from asyncloader.errors import DeviceError, LoaderError, OutOfMemory
from asyncloader.memory import Buffer, DeviceMemory, MemoryResource, Pooled, TorchMemory
from asyncloader.memory._driver import Driver, cuda
from asyncloader.memory._lease import borrow, give_back

Copy = tuple[SlabCopy, Array] | tuple[ImageCopy, None]

_BATCHES_AHEAD = 2  # dropped batches whose kernels may be unfinished before a copy waits for them

# Streams pass from loader to loader and are never destroyed, because torch keeps cached blocks
# for the stream that they were allocated on.
_spare_streams: dict[tuple[Driver, int], list[Any]] = {}
# After a CUDA error a copy may still be running, so its memory is never used again.
_never_freed: list[object] = []


class _Transfer:
    """The device buffers of one slab copy: its outputs, then any input of a conversion."""

    __slots__ = ("buffers", "host", "leases", "resource", "slab_copy")

    def __init__(
        self, slab_copy: SlabCopy | ImageCopy, host: Any, resource: MemoryResource
    ) -> None:
        self.slab_copy = slab_copy
        self.host = host
        self.resource = resource
        self.buffers: list[Buffer] = []
        self.leases: list[DeviceLease] = []  # of the buffers that arrays have taken over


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

    def transfer(
        self, copies: Sequence[Copy], arrays: dict[int, Any], together: int
    ) -> Callable[[], None]:
        """Copy the slabs, convert them, and put the device arrays in `arrays`.

        This returns only when the GPU has finished, so the calling thread owns the host slabs for
        the whole copy, even if it is cancelled. It must be one of our own, since the GPU stays
        selected. `together` batches count as one towards `_BATCHES_AHEAD`, since they are delivered
        at once. Call the result when the batch is delivered.
        """
        driver = self._driver
        transfers = [_Transfer(copy, host, self._resource(copy.backend)) for copy, host in copies]
        try:
            driver.select(self._device)
            reclaimer = self._activate()
            kernels, outputs = {}, 0
            for slab_copy, _ in copies:
                outputs += len(slab_copy.outputs)
                for leaf, code in slab_copy.codes.items():
                    kernels[leaf] = driver.load(code, self._device)
                if isinstance(slab_copy, ImageCopy):
                    jpeg_decoder.on(self._device)  # if it is missing, before any memory is at stake
            reclaimer.fence()
            reclaimer.collect(math.inf)
            try:
                self._allocate(transfers)
            except OutOfMemory:
                reclaimer.collect(0)
                reclaimer.drain_all()
                self._allocate(transfers)
            copied = None
            try:
                for part in transfers:
                    self._enqueue(part, kernels)
                copied = driver.record(self._stream.ptr)
                # The rest is done during the copy, so that a small one needs no wait.
                hand_over = self._export(transfers, reclaimer, arrays, copied)
                reclaimer.collect(_BATCHES_AHEAD * together * outputs)
            finally:
                self._finish(transfers, copied)
            return hand_over
        except RuntimeError as error:
            if isinstance(error, LoaderError) or "CUDA" not in type(error).__name__:
                raise
            raise DeviceError(
                f"CUDA failed on cuda:{self._device}: {error}. An earlier kernel of the model may "
                "be the cause; CUDA_LAUNCH_BLOCKING=1 shows which."
            ) from error

    def _finish(self, transfers: list[_Transfer], copied: Any) -> None:
        """Let go of the memory when the copy has ended, and never if that cannot be known."""
        ended = False
        try:
            if copied is not None:
                self._driver.wait(copied)
                ended = True
        finally:
            if ended:
                self._free(transfers)
            else:
                _never_freed.append(transfers)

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
                for nbytes in part.slab_copy.device_sizes:
                    part.buffers.append(borrow(part.resource, nbytes, self._stream))
        except BaseException:
            self._free(transfers)
            raise

    def _free(self, transfers: list[_Transfer]) -> None:
        for part in transfers:
            part.leases.clear()
            while part.buffers:
                give_back(part.resource, part.buffers.pop(), self._stream)

    def _enqueue(self, part: _Transfer, kernels: dict[int, Any]) -> None:
        slab_copy, destination = part.slab_copy, part.buffers[-1].ptr
        if isinstance(slab_copy, ImageCopy):
            slab_copy.enqueue(self._driver, part.buffers, kernels, self._stream)
            return
        if slab_copy.nbytes:
            source = part.host.__array_interface__["data"][0]
            self._driver.copy(destination, source, slab_copy.nbytes, self._stream)
        if not slab_copy.conversions:
            return
        for layout, buffer in zip(slab_copy.outputs, part.buffers, strict=False):
            for leaf, field, offset in layout.members:
                if field.nbytes:
                    conversion, count = slab_copy.conversions[leaf], math.prod(field.shape)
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
        self, transfers: list[_Transfer], reclaimer: Reclaimer, arrays: dict[int, Any], copied: Any
    ) -> Callable[[], None]:
        """Make the arrays. The buffers that a lease takes over are removed from `transfers`."""
        driver, device = self._driver, self._device
        leased: list[DeviceSlab] = []
        tracked: list[tuple[DeviceSlab, Any]] = []  # slabs that torch's allocator looks after
        for part in transfers:
            backend = part.slab_copy.backend
            torchs_own = backend == "torch" and type(part.resource) is TorchMemory
            if not (torchs_own or backend == "cupy"):
                driver.wait(copied)  # a framework that imports memory may read it
            for layout, buffer in list(zip(part.slab_copy.outputs, part.buffers, strict=False)):
                if backend == "jax":
                    for leaf, field, at in layout.members:
                        ptr = buffer.ptr + at
                        arrays[leaf] = frameworks.copied_to_jax(driver, ptr, field, device)
                elif torchs_own:
                    tracked.append((DeviceSlab(part.resource, None), buffer.owner))
                    for leaf, field, at in layout.members:
                        arrays[leaf] = frameworks.torch_view(buffer, at, field)
                else:
                    part.buffers.remove(buffer)
                    leased.append(DeviceSlab(part.resource, buffer))
                    part.leases.append(owner := DeviceLease(reclaimer, leased[-1]))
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
