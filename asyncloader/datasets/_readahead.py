"""Telling the kernel which rows come next, but only while they are not in the page cache.

Advice lets the disk serve a whole batch at once. It costs a system call a row, which would slow
cached reads, so a few rows are probed first.
"""

import mmap
import os
import resource

import numpy as np

from asyncloader._dtypes import Array

_NOWAIT: int | None = getattr(os, "RWF_NOWAIT", None)
_THREAD: int | None = getattr(resource, "RUSAGE_THREAD", None)
_PATIENCE = 16  # batches that are advised after a miss; a partly cached file passes most probes
_MOST_PER_CALL = 128 * 1024  # Linux cuts longer advice to the device's window, by default this


def major_faults() -> int:
    """How often this thread has waited for the disk in a mapped file."""
    return 0 if _THREAD is None else resource.getrusage(_THREAD).ru_majflt


class ReadAhead:
    """Whether some rows have lately been cold. Races between threads cost only speed."""

    def __init__(self) -> None:
        self._remaining = 0
        self._can_probe = True

    def missed(self) -> None:
        self._remaining = _PATIENCE

    def is_cold(self, fd: int, position: int) -> bool:
        """Whether to advise the batch that holds the byte at `position`."""
        if self._can_probe and _NOWAIT is not None:
            try:
                os.preadv(fd, [bytearray(1)], position, _NOWAIT)
            except BlockingIOError:
                self.missed()
            except (OSError, NotImplementedError):
                self._can_probe = False  # not on this file system; page faults still tell
        if self._remaining <= 0:
            return False
        self._remaining -= 1
        return True


def advise(fd: int, starts: Array, length: int) -> None:
    """Start reading `length` bytes at each of `starts`, joining neighbours."""
    if not hasattr(os, "posix_fadvise"):
        return
    starts = np.sort(starts)
    gaps = np.flatnonzero(starts[1:] - starts[:-1] > length + mmap.PAGESIZE)
    firsts = [int(starts[0]), *starts[gaps + 1].tolist()]
    lasts = [*starts[gaps].tolist(), int(starts[-1])]
    for first, last in zip(firsts, lasts, strict=True):
        stop = last + length
        for start in range(first, stop, _MOST_PER_CALL):
            os.posix_fadvise(fd, start, min(stop - start, _MOST_PER_CALL), os.POSIX_FADV_WILLNEED)
