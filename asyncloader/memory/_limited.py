"""An adaptor that sets a budget."""

import threading
from typing import Any

from asyncloader._util import checks
from asyncloader.errors import OutOfMemory
from asyncloader.memory._resource import Adaptor, Buffer, MemoryResource, check_request


class Limited(Adaptor):
    """Raises `OutOfMemory`, at once, rather than hold more than `max_bytes` from `upstream`."""

    def __init__(self, upstream: MemoryResource, max_bytes: int) -> None:
        super().__init__(upstream)
        self.max_bytes = checks.integer("max_bytes", max_bytes)
        self._lock = threading.RLock()
        self._live: dict[Buffer, int] = {}
        self._used = 0

    def allocate(self, nbytes: int, *, alignment: int = 256, stream: Any = None) -> Buffer:
        nbytes, alignment = check_request(nbytes, alignment)
        with self._lock:
            used = self._used
            fits = used + nbytes <= self.max_bytes
            if fits:
                self._used += nbytes
        if not fits:
            raise OutOfMemory(
                f"Cannot allocate {nbytes:,} bytes on {self.device}: {used:,} of the limit of "
                f"{self.max_bytes:,} are in use. Raise max_bytes, use smaller batches, or keep "
                "fewer of them."
            )
        try:
            buffer = self.upstream.allocate(nbytes, alignment=alignment, stream=stream)
        except BaseException:
            self._subtract(nbytes)
            raise
        self._live[buffer] = nbytes
        return buffer

    def deallocate(self, buffer: Buffer, *, stream: Any = None) -> None:
        nbytes = self._live.pop(buffer, None)
        if nbytes is None:
            raise self._not_allocated(buffer)
        try:
            self.upstream.deallocate(buffer, stream=stream)
        finally:
            self._subtract(nbytes)

    def _subtract(self, nbytes: int) -> None:
        with self._lock:
            self._used -= nbytes

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.upstream!r}, max_bytes={self.max_bytes})"
