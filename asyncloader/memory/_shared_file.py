"""An anonymous file that grows, and the blocks that are allocated in it.

Giving a block back takes no lock, so a finalizer may do it at any moment.
"""

import contextlib
import ctypes
import mmap
import os
import sys
import tempfile
import threading
import weakref
from typing import NamedTuple

_FIRST_EXTENT = 16 << 20
_ZEROS_AT_ONCE = 1 << 20
_MFD_CLOEXEC = 1


class Extent(NamedTuple):
    """A mapped part of the file. Each costs a descriptor, so each at least doubles the file."""

    pages: mmap.mmap
    address: int
    offset: int


class Block(NamedTuple):
    """A power of two of pages, `start` bytes into an extent."""

    extent: Extent
    start: int
    size: int


class SharedFile:
    """Closed and unmapped when the last reference to it dies. Only reserved pages cost memory."""

    def __init__(self) -> None:
        self.descriptor = open_anonymous()
        weakref.finalize(self, os.close, self.descriptor).atexit = False  # threads may outlast it
        self.pid = os.getpid()
        self._lock = threading.Lock()
        self._extents: list[Extent] = []
        self._used = 0  # where the last block ends
        self._free: dict[int, list[Block]] = {}

    def take(self, nbytes: int, alignment: int) -> tuple[Block, int]:
        """A block, and the address in it of `nbytes` that can be written without a bus error."""
        needed = max(mmap.PAGESIZE, nbytes + max(0, alignment - mmap.PAGESIZE))
        size = 1 << (needed - 1).bit_length()
        try:
            block = self._free.setdefault(size, []).pop()
        except IndexError:
            block = None
        if block is None:
            block = self._new_block(size)
        start = block.start + -(block.extent.address + block.start) % alignment
        try:
            _reserve(self.descriptor, block.extent.offset + start, nbytes)
        except BaseException:
            self.give_back(block)
            raise
        return block, block.extent.address + start

    def give_back(self, block: Block) -> None:
        """Return the block's pages to the system, and keep its place for another."""
        if hasattr(mmap, "MADV_REMOVE"):
            with contextlib.suppress(OSError):  # not every file system can make holes
                block.extent.pages.madvise(mmap.MADV_REMOVE, block.start, block.size)
        self._free[block.size].append(block)

    def offset(self, ptr: int) -> int | None:
        for pages, address, offset in self._extents:
            if 0 <= ptr - address < len(pages):
                return offset + ptr - address
        return None

    def _new_block(self, size: int) -> Block:
        with self._lock:
            end = sum(len(extent.pages) for extent in self._extents)
            if self._used + size > end:
                self._used = end
                self._grow(end, max(size, end, _FIRST_EXTENT))
            extent = self._extents[-1]
            block = Block(extent, self._used - extent.offset, size)
            self._used += size
        return block

    def _grow(self, offset: int, length: int) -> None:
        os.ftruncate(self.descriptor, offset + length)
        try:
            pages = mmap.mmap(self.descriptor, length, offset=offset)
        except OSError:
            os.ftruncate(self.descriptor, offset)  # other processes map it whole
            raise
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self._extents.append(Extent(pages, address, offset))


def open_anonymous() -> int:
    """Open an empty file, in memory if possible, that is deleted when its last user closes it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("asyncloader")
    # Conda's Python is built for an older C library than the one that it runs with.
    if sys.platform == "linux" and (create := getattr(ctypes.CDLL(None), "memfd_create", None)):
        descriptor: int = create(b"asyncloader", _MFD_CLOEXEC)
        if descriptor >= 0:
            return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _reserve(descriptor: int, offset: int, nbytes: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, offset, nbytes)
        return
    end = offset + nbytes
    while offset < end:
        offset += os.pwrite(descriptor, bytes(min(_ZEROS_AT_ONCE, end - offset)), offset)
