"""Device memory is reused only when the consumer has dropped it and its kernels have finished."""

import contextlib
import sys
import weakref
from collections import deque
from typing import Any

import numpy as np

from asyncloader._util import dtypes, trees
from asyncloader.errors import OptionTypeError
from asyncloader.memory import Buffer, MemoryResource
from asyncloader.memory._driver import Driver
from asyncloader.memory._lease import give_back

_PER_THREAD_STREAM = 2  # this handle means another stream on each thread


class DeviceSlab:
    """A device slab, and the streams that may have work queued on it."""

    __slots__ = ("buffer", "events", "resource", "streams")

    def __init__(self, resource: MemoryResource, buffer: Buffer | None) -> None:
        self.resource = resource
        self.buffer = buffer  # None if torch owns the memory, and this only limits run-ahead
        self.streams: dict[int, object] = {}  # by handle; the object keeps the handle valid
        self.events: list[Any] = []


_leased: set[DeviceSlab] = set()
# torch keeps only a foreign stream's handle, and uses it at a time that we cannot see.
_given_to_torch: dict[int, object] = {}
_reclaimers: "set[weakref.ref[Reclaimer]]" = set()


class Reclaimer:
    """Frees one GPU's dropped slabs once the kernels that use them have finished."""

    def __init__(self, driver: Driver, device: int, stream: Any) -> None:
        self.active = True  # while copy threads call `fence`. Otherwise `drop` does.
        self._driver = driver
        self._device = device
        self._stream = stream
        self._dropped: deque[DeviceSlab] = deque()
        self._pending: deque[DeviceSlab] = deque()
        _reclaimers.add(weakref.ref(self, _reclaimers.discard))

    def drop(self, slab: DeviceSlab) -> None:
        """Finalizers call this, so while `active` it takes no lock and makes no CUDA call."""
        _leased.discard(slab)
        self._dropped.append(slab)
        if not self.active:
            self.drain()

    def fence(self) -> None:
        """Record the events that the dropped slabs must wait for.

        They are recorded only now, since the consumer could queue kernels until the drop.
        """
        slabs = list(iter(lambda: _pop(self._dropped), None))
        events: dict[int, Any] = {}  # one for each stream serves all, as it follows every drop
        for slab in slabs:
            streams = slab.streams.copy()
            if _PER_THREAD_STREAM in streams:
                self._driver.synchronize()
            else:
                for handle, stream in streams.items():
                    if handle not in events:
                        events[handle] = self._record(handle, stream)
                    slab.events.append(events[handle])
            self._pending.append(slab)

    def collect(self, max_pending: float) -> None:
        """Free the finished slabs, and wait until at most `max_pending` are unfinished.

        The wait keeps a consumer whose CPU runs far ahead of its GPU from filling the memory.
        """
        driver = self._driver
        while self._pending and (slab := _pop(self._pending)):
            if not all(map(driver.is_done, slab.events)):
                if self.active and len(self._pending) < max_pending:
                    self._pending.appendleft(slab)
                    return
                for event in slab.events:
                    driver.wait(event)
            if slab.buffer is not None:
                give_back(slab.resource, slab.buffer, self._stream)

    def drain(self) -> None:
        """Wait for every dropped slab, and free it."""
        if (self._dropped or self._pending) and not sys.is_finalizing():
            # After a CUDA error the memory's state is unknown, and it is never used again.
            with contextlib.suppress(RuntimeError), self._driver.on(self._device):
                self.fence()
                self.collect(0)

    __del__ = drain

    def drain_all(self) -> None:
        """Drain every loader on this GPU, since an idle one has no copy thread to do it."""
        for reference in _reclaimers.copy():
            other = reference()
            if other and (other._driver, other._device) == (self._driver, self._device):
                other.drain()

    def _record(self, handle: int, stream: Any) -> Any:
        device = _gpu_of(stream, self._device)
        if device == self._device:
            return self._driver.record(handle)
        with self._driver.on(device):  # an event must belong to its stream's GPU
            return self._driver.record(handle)


def _gpu_of(stream: Any, default: Any) -> Any:
    """The GPU of a CuPy or torch stream. Bare handles and default streams do not say."""
    device = getattr(stream, "device_id", getattr(stream, "device_index", -1))
    return device if device >= 0 and handle_of(stream) > _PER_THREAD_STREAM else default


def _pop(slabs: deque[DeviceSlab]) -> DeviceSlab | None:
    try:
        return slabs.popleft()
    except IndexError:
        return None


class DeviceLease:
    """The owner of every array on one device slab."""

    __slots__ = ("_reclaimer", "_slab")

    def __init__(self, reclaimer: Reclaimer, slab: DeviceSlab) -> None:
        self._reclaimer = reclaimer
        self._slab = slab
        _leased.add(slab)

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            self._reclaimer.drop(self._slab)


def handle_of(stream: Any) -> int:
    """The raw handle of a CuPy or torch stream."""
    if isinstance(stream, int) and not isinstance(stream, bool):
        return stream
    for name in ("ptr", "cuda_stream"):
        if isinstance(handle := getattr(stream, name, None), int):
            return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise OptionTypeError(f"stream must be a CuPy or torch stream, or a handle, not {stream!r}.")


def tell_torch(tensor: Any, stream: Any) -> None:
    """Call torch's `record_stream`, which covers its own memory and silently ignores ours."""
    cuda = sys.modules["torch"].cuda
    if not isinstance(stream, cuda.Stream):
        handle, device = handle_of(stream), _gpu_of(stream, tensor.device)
        _given_to_torch[handle] = stream
        stream = cuda.ExternalStream(handle, device) if handle > 1 else cuda.default_stream(device)
    tensor.record_stream(stream)


def record_stream(batch: Any, stream: Any) -> None:
    """Declare that `stream` also uses `batch`, or any part or view of it.

    When you drop the batch, its memory is not reused until the work queued on that stream has
    finished. You need not declare the stream that was current when the batch was delivered.
    The call does nothing for JAX arrays and for fields on the host.
    """
    handle = handle_of(stream)
    for leaf in trees.flatten(batch, open_list=dtypes.holds_arrays)[0]:
        if dtypes.is_tensor(leaf) and leaf.is_cuda:
            tell_torch(leaf, stream)
            address = leaf.data_ptr()
        elif isinstance(leaf, np.ndarray) or not isinstance(
            address := getattr(getattr(leaf, "data", None), "ptr", None), int
        ):
            continue
        for slab in _leased.copy():
            if slab.buffer and slab.buffer.ptr <= address < slab.buffer.ptr + slab.buffer.nbytes:
                slab.streams[handle] = stream
