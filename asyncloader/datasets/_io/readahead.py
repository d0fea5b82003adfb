"""Telling the kernel which rows come next, but only while they are not in the page cache.

Advice lets the disk serve a whole batch at once. It costs a system call a row, which would slow
cached reads, so a row is probed first. Files that fit easily in memory will end up there whole, so
once batches keep missing they are read in huge pages instead, which disks serve much faster.
"""

import functools
import mmap
import os
import re
import resource
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from asyncloader._util.dtypes import Array

_NOWAIT: int | None = getattr(os, "RWF_NOWAIT", None)
_THREAD: int | None = getattr(resource, "RUSAGE_THREAD", None)
_ADVISED_AFTER_MISS = 16  # A probe of a partly cached file often finds its byte in the cache.
_MOST_ARRAYS = 256  # This bounds what is remembered of a caller whose offsets keep changing.
_MOST_PER_CALL = 128 * 1024  # Linux cuts longer advice to the device's window, by default this.


@functools.cache
def bulk_limit() -> int:
    """How many bytes of files may be read whole: a quarter of our memory, from Linux 5.18 on.

    Earlier kernels accept the advice to use huge pages, but go on reading small ones.
    """
    version = tuple(map(int, re.findall("[0-9]+", os.uname().release)[:2]))
    if not hasattr(mmap, "MADV_HUGEPAGE") or version < (5, 18):
        return 0
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    lines = []
    with suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    for line in lines:
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # The file may be absent, or say "max".
                    limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits) // 4


def major_faults() -> int:
    """How often this thread has waited for the disk in a mapped file."""
    return 0 if _THREAD is None else resource.getrusage(_THREAD).ru_majflt


class ReadAhead:
    """Tracks whether a file has lately been cold. Races between threads cost only speed."""

    def __init__(self) -> None:
        self._remaining = 0
        self._can_probe = True
        self._advised: set[int] = set()
        self._fits: bool | None = None

    def missed(self) -> None:
        self._remaining = _ADVISED_AFTER_MISS

    def is_cold(self, fd: int, position: int) -> bool:
        """Whether to advise the batch that holds the byte at `position`."""
        if self._can_probe and _NOWAIT is not None:
            try:
                os.preadv(fd, [bytearray(1)], position, _NOWAIT)
            except BlockingIOError:
                self.missed()
            except (OSError, NotImplementedError):
                self._can_probe = False  # This file system cannot, but page faults still tell.
        if self._remaining <= 0:
            return False
        self._remaining -= 1
        return True

    def wants_bulk(self, offset: int, bytes_in_use: Callable[[], int]) -> bool:
        """Whether to read the file whole, now that the array at `offset` is cold.

        The first cold batch should come at once, and may be the only one. So the answer is no
        until an array is cold for the second time.
        """
        if offset not in self._advised and len(self._advised) < _MOST_ARRAYS:
            self._advised.add(offset)
            return False
        if self._fits is None:
            self._fits = bytes_in_use() <= bulk_limit()
        return self._fits

    def start_bulk(self, memory: mmap.mmap) -> bool:
        """Ask that page faults fetch huge pages, and return whether they will."""
        try:
            memory.madvise(mmap.MADV_HUGEPAGE)
        except OSError:  # The kernel was built without huge pages.
            self._fits = False
        return bool(self._fits)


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
