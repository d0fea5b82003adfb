"""Simulated GPUs, in the place of `asyncloader.memory._driver.Driver`.

Work queued on a stream runs as late as CUDA allows, and reads its input only then, so a missing
wait gives wrong data every time. Streams and the host also carry vector clocks: two accesses to
the same bytes, one of them a write, that nothing orders are a fault under any schedule.

Faults are listed in `faults`, not raised, since the code under test could swallow an error. The
host has one clock for all threads. Its own stores are not seen: a copy notices them by comparing
its source with what that held when the copy was queued.
"""

import contextlib
import ctypes
import functools
import gc
import itertools
import mmap
import random
import re
import threading
from collections import Counter, deque, namedtuple
from types import SimpleNamespace

import numpy as np

from asyncloader.errors import OutOfMemory
from tests.placement.cuda import host_kernels

# "lazy": nothing runs until the host waits for it. "eager": copy streams run at once, and the
# consumer's stay lazy. "random": each call lets some stream advance.
MODES = ("lazy", "eager", "random")
POISON = 0xDB
PER_THREAD = 2
PATIENCE = 10  # seconds; only a failing test waits this long

_WIDTHS = {"bool": 1, "char": 1, "short": 2, "int": 4, "float": 4, "long": 8, "double": 8}

Event = namedtuple("Event", "stream tick clock")
Access = namedtuple("Access", "what start end writes stream tick")
Copy = namedtuple("Copy", "target source nbytes source_kind stream thread")
Kernel = namedtuple("Kernel", "run device widths")


class CUDARuntimeError(RuntimeError):
    """Named as CuPy's is."""


def bytes_at(ptr, nbytes):
    return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(ptr), np.uint8)


class Gate:
    """Holds up a stream until it is opened. `reached` says that a thread is waiting behind it."""

    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.opened.set()


class Block:
    """One allocation. Its pages stay mapped when it is freed, and its address is never reused."""

    def __init__(self, kind, device, nbytes):
        self.kind, self.device, self.nbytes = kind, device, nbytes
        self._pages = np.frombuffer(mmap.mmap(-1, nbytes + 512), np.uint8)
        self.ptr = self._pages.ctypes.data + 256  # no better aligned than CUDA promises
        self.freed = False
        self.accesses = []
        self.poison()

    def poison(self):
        self._pages[:] = POISON


class Registration:
    """The caller's own memory, pinned where it lies until it is unregistered."""

    kind, freed = "pinned", False

    def __init__(self, device, ptr, nbytes):
        self.device, self.ptr, self.nbytes = device, ptr, nbytes
        self.accesses = []


class Stream:
    """As CuPy's: `with stream:` makes it current on this thread."""

    def __init__(self, simulator, ptr, device, copies=False):
        self.ptr, self.device, self.copies = ptr, device, copies
        self.device_id = device
        self.queue = deque()
        self.clock = Counter()
        self.done = 0
        self._simulator = simulator

    def __enter__(self):
        self._simulator.thread.streams.append(self)
        return self

    def __exit__(self, *_):
        self._simulator.thread.streams.pop()

    def __repr__(self):
        return f"{'copy ' * self.copies}stream {self.ptr} of cuda:{self.device}"


