"""An adaptor that keeps blocks for reuse."""

import sys
import threading
from collections import deque
from typing import Any

from asyncloader._util import checks
from asyncloader.memory._resource import Adaptor, Buffer, MemoryResource, check_request

# The idle blocks of one size class, oldest first. An entry has the time of its return, its size,
# the block, and the stream that it was returned with.
_FreeList = deque[tuple[int, int, Buffer, Any]]

_SPARE_BYTES = 32 << 20  # room for ragged small batches, which spread over many classes
_WINDOW = 1024  # a peak is forgotten after one to two windows of this many deallocations


class Pooled(Adaptor):
    """Keeps deallocated blocks and hands them out again, the most recently used first.

    Requests are rounded up to a size class, by less than an eighth (or 64 bytes). When more than
    `max_idle_bytes` lie idle, the blocks unused for longest go back to `upstream`. By default the
    bound is the recent peak in use, plus a quarter, plus 32 MiB. Idle blocks also go back when
    `upstream` runs out of memory, on `release()`, and when the pool is dropped.

    The pool does not wait for CUDA streams, so return a buffer only when all work on it has ended.
    """

    _finalized = True  # until the constructor has succeeded

    def __init__(self, upstream: MemoryResource, max_idle_bytes: int | None = None) -> None:
        super().__init__(upstream)
        self._max_idle = checks.optional_integer("max_idle_bytes", max_idle_bytes)
        self._lock = threading.RLock()
        self._free_lists: dict[tuple[int, int], _FreeList] = {}
        self._live: dict[Buffer, tuple[_FreeList | None, int, Buffer]] = {}
        self._idle = self._used = self._clock = 0
        self._peak = self._window_peak = 0  # over the last window and this one; over this one
        self._finalized = False

    def allocate(self, nbytes: int, *, alignment: int = 256, stream: Any = None) -> Buffer:
        nbytes, alignment = check_request(nbytes, alignment)
        step = 1 << (nbytes.bit_length() - 4) if nbytes > 512 else 64  # 8 classes per doubling
        size = (nbytes + step - 1) & -step
        free = self._free_lists.get((size, alignment))
        if free is None:
            free = self._free_lists.setdefault((size, alignment), deque())
        try:
            block = free.pop()[2]
            reused = size
        except IndexError:
            block, reused = None, 0
        if block is None:
            block, granted = self._new_block(size, nbytes, alignment, stream)
            if granted != size:
                free, size = None, granted  # too small for its class, so never kept
        with self._lock:
            self._idle -= reused
            self._used = used = self._used + size
            if used > self._window_peak:
                self._window_peak = used
                if used > self._peak:
                    self._peak = used
        buffer = Buffer(block.ptr, nbytes, block)
        self._live[buffer] = (free, size, block)
        return buffer

    def deallocate(self, buffer: Buffer, *, stream: Any = None) -> None:
        try:
            free, size, block = self._live.pop(buffer)
        except KeyError:
            raise self._not_allocated(buffer) from None
        buffer.owner = None
        bound = self._max_idle
        if bound is None:
            bound = self._peak + self._peak // 4 + _SPARE_BYTES
        if size > bound or self._finalized:
            free = None
        with self._lock:
            self._used -= size
            if free is not None:
                self._idle += size
            self._clock = now = self._clock + 1
            if not now % _WINDOW:
                self._peak, self._window_peak = self._window_peak, self._used
        if free is None:
            self.upstream.deallocate(block, stream=stream)
        else:
            free.append((now, size, block, stream))
        while self._idle > bound and self._evict_oldest():
            pass

    def release(self) -> None:
        """Give every idle block back to `upstream`. Buffers in use stay valid."""
        for free in self._free_lists.copy().values():
            for _ in range(len(free)):
                self._evict(free)

    def _new_block(self, size: int, nbytes: int, alignment: int, stream: Any) -> tuple[Buffer, int]:
        """A new block and its size: `size` if at all possible, and otherwise `nbytes`."""
        for _ in range(2):
            try:
                return self.upstream.allocate(size, alignment=alignment, stream=stream), size
            except MemoryError:
                self.release()
        return self.upstream.allocate(nbytes, alignment=alignment, stream=stream), nbytes

    def _evict_oldest(self) -> bool:
        """Give back the block that has been idle longest. False if there is none."""
        chosen, oldest = None, 0
        for free in filter(None, self._free_lists.copy().values()):
            try:
                returned = free[0][0]
            except IndexError:  # emptied meanwhile
                continue
            if chosen is None or returned < oldest:
                chosen, oldest = free, returned
        if chosen is not None:
            self._evict(chosen)
        return chosen is not None

    def _evict(self, free: _FreeList) -> None:
        try:
            _, size, block, stream = free.popleft()
        except IndexError:  # emptied meanwhile
            return
        with self._lock:
            self._idle -= size
        self.upstream.deallocate(block, stream=stream)

    def __del__(self) -> None:
        # Finalizers in the same collection may still return blocks; the flag sends those upstream.
        # At exit a driver may be gone already, and the system takes everything back anyway.
        if not self._finalized and not sys.is_finalizing():
            self._finalized = True
            self.release()
