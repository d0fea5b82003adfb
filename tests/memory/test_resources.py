"""What every memory resource promises."""

import ctypes
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from asyncloader.errors import LoaderError, OutOfMemory, UsageError
from asyncloader.memory import (
    Buffer,
    Device,
    HostMemory,
    Limited,
    MemoryResource,
    Pooled,
    SharedMemory,
    Tracked,
)

LIMIT = 64 << 20
STACKS = {
    "bare": lambda base: base,
    "tracked": Tracked,
    "limited": lambda base: Limited(base, LIMIT),
    "pooled": Pooled,
    "small pool": lambda base: Pooled(base, max_idle_bytes=3000),
    "all three": lambda base: Tracked(Pooled(Limited(base, LIMIT), max_idle_bytes=3000)),
}


@pytest.fixture(params=STACKS)
def wrap(request):
    return STACKS[request.param]


@pytest.fixture(params=[HostMemory, SharedMemory])
def base(request):
    return request.param


@pytest.fixture
def resource(wrap, base):
    return wrap(base())


def view(buffer):
    return np.frombuffer((ctypes.c_uint8 * buffer.nbytes).from_address(buffer.ptr), np.uint8)


def assert_balanced(resource):
    """With every buffer returned, each layer's books are back at zero."""
    while not isinstance(resource, HostMemory | SharedMemory):
        if isinstance(resource, Pooled):
            resource.release()
            assert resource._idle == resource._used == 0
        elif isinstance(resource, Tracked):
            assert resource.stats.current_bytes == 0
            assert resource.stats.allocations == resource.stats.deallocations
        else:
            assert resource._used == 0
        resource = resource.upstream
    assert not resource._live


def test_host_memory_says_where_it_lies(resource):
    assert resource.device == Device("cpu")
    assert (resource.host_accessible, resource.device_accessible) == (True, False)


@pytest.mark.parametrize("alignment", [1, 64, 256, 4096, 1 << 22])
def test_buffers_are_aligned_sized_as_asked_and_apart(resource, alignment):
    sizes = [0, 0, 1, 255, 1000, 1000, np.int64(4097), 5 << 20]
    for _ in range(2):
        buffers = [resource.allocate(size, alignment=alignment) for size in sizes]
        for mark, buffer in enumerate(buffers):
            view(buffer)[:] = mark
        assert [buffer.nbytes for buffer in buffers] == sizes
        for mark, buffer in enumerate(buffers):
            assert buffer.ptr % alignment == 0
            assert (view(buffer) == mark).all()
            resource.deallocate(buffer)
    assert_balanced(resource)


def test_a_second_deallocation_is_refused_even_after_reuse(resource):
    stale = resource.allocate(100)
    resource.deallocate(stale)
    current = resource.allocate(100)
    with pytest.raises(UsageError, match="deallocated already"):
        resource.deallocate(stale)
    resource.deallocate(current)
    assert_balanced(resource)


def test_a_foreign_buffer_is_refused(resource):
    own = resource.allocate(100)
    for foreign in (HostMemory().allocate(100), Buffer(own.ptr, 100), None):
        with pytest.raises(UsageError, match="another resource"):
            resource.deallocate(foreign)
    resource.deallocate(own)
    assert_balanced(resource)


@pytest.mark.parametrize(
    ("nbytes", "alignment", "message"),
    [
        (-1, 256, "nbytes must be at least 0, not -1"),
        (1.0, 256, "nbytes must be an integer"),
        (1, 0, "alignment must be at least 1"),
        (1, 48, "power of two, not 48"),
    ],
)
def test_bad_requests_are_named(resource, nbytes, alignment, message):
    with pytest.raises(LoaderError, match=message):
        resource.allocate(nbytes, alignment=alignment)


@pytest.mark.parametrize("nbytes", [2**60 + 1, 2**70 + 1])
def test_exhaustion_gives_the_size_and_loses_nothing(resource, nbytes):
    with pytest.raises(OutOfMemory, match=f"{nbytes:,} bytes"):
        resource.allocate(nbytes)
    assert_balanced(resource)


