"""An adaptor that counts."""

import threading
from dataclasses import dataclass
from typing import Any

from asyncloader.memory._resource import Adaptor, Buffer, MemoryResource, check_request


@dataclass(frozen=True, slots=True)
class MemoryStats:
    """What a `Tracked` resource had counted at one moment."""

    current_bytes: int
    """Allocated and not yet deallocated."""
    peak_bytes: int
    """The most that `current_bytes` has been."""
    total_bytes: int
    """The sum of all allocations."""
    allocations: int
    """Calls of `allocate` that succeeded."""
    deallocations: int
    """Buffers that were given back."""


class Tracked(Adaptor):
    """Counts the bytes and the calls that pass through to `upstream`, and succeed."""

    def __init__(self, upstream: MemoryResource) -> None:
        super().__init__(upstream)
        self._lock = threading.RLock()
        self._live: dict[Buffer, int] = {}
        self._current = self._peak = self._total = self._allocations = self._deallocations = 0

    @property
    def stats(self) -> MemoryStats:
        """A snapshot of the counters."""
        with self._lock:
            current, peak, total = self._current, self._peak, self._total
            allocations, deallocations = self._allocations, self._deallocations
        return MemoryStats(current, peak, total, allocations, deallocations)

    def allocate(self, nbytes: int, *, alignment: int = 256, stream: Any = None) -> Buffer:
        nbytes, alignment = check_request(nbytes, alignment)
        buffer = self.upstream.allocate(nbytes, alignment=alignment, stream=stream)
        self._live[buffer] = nbytes
        with self._lock:
            self._allocations += 1
            self._total += nbytes
            self._current = current = self._current + nbytes
            if current > self._peak:
                self._peak = current
        return buffer

    def deallocate(self, buffer: Buffer, *, stream: Any = None) -> None:
        nbytes = self._live.pop(buffer, None)
        if nbytes is None:
            raise self._not_allocated(buffer)
        # Counted first: once upstream has the bytes, another thread may be given them.
        with self._lock:
            self._deallocations += 1
            self._current -= nbytes
        self.upstream.deallocate(buffer, stream=stream)
