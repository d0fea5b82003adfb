"""The rules of a memory resource."""

import contextlib
import ctypes
import functools
import itertools
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from asyncloader._util.layout import ALIGNMENT
from asyncloader.errors import OptionTypeError
from asyncloader.memory import Buffer, Device, MemoryResource
from asyncloader.memory._driver import Driver, cuda
from asyncloader.testing._rules import THREADS, in_threads, require, rule

_SIZES = (1, 255, 256, 257, 1000, 1000, 4097, 70_001)
_ROUNDS = 25


def check_memory_resource(resource: MemoryResource) -> None:
    """Raise an `AssertionError` that names the first rule that `resource` breaks.

    The rules are: attributes, size, alignment, zero bytes, no overlap, access, contents, other
    threads and concurrent use. The check holds less than 256 KiB at a time, and gives it all back.
    A resource that is `device_accessible` needs its GPU.
    """
    if not isinstance(resource, MemoryResource):
        raise OptionTypeError(
            f"resource must be an instance of al.memory.MemoryResource, not {resource!r}."
        )
    with rule(repr(resource), "attributes"):
        _check_attributes(resource)
    harness = _Harness(resource)
    for name, check in _RULES.items():
        with rule(repr(resource), name):
            check(harness)


@functools.cache
def _stream(driver: Driver, device: int) -> Any:
    """Never destroyed, because a resource may keep blocks for the stream that asked for them."""
    with driver.on(device):
        return driver.stream()


class _Harness:
    """Calls a resource as a loader does, and reads and writes its memory."""

    def __init__(self, resource: MemoryResource) -> None:
        self.resource = resource
        self.accessors: dict[str, tuple[Callable[[Buffer, bytes], None], Callable[[Buffer], bytes]]]
        self.accessors = {"the host": (_host_write, _host_read)} if resource.host_accessible else {}
        self.on_gpu: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self.stream: Any = None  # a loader names a stream only for device memory
        if resource.device_accessible:
            self._driver = driver = cuda()
            driver.device_count()  # says why, if there is no GPU
            gpu = resource.device.index
            gpu = driver.current_device() if gpu is None else gpu
            self._copies = _stream(driver, gpu)
            self.on_gpu = functools.partial(driver.on, gpu)
            self.accessors["the GPU"] = (self._gpu_write, self._gpu_read)
            if resource.device.type == "cuda":
                self.stream = self._copies
        self.write, self.read = next(iter(self.accessors.values()))

    def allocate(self, nbytes: int, alignment: int = ALIGNMENT) -> Buffer:
        with self.on_gpu():
            return self.resource.allocate(nbytes, alignment=alignment, stream=self.stream)

    def deallocate(self, buffer: Buffer) -> None:
        with self.on_gpu():
            self.resource.deallocate(buffer, stream=self.stream)

    @contextlib.contextmanager
    def holding(self, *sizes: int, alignment: int = ALIGNMENT) -> Iterator[list[Buffer]]:
        """Buffers that are given back at the end, unless they have been taken off the list."""
        buffers: list[Buffer] = []
        try:
            for nbytes in sizes:
                buffer = self.allocate(nbytes, alignment)
                require(isinstance(buffer, Buffer), f"allocate returned {buffer!r}, not a Buffer")
                buffers.append(buffer)
                require(
                    isinstance(buffer.ptr, int) and (buffer.ptr > 0 or not nbytes),
                    f"ptr is {buffer.ptr!r}, not an address",
                )
                require(
                    buffer.nbytes == nbytes,
                    f"asked for {nbytes} bytes, it gave nbytes={buffer.nbytes!r}",
                )
            yield buffers
        finally:
            for buffer in buffers:
                self.deallocate(buffer)

    def _gpu_write(self, buffer: Buffer, data: bytes) -> None:
        source = np.frombuffer(data, np.uint8)
        self._copy(buffer.ptr, source.ctypes.data, buffer.nbytes)

    def _gpu_read(self, buffer: Buffer) -> bytes:
        target = np.empty(buffer.nbytes, np.uint8)
        self._copy(target.ctypes.data, buffer.ptr, buffer.nbytes)
        return target.tobytes()

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        with self.on_gpu():
            self._driver.copy(target, source, nbytes, self._copies)
            self._driver.wait(self._driver.record(self._copies.ptr))


# Both go through a file, so that a bad address is an OSError and not a crash.
def _host_write(buffer: Buffer, data: bytes) -> None:
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data)
        file.seek(0)
        count = file.readinto((ctypes.c_char * buffer.nbytes).from_address(buffer.ptr))
    require(count == buffer.nbytes, f"the host can write only {count} bytes of {buffer!r}")