class DeviceArray:
    """What the tests need of `cupy.ndarray`. Slices and DLPack exports keep the owner alive."""

    def __init__(self, simulator, ptr, shape, dtype, owner, device):
        self.shape, self.dtype = shape, dtype
        self.nbytes = int(np.prod(shape)) * dtype.itemsize
        self.data = SimpleNamespace(ptr=ptr)
        self.device = SimpleNamespace(id=device)
        self._simulator, self._owner = simulator, owner

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, rows):
        start, stop, _ = rows.indices(len(self))
        ptr = self.data.ptr + start * (self.nbytes // len(self))
        shape = (stop - start, *self.shape[1:])
        return DeviceArray(self._simulator, ptr, shape, self.dtype, self._owner, self.device.id)

    def get(self):
        return self.get_later()()

    def get_later(self):
        """Queue a kernel that reads it on the current stream. See `Simulator.read`."""
        stream = self._simulator.current_stream(self.device.id)
        return self._simulator.read(self.data.ptr, self.shape, self.dtype, stream)

    def __dlpack__(self, *, stream=None, **options):
        """Exported as host memory, which the CPU builds of torch and JAX accept."""
        if self.__dlpack_device__()[0] == 13:
            raise RuntimeError("Unsupported device_type: 13")  # as torch says of managed memory
        return self.by_array_interface().__dlpack__(**options)

    def __dlpack_device__(self):
        return (13 if self._simulator.block_at(self.data.ptr).kind == "managed" else 1, 0)

    def by_array_interface(self):
        """Stands in for `__cuda_array_interface__`."""
        memory = (ctypes.c_uint8 * self.nbytes).from_address(self.data.ptr)
        memory.owner = self._owner
        return np.ndarray(self.shape, self.dtype, memory)


class ThreadState(threading.local):
    def __init__(self):
        self.device = 0
        self.selected = False  # inside `Driver.on`, or after `Driver.select`
        self.streams = []
        self.per_thread = {}


class Simulator:
    def __init__(self, mode="lazy", *, devices=2, seed=0):
        self.mode = mode
        self.capacity = dict.fromkeys(("pinned", "device", "managed"), 1 << 30)
        self.faults = []
        self.excused = False
        self.copies = []
        self.blocks = []
        self.calls = Counter()
        self.error = None  # once set, every call fails
        self.thread = ThreadState()
        self._devices = devices
        self._random = random.Random(seed)
        self._lock = threading.RLock()
        self._host = Counter()
        self._handles = itertools.count(0x1000, 0x10)
        self._defaults = [Stream(self, 0, device) for device in range(devices)]
        self._streams = list(self._defaults)
        self._before_copy = {}

    # The driver's interface.

    def device_count(self):
        return self._devices

    def current_device(self):
        return self.thread.device

    @contextlib.contextmanager
    def on(self, device):
        if not 0 <= device < self._devices:
            raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        thread = self.thread
        previous = thread.device, thread.selected
        thread.device, thread.selected = device, True
        try:
            yield
        finally:
            thread.device, thread.selected = previous

    def select(self, device):
        if not threading.current_thread().name.startswith("asyncloader."):
            self.faults.append("a GPU was selected for good on a thread of the user's")
        self.thread.device, self.thread.selected = device, True

    def allocate(self, kind, nbytes):
        with self._call("allocate"):
            if self.in_use(kind) + nbytes > self.capacity[kind]:
                raise OutOfMemory("cudaErrorMemoryAllocation: out of memory")
            self.blocks.append(block := Block(kind, self.thread.device, nbytes))
            return block.ptr

    def free(self, kind, ptr):
        """Waits for nothing: CUDA says that freeing may synchronise, not that it does."""
        with self._call("free"):
            block = self.block_at(ptr)
            live = isinstance(block, Block) and not block.freed
            if not live or (block.kind, block.ptr) != (kind, ptr):
                raise self._invalid(f"{ptr:#x} is no live allocation of {kind} memory")
            self._check_order(block, Access("a free", ptr, ptr + block.nbytes, True, "the host", 0))
            block.freed = True
            block.poison()

    def register(self, ptr, nbytes):
        with self._call("register"):
            if nbytes < 1:
                raise self._invalid("registering no bytes")
            if any(max(ptr, b.ptr) < min(ptr + nbytes, b.ptr + b.nbytes) for b in self.blocks):
                raise self._invalid(f"{ptr:#x} is known to CUDA already")
            if self.in_use("pinned") + nbytes > self.capacity["pinned"]:
                raise OutOfMemory("cudaErrorMemoryAllocation: out of memory")
            self.blocks.append(Registration(self.thread.device, ptr, nbytes))

    def unregister(self, ptr):
        with self._call("unregister"):
            block = self.block_at(ptr)
            if not isinstance(block, Registration) or block.ptr != ptr:
                raise self._invalid(f"{ptr:#x} is not registered")
            end = Access("unregistering", ptr, ptr + block.nbytes, True, "the host", 0)
            self._check_order(block, end)
            for late in block.accesses:  # faults already; later, their pages may be unmapped
                self._run(late.stream, late.tick)
            self.blocks.remove(block)

    def stream(self):
        with self._call("stream"):
            return self._new_stream(next(self._handles), self.thread.device, copies=True)

    def current_stream(self, device):
        entered = [stream for stream in self.thread.streams if stream.device == device]
        return entered[-1] if entered else self._defaults[device]

    def copy(self, target, source, nbytes, stream):
        with self._call("copy", stream):
            origin, destination = self.block_at(source), self.block_at(target)
            kind = origin.kind if origin else "pageable"
            if hindrance := self._before_copy.pop(len(self.copies), None):
                self._enqueue(stream, hindrance)
            thread = threading.current_thread()
            self.copies.append(Copy(target, source, nbytes, kind, stream, thread))
            queued = bytes_at(source, nbytes).copy()

            def run():
                # CUDA has taken pageable bytes by the time that the call returns.
                data = bytes_at(source, nbytes) if origin else queued
                if kind == "pinned" and not np.array_equal(data, queued):
                    self.faults.append("race: the host wrote to pinned memory during its copy")
                bytes_at(target, nbytes)[:] = data

            reads = [(source, nbytes)] if origin else []
            writes = [(target, nbytes)] if destination else []
            self._enqueue(stream, run, "a copy", reads, writes)

    def compile(self, code, capability):
        return code.encode()

    def load(self, code, device):
        run = host_kernels.kernel(code)
        widths = [_WIDTHS[name] for name in re.findall(r"(\w+)\* (?:__restrict__|constants)", code)]
        with self._call("load"):
            return Kernel(run, self.thread.device, widths)

    def launch(self, kernel, arguments, count, stream):
        with self._call("launch", stream):
            if kernel.device != stream.device or count < 1:
                raise self._invalid(f"{count} threads of cuda:{kernel.device}'s kernel on {stream}")
            out, source, _, elements, *_ = arguments
            if any(ptr % width for ptr, width in zip(arguments[:3], kernel.widths, strict=True)):
                raise self._invalid("a kernel's argument is misaligned")
            writes = [(out, elements * kernel.widths[0])]
            reads = [(source, elements * kernel.widths[1])]
            if len(arguments) != 6:  # the kernels for images, which may use all of their scratch
                scratch = self._holder(source, 1, stream.device, "a kernel")
                reads = [(source, scratch.ptr + scratch.nbytes - source)]
                if len(arguments) == 5 and arguments[4]:  # markers are being written
                    writes += reads
            run = functools.partial(kernel.run, *arguments)
            self._enqueue(stream, run, "a conversion", reads, writes)

    def record(self, stream_handle):
        with self._call("record"):
            return self.mark(self.find_stream(stream_handle, self.thread.device))

    def is_done(self, event):
        with self.exclusive():
            self._wander()
            done = not self.error and event.stream.done >= event.tick
            if done:
                self._host |= event.clock
            return done

    def wait(self, event):
        while True:
            with self.exclusive():
                gate = self._run(event.stream, event.tick)
                self._raise_error()
                if gate is None:
                    self._host |= event.clock
                    return
            gate.reached.set()
            if not gate.opened.wait(PATIENCE):
                self.faults.append(f"a wait for {event.stream} never ended")
                gate.opened.set()

    def synchronize(self):
        with self._call("synchronize"):
            events = [self.mark(s) for s in self._streams if s.device == self.thread.device]
        for event in events:
            self.wait(event)

    def has_bfloat16(self):
        return True

    def view(self, ptr, field, owner, device):
        with self.exclusive():
            self._holder(ptr, field.nbytes, device, "an array")
        return DeviceArray(self, ptr, field.shape, field.dtype, owner, device)

    def decoded(self, ptr, pixels, stream, *, failed):
        """nvJPEG writes an image. It may begin at once, and `stream` waits only for a success."""
        with self._call("decode", stream):
            block = self._holder(ptr, pixels.nbytes, stream.device, "nvJPEG")
            self._check_order(
                block, Access("nvJPEG", ptr, ptr + pixels.nbytes, True, "its engine", 0)
            )
            on = self._new_stream(next(self._handles), stream.device) if failed else stream
            write = functools.partial(np.copyto, bytes_at(ptr, pixels.nbytes), pixels.ravel())
            self._enqueue(on, write, "nvJPEG", writes=[(ptr, pixels.nbytes)])

    # What a consumer does.

    def side_stream(self, device=0):
        with self.exclusive():
            return self._new_stream(next(self._handles), device)

    def find_stream(self, handle, device=0):
        """The stream that a handle means on this thread."""
        with self.exclusive():
            if handle in (0, 1):
                return self._defaults[device]
            if handle == PER_THREAD:
                if device not in self.thread.per_thread:
                    self.thread.per_thread[device] = self._new_stream(handle, device)
                return self.thread.per_thread[device]
            for stream in self._streams:
                if (stream.ptr, stream.device) == (handle, device):
                    return stream
            raise self._invalid(f"cuda:{device} has no stream {handle:#x}")

    def mark(self, stream):
        """An event, whichever device is current."""
        with self.exclusive():
            return Event(stream, stream.clock[stream], stream.clock.copy())

    def read(self, ptr, shape, dtype, stream):
        """Queue a kernel that reads memory, and, as on a GPU, keeps nothing alive.

        Returns a function that waits for the kernel and gives what it saw.
        """
        seen = np.empty(shape, dtype)

        def run():
            ctypes.memmove(seen.ctypes.data, ptr, seen.nbytes)

        def result():
            self.wait(event)
            return seen

        with self.exclusive():
            self._raise_error()
            self._enqueue(stream, run, "the consumer's kernel", [(ptr, seen.nbytes)] * bool(ptr))
            event = self.mark(stream)
        return result

    # What a test arranges and observes.

    def hold(self, stream):
        """Queue a kernel that runs until its gate is opened."""
        with self.exclusive():
            self._enqueue(stream, gate := Gate())
        return gate

    def hold_copy(self, number):
        """The copy of this number, counted from 0, waits for the gate."""
        self._before_copy[number] = gate = Gate()
        return gate

    def fail_copy(self, number):
        """The GPU fails on reaching the copy of this number."""
        message = "cudaErrorIllegalAddress: an illegal memory access was encountered"
        self._before_copy[number] = functools.partial(setattr, self, "error", message)

    def in_use(self, kind):
        return sum(block.nbytes for block in self.blocks if block.kind == kind and not block.freed)

    def block_at(self, ptr):
        """An allocation owns the address of its end too; registered memory has neighbours."""
        for block in reversed(self.blocks):
            if block.ptr <= ptr < block.ptr + block.nbytes + isinstance(block, Block):
                return block
        return None

    def finish(self):
        """Run all that is still queued and can run, so that its faults show."""
        with self.exclusive():
            for stream in self._streams:
                self._run(stream, stream.clock[stream])

    def expect(self, start):
        """Check that a fault begins with these words. Others that follow from it are excused."""
        self.finish()
        assert any(fault.startswith(start) for fault in self.faults), self.faults
        self.excused = True

    # The machine.

    @contextlib.contextmanager
    def exclusive(self):
        """A collection could run a finalizer that calls the driver halfway through a change."""
        with self._lock:
            collecting = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if collecting:
                    gc.enable()

    @contextlib.contextmanager
    def _call(self, name, stream=None):
        with self.exclusive():
            self.calls[name] += 1
            self._wander()
            self._raise_error()
            if not self.thread.selected:
                self.faults.append(f"{name} was called with no device selected")
            if stream is not None and stream.device != self.thread.device:
                raise self._invalid(f"{name} on {stream} with cuda:{self.thread.device} current")
            yield

    def _invalid(self, fault):
        self.faults.append(fault)
        return CUDARuntimeError(f"cudaErrorInvalidValue: {fault}")

    def _raise_error(self):
        if self.error:
            raise CUDARuntimeError(self.error)

    def _new_stream(self, handle, device, copies=False):
        self._streams.append(stream := Stream(self, handle, device, copies))
        return stream

    def _holder(self, ptr, nbytes, device, what):
        block = self.block_at(ptr)
        if block is None or ptr + nbytes > block.ptr + block.nbytes:
            raise self._invalid(f"{what} reaches outside any allocation")
        if block.kind == "device" and block.device != device:
            raise self._invalid(f"{what} on cuda:{device} uses memory of cuda:{block.device}")
        if block.freed:
            self.faults.append(f"use after free: {what}")
        return block

    def _enqueue(self, stream, work, what="", reads=(), writes=()):
        spans = [(*span, False) for span in reads] + [(*span, True) for span in writes]
        blocks = [self._holder(ptr, nbytes, stream.device, what) for ptr, nbytes, _ in spans]
        stream.clock |= self._host
        stream.clock[stream] += 1
        for block, (ptr, nbytes, writing) in zip(blocks, spans, strict=True):
            access = Access(what, ptr, ptr + nbytes, writing, stream, stream.clock[stream])
            self._check_order(block, access, stream.clock)
            block.accesses.append(access)
        stream.queue.append(work)
        if self.mode == "eager" and stream.copies:
            self._run(stream, stream.clock[stream])

    def _check_order(self, block, new, clock=None):
        # What the host has waited for comes before everything that is still to be queued.
        block.accesses = [old for old in block.accesses if old.tick > self._host[old.stream]]
        for old in block.accesses:
            overlap = max(old.start, new.start) < min(old.end, new.end)
            ordered = clock is not None and old.tick <= clock[old.stream]
            if overlap and (old.writes or new.writes) and not ordered:
                self.faults.append(
                    f"race: {new.what} on {new.stream} is not after {old.what} on {old.stream}"
                )

    def _run(self, stream, tick):
        """Advance a stream to `tick`. Returns the closed gate that stops it, if there is one."""
        while stream.done < tick and not self.error:
            work = stream.queue[0]
            if not isinstance(work, Gate):
                work()
            elif not work.opened.is_set():
                return work
            stream.queue.popleft()
            stream.done += 1
        return None

    def _wander(self):
        if self.mode == "random":
            stream = self._random.choice(self._streams)
            self._run(stream, stream.done + self._random.randint(0, len(stream.queue)))