def test_a_buffer_keeps_its_memory_after_the_resource_is_dropped(wrap, base):
    buffer = owner = wrap(base()).allocate(100)
    view(buffer)[:] = 7
    while isinstance(owner, Buffer):
        owner = owner.owner
    block = weakref.ref(owner)
    del owner
    gc.collect()
    assert block() is not None
    assert (view(buffer) == 7).all()


def test_a_returned_buffer_does_not_hold_its_memory(base):
    host = base()
    buffer = host.allocate(100)
    block = weakref.ref(buffer.owner)
    host.deallocate(buffer)
    assert block() is None


def test_large_host_blocks_start_on_a_huge_page():
    assert HostMemory().allocate(4 << 20).ptr % (2 << 20) == 0


def test_threads_never_share_a_buffer(resource):
    start = threading.Barrier(4)

    def work(mark):
        start.wait()
        for turn in range(500):
            buffer = resource.allocate(500 + turn % 5 * 300)
            view(buffer)[:] = mark
            assert (view(buffer) == mark).all()
            resource.deallocate(buffer)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert_balanced(resource)


def test_a_finalizer_may_deallocate_between_any_two_lines(wrap, base):
    def interrupt_at(line):
        resource = wrap(base())
        victims = [resource.allocate(size) for size in (1000, 2000)]
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += event == "line"
            while lines == line and victims:
                resource.deallocate(victims.pop())
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for sizes in ((1000, 1000, 2500), (2500, 1000)):
                buffers = [resource.allocate(size) for size in sizes]
                assert len({buffer.ptr for buffer in buffers}) == len(sizes)
                for buffer in buffers:
                    resource.deallocate(buffer)
        finally:
            sys.settrace(previous)
        if not victims:
            assert_balanced(resource)
        return not victims

    line = 1
    while interrupt_at(line):
        line += 1
    assert line > 50


def test_real_collections_may_return_buffers(resource):
    class Lease:
        def __init__(self, nbytes):
            self.cycle, self.buffer = self, resource.allocate(nbytes)

        def __del__(self):
            resource.deallocate(self.buffer)

    threshold = gc.get_threshold()
    try:
        for turn in range(1000):
            gc.set_threshold(1 + turn % 17, 3, 10**6)
            Lease(500 + turn % 7 * 300)
    finally:
        gc.set_threshold(*threshold)
    gc.collect()
    assert_balanced(resource)


class FakeGpu(MemoryResource):
    device = Device("cuda", 1)
    host_accessible = False
    device_accessible = True

    def __init__(self):
        self.streams = []

    def allocate(self, nbytes, *, alignment=256, stream=None):
        self.streams.append(stream)
        return Buffer(alignment, nbytes)

    def deallocate(self, buffer, *, stream=None):
        self.streams.append(stream)


@pytest.mark.parametrize("adapt", [Tracked, Pooled, STACKS["limited"]])
def test_adaptors_mirror_their_upstream_and_pass_streams_on(adapt):
    gpu = FakeGpu()
    adaptor = adapt(gpu)
    assert adaptor.upstream is gpu
    assert adaptor.device == gpu.device
    assert (adaptor.host_accessible, adaptor.device_accessible) == (False, True)
    adaptor.deallocate(adaptor.allocate(10, stream="copy"), stream="compute")
    del adaptor
    assert gpu.streams == ["copy", "compute"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Pooled(HostMemory), r"such as HostMemory\(\), not <class"),
        (lambda: Tracked(None), "upstream must be a memory resource"),
        (lambda: Pooled(HostMemory(), max_idle_bytes=-1), "max_idle_bytes must be at least 0"),
        (lambda: Limited(HostMemory(), "1GB"), "max_bytes must be an integer"),
        (lambda: Device("cuda:1"), "The number goes apart"),
        (lambda: Device("cuda", -1), "index must be at least 0"),
        (lambda: Device("cpu", 1), "no index"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(LoaderError, match=message):
        call()


def test_devices_are_values():
    devices = {Device("cpu"), Device("cpu"), Device("cuda", 1), Device("cuda", np.int8(1))}
    assert sorted(map(str, devices)) == ["cpu", "cuda:1"]
    with pytest.raises(AttributeError):
        Device("cuda", 0).index = 1