def _host_read(buffer: Buffer) -> bytes:
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write((ctypes.c_char * buffer.nbytes).from_address(buffer.ptr))
        file.seek(0)
        return file.read()


def _pattern(buffer: Buffer, seed: int) -> bytes:
    return np.random.default_rng(seed).bytes(buffer.nbytes)


def _require_disjoint(buffers: list[Buffer]) -> None:
    for low, high in itertools.pairwise(sorted(buffers, key=lambda buffer: buffer.ptr)):
        require(low.ptr + low.nbytes <= high.ptr, f"{low!r} and {high!r} are in use, and overlap")


def _check_attributes(resource: MemoryResource) -> None:
    device: Any = getattr(resource, "device", None)
    require(isinstance(device, Device), f"device is {device!r}, not an al.memory.Device")
    for name in ("host_accessible", "device_accessible"):
        flag = getattr(resource, name, None)
        require(isinstance(flag, bool), f"{name} is {flag!r}, not True or False")
    name = "host_accessible" if device.type == "cpu" else "device_accessible"
    require(getattr(resource, name), f"memory on {device} must be {name}")


def _check_size(harness: _Harness) -> None:
    for nbytes in _SIZES:
        with harness.holding(nbytes):
            pass


def _check_alignment(harness: _Harness) -> None:
    for alignment in (1, 64, ALIGNMENT, 4096):
        with harness.holding(*_SIZES, alignment=alignment) as buffers:
            for buffer in buffers:
                require(
                    buffer.ptr % alignment == 0,
                    f"asked for a multiple of {alignment}, it gave {buffer!r}",
                )


def _check_zero_bytes(harness: _Harness) -> None:
    with harness.holding(0, 0, 1):
        pass


def _check_no_overlap(harness: _Harness) -> None:
    with harness.holding(*_SIZES) as buffers:
        _require_disjoint(buffers)
        for nbytes in reversed(_SIZES):
            harness.deallocate(buffers.pop(len(buffers) // 2))
            buffers.append(harness.allocate(nbytes))
            _require_disjoint(buffers)


def _check_access(harness: _Harness) -> None:
    pairs = itertools.product(harness.accessors.items(), repeat=2)
    for seed, ((writer, (write, _)), (reader, (_, read))) in enumerate(pairs):
        with harness.holding(_SIZES[-1]) as (buffer,):
            write(buffer, data := _pattern(buffer, seed))
            require(read(buffer) == data, f"{reader} does not read what {writer} wrote")


def _check_contents(harness: _Harness) -> None:
    with harness.holding(*_SIZES) as buffers:
        written = {buffer: _pattern(buffer, seed) for seed, buffer in enumerate(buffers)}
        for buffer, data in written.items():
            harness.write(buffer, data)
        while buffers:
            with harness.holding(3000) as (other,):
                harness.write(other, _pattern(other, len(_SIZES)))
            for buffer in buffers:
                require(
                    harness.read(buffer) == written[buffer],
                    f"{buffer!r} changed while other buffers came and went",
                )
            harness.deallocate(buffers.pop(len(buffers) // 2))


def _check_other_threads(harness: _Harness) -> None:
    theirs: list[Buffer] = []
    in_threads(functools.partial(harness.deallocate, harness.allocate(1000)))
    in_threads(lambda: theirs.append(harness.allocate(1000)))
    harness.deallocate(theirs[0])


def _check_concurrent_use(harness: _Harness) -> None:
    barrier = threading.Barrier(THREADS)
    held: dict[int, list[Buffer]] = {}

    def work(number: int) -> None:
        try:
            for turn in range(_ROUNDS):
                barrier.wait()
                with harness.holding(1000, 500 + 300 * (turn % 5)) as held[number]:
                    barrier.wait()
                    _require_disjoint([buffer for buffers in held.values() for buffer in buffers])
                    barrier.wait()
        except threading.BrokenBarrierError:
            pass  # another thread has the error to report
        except BaseException:
            barrier.abort()
            raise

    in_threads(*(functools.partial(work, number) for number in range(THREADS)))


_RULES = {
    "size": _check_size,
    "alignment": _check_alignment,
    "zero bytes": _check_zero_bytes,
    "no overlap": _check_no_overlap,
    "access": _check_access,
    "contents": _check_contents,
    "other threads": _check_other_threads,
    "concurrent use": _check_concurrent_use,
}
