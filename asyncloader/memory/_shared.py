"""Host memory that other processes can map."""

import contextlib
import errno
import mmap
import os
import threading
import weakref
from typing import Any

from asyncloader.errors import OptionError, OutOfMemory
from asyncloader.memory._device import Device
from asyncloader.memory._driver import cuda
from asyncloader.memory._resolve import resolve_device
from asyncloader.memory._resource import Buffer, MemoryResource, check_request
from asyncloader.memory._shared_file import Block, SharedFile

_REMEDIES = {
    errno.ENOMEM: "",
    errno.ENOSPC: "",
    errno.EDQUOT: "",
    errno.EFBIG: " The limit on a file's size (ulimit -f) applies to shared memory too.",
}

# Pinned buffers stay mapped even if they are never deallocated. Otherwise CUDA would keep copying
# from their old pages after something else was mapped at the same address.
_locked: set[Buffer] = set()


class SharedMemory(MemoryResource):
    """Host memory in one nameless file, through which worker processes return their batches.

    On Linux it takes no room in /dev/shm, and elsewhere it is a temporary file. A killed process
    leaves nothing behind. Fresh pages are slow, so wrap it in `Pooled`. With `pinned=True`, or a
    GPU such as `pinned="cuda:1"`, it is also page-locked, so that any GPU can copy straight from
    what a worker wrote.
    """

    device = Device("cpu")
    host_accessible = True

    def __init__(self, pinned: Any = False) -> None:
        self._gpu: int | None = None
        if pinned is not False:
            self._gpu = resolve_device("cuda" if pinned is True else pinned).index
            if self._gpu is None:
                raise OptionError(f"pinned must be True, False or a GPU, not {pinned!r}.")
            self._driver = cuda()
        self.device_accessible = self._gpu is not None
        self._live: dict[Buffer, tuple[SharedFile, Block]] = {}
        # These are keyed by pid, so a forked child uses neither its parent's file nor a held lock.
        self._files: dict[int, weakref.ref[SharedFile]] = {}
        self._locks: dict[int, threading.Lock] = {}
        self._holds: list[SharedFile] = []
        self._exported: SharedFile | None = None

    def allocate(self, nbytes: int, *, alignment: int = 256, stream: Any = None) -> Buffer:
        nbytes, alignment = check_request(nbytes, alignment)
        # Linux would not refuse such a reservation: it would kill processes to make room.
        if nbytes + alignment > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            raise self._out_of_memory(nbytes, "more than the machine has")
        try:
            file = self._open()
            block, ptr = file.take(max(1, nbytes), alignment)
        except OSError as error:
            if error.errno not in _REMEDIES:
                raise
            raise self._out_of_memory(nbytes, error.strerror, _REMEDIES[error.errno]) from error
        buffer = Buffer(ptr, nbytes, file)
        try:
            self._pin(buffer)
        except BaseException:
            file.give_back(block)
            raise
        self._live[buffer] = (file, block)
        return buffer

    def deallocate(self, buffer: Buffer, *, stream: Any = None) -> None:
        try:
            file, block = self._live.pop(buffer)
        except KeyError:
            raise self._not_allocated(buffer) from None
        if file.pid == os.getpid():  # in a forked child, the pages are still the parent's
            self._unpin(buffer)
            file.give_back(block)
        buffer.owner = None

    def _descriptor(self) -> int:
        """A new descriptor of the file, for the caller to close.

        If `_hold` has not been called yet, the file is kept until it is.
        """
        file = self._open()
        if not self._holds:
            self._exported = file
        return os.dup(file.descriptor)

    def _hold(self) -> None:
        """Keep to the same file until `_unhold`, even while no buffer is in use."""
        self._holds.append(self._open())
        self._exported = None

    def _unhold(self) -> None:
        """Undo one `_hold`. Safe in a finalizer."""
        self._holds.pop(0)  # the oldest, so that what a forked child inherited goes first

    def _offset(self, ptr: int) -> int | None:
        """Where an address lies in the file, or None if it does not."""
        file = self._current()
        return None if file is None else file.offset(ptr)

    def _current(self) -> SharedFile | None:
        reference = self._files.get(os.getpid())
        return None if reference is None else reference()

    def _open(self) -> SharedFile:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            file = self._current()
            if file is None:
                file = SharedFile()
                self._files[file.pid] = weakref.ref(file)
        return file

    def _pin(self, buffer: Buffer) -> None:
        if self._gpu is None:
            return
        try:
            with self._driver.on(self._gpu):
                self._driver.register(buffer.ptr, max(1, buffer.nbytes))
        except OutOfMemory as error:
            raise self._out_of_memory(buffer.nbytes, "CUDA cannot pin them") from error
        _locked.add(buffer)

    def _unpin(self, buffer: Buffer) -> None:
        if self._gpu is None:
            return
        # After a CUDA error nothing can be unlocked, and every other call reports that error.
        with contextlib.suppress(RuntimeError), self._driver.on(self._gpu):
            self._driver.unregister(buffer.ptr)
        _locked.discard(buffer)

    def _out_of_memory(self, nbytes: int, reason: str | None, remedy: str = "") -> OutOfMemory:
        held = sum(buffer.nbytes for buffer in self._live.copy())
        return OutOfMemory(
            f"Cannot allocate {nbytes:,} bytes of shared memory ({reason}), with {held:,} in use "
            f"from this resource. Lower batch_size or prefetch, or keep fewer batches.{remedy}"
        )

    def __repr__(self) -> str:
        pinned = "" if self._gpu is None else f"pinned='cuda:{self._gpu}'"
        return f"{type(self).__name__}({pinned})"
