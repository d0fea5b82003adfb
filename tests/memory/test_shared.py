"""What `SharedMemory` promises beyond the contract of every resource."""

import contextlib
import errno
import gc
import mmap
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest

import asyncloader as al
from asyncloader.memory import Pooled, SharedMemory, _shared_file
from tests.memory.test_resources import view
from tests.placement.cuda.rigs import simulated

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MIB = 1 << 20


def footprint():
    """This process's descriptors and mappings of shared files."""
    targets = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    texts = "\n".join(targets), Path("/proc/self/maps").read_text()
    return np.array([text.count("memfd:asyncloader") for text in texts])


def status(shared):
    descriptor = shared._descriptor()
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def run(script, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def grown():
    """How the footprint has changed since the test began."""
    gc.collect()
    before = footprint()
    return lambda: (footprint() - before).tolist()


@pytest.fixture(params=["linux", "portable"])
def system(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.delattr(os, "memfd_create", raising=False)
        monkeypatch.setattr(_shared_file, "sys", SimpleNamespace(platform="darwin"))
        monkeypatch.delattr(os, "posix_fallocate")
        monkeypatch.delattr(mmap, "MADV_REMOVE")


@pytest.fixture
def simulator(monkeypatch):
    with simulated(monkeypatch) as simulator:
        yield simulator


def test_it_lies_in_memory_also_under_a_python_built_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(_shared_file.open_anonymous(), "rb") as file:
        assert "memfd:asyncloader" in os.readlink(f"/proc/self/fd/{file.fileno()}")
        assert not os.get_inheritable(file.fileno())


def test_another_process_reads_and_writes_at_the_offsets(system):
    shared = SharedMemory()
    shared._hold()
    descriptor = shared._descriptor()  # before the file has grown
    buffers = [shared.allocate(size) for size in (100, 17 * MIB, 5000)]
    buffers.append(shared.allocate(100, alignment=4 * MIB))
    for mark, buffer in enumerate(buffers):
        view(buffer)[:] = mark
    script = """
        import mmap, os, sys
        descriptor, spans = int(sys.argv[1]), [map(int, s.split(":")) for s in sys.argv[2:]]
        whole = mmap.mmap(descriptor, os.fstat(descriptor).st_size)
        for mark, (start, count) in enumerate(spans):
            assert whole[start : start + count] == bytes([mark]) * count
            whole[start : start + count] = bytes([mark + 100]) * count
    """
    spans = [f"{shared._offset(buffer.ptr)}:{buffer.nbytes}" for buffer in buffers]
    run(script, descriptor, *spans, pass_fds=[descriptor])
    os.close(descriptor)
    assert all((view(buffer) == mark + 100).all() for mark, buffer in enumerate(buffers))


def test_it_keeps_the_contract(system):
    al.testing.check_memory_resource(SharedMemory())


def test_only_its_own_addresses_have_an_offset():
    shared, other = SharedMemory(), SharedMemory()
    foreign = other.allocate(100)
    assert shared._offset(foreign.ptr) is None
    own = shared.allocate(100)
    assert own.ptr % mmap.PAGESIZE == 0
    assert shared._offset(own.ptr + 99) == shared._offset(own.ptr) + 99
    for outside in (foreign.ptr, own.ptr - 1, own.ptr + status(shared).st_size, 0):
        assert shared._offset(outside) is None


def test_it_is_open_only_while_it_is_used(grown):
    shared = SharedMemory()
    assert grown() == [0, 0]
    buffer = shared.allocate(100)
    assert grown() == [2, 1]
    shared.deallocate(buffer)
    assert grown() == [0, 0]
    assert shared._offset(buffer.ptr) is None


@pytest.mark.parametrize("descriptor_first", [False, True])
def test_the_file_stays_the_same_while_it_is_held(grown, descriptor_first):
    shared = SharedMemory()
    files = {status(shared).st_ino} if descriptor_first else set()
    shared._hold()
    shared._hold()
    for _ in range(2):
        shared.deallocate(shared.allocate(100))
        files.add(status(shared).st_ino)
        shared._unhold()
    assert len(files) == 1
    assert grown() == [0, 0]


def test_dropping_it_closes_a_file_that_is_held(grown):
    pool = Pooled(SharedMemory())
    pool.upstream._hold()
    pool.deallocate(pool.allocate(100))
    del pool
    assert grown() == [0, 0]


def test_threads_that_start_together_get_one_file():
    shared, start = SharedMemory(), Barrier(4)

    def allocate(_):
        start.wait()
        return shared.allocate(100)

    with ThreadPoolExecutor(4) as threads:
        for _ in range(50):
            buffers = list(threads.map(allocate, range(4)))
            assert len({shared._offset(buffer.ptr) for buffer in buffers} - {None}) == 4
            list(map(shared.deallocate, buffers))


def test_thousands_of_batches_take_a_few_descriptors(grown):
    rows = np.repeat(np.arange(3000, dtype=np.int32), 4100).reshape(3000, -1)
    with al.DataLoader(rows, 1, memory=SharedMemory()) as loader:
        kept = list(loader)
    assert grown() == [5, 4]  # 94 MiB of blocks, in extents of 16, 16, 32 and 64
    assert all((batch == number).all() for number, batch in enumerate(kept))


def test_only_the_bytes_asked_for_are_reserved_and_they_go_back():
    shared = SharedMemory()
    shared._hold()
    buffer = shared.allocate(9 * MIB)
    assert 9 * MIB <= status(shared).st_blocks * 512 <= 10 * MIB  # huge pages round up
    shared.deallocate(buffer)
    assert status(shared).st_blocks == 0


def test_places_are_reused_so_the_file_stops_growing():
    shared = SharedMemory()
    shared._hold()
    offsets = set()
    for nbytes in range(70_000, 130_000, 100):
        offsets.add(shared._offset((buffer := shared.allocate(nbytes)).ptr))
        shared.deallocate(buffer)
    assert offsets == {0}


@pytest.mark.parametrize(("module", "call"), [(os, "posix_fallocate"), (mmap, "mmap")])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.ENOMEM])
def test_lack_of_space_is_an_error_that_loses_nothing(monkeypatch, module, call, code):
    def refuse(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    shared = SharedMemory()
    view(kept := shared.allocate(1000))[:] = 7
    message = rf"17,000,000 bytes of shared memory \({os.strerror(code)}\), with 1,000 in use"
    with monkeypatch.context() as patch:
        patch.setattr(module, call, refuse)
        with pytest.raises(al.OutOfMemory, match=message):
            shared.allocate(17_000_000)
    assert shared._offset(shared.allocate(17_000_000).ptr) == 16 * MIB
    assert (view(kept) == 7).all()


def test_a_limit_on_file_size_is_named():
    script = """
        import resource
        import numpy as np
        import asyncloader as al

        resource.setrlimit(resource.RLIMIT_FSIZE, (32 << 20, 32 << 20))
        rows = np.broadcast_to(np.uint8(1), (4, 50 << 20))
        try:
            list(al.DataLoader(rows, 1, memory=al.memory.SharedMemory()))
        except al.OutOfMemory as error:
            print(error)
    """
    output = run(script)
    assert "52,428,800 bytes of shared memory" in output and "ulimit -f" in output


def test_a_forked_child_leaves_its_parents_pages_alone():
    script = """
        import ctypes, os
        from asyncloader.memory import SharedMemory

        shared = SharedMemory()
        kept = shared.allocate(5000)
        ctypes.memset(kept.ptr, 7, 5000)
        if (child := os.fork()) == 0:
            shared.deallocate(kept)
            for _ in range(2):
                ctypes.memset(shared.allocate(5000).ptr, 9, 5000)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        for buffer in (kept, shared.allocate(5000)):
            print(set(ctypes.string_at(buffer.ptr, 5000)))
    """
    assert run(script).split() == ["{7}", "{0}"]


@pytest.mark.parametrize(("pinned", "gpu"), [(True, 0), (0, 0), (1, 1), ("cuda:1", 1)])
def test_a_buffer_is_pinned_in_place_until_it_goes_back(simulator, grown, pinned, gpu):
    shared = SharedMemory(pinned=pinned)
    assert repr(shared) == f"SharedMemory(pinned='cuda:{gpu}')"
    buffer = shared.allocate(3001)
    pins = [(block.kind, block.device, block.ptr, block.nbytes) for block in simulator.blocks]
    assert pins == [("pinned", gpu, buffer.ptr, 3001)]
    shared.deallocate(buffer)
    assert (simulator.blocks, grown()) == ([], [0, 0])


def test_pinned_pages_stay_mapped_if_they_are_never_given_back(simulator, grown):
    SharedMemory(pinned=True).allocate(100)
    assert (simulator.in_use("pinned"), grown()) == (100, [2, 1])


def test_a_gpu_copies_straight_from_it(simulator):
    rows = np.arange(6 * 1024, dtype=np.int32).reshape(6, -1)
    with al.DataLoader(rows, 1, device="cuda", memory=SharedMemory(pinned=True)) as loader:
        assert (np.concatenate([batch.get() for batch in loader]) == rows).all()
    assert [copy.source_kind for copy in simulator.copies] == ["pinned"] * 6
    assert simulator.in_use("pinned") == 0


def test_a_refusal_to_pin_gives_the_pages_back(simulator):
    simulator.capacity["pinned"] = 1000
    shared = SharedMemory(pinned=True)
    shared._hold()
    with pytest.raises(al.OutOfMemory, match=r"5,000 bytes of shared memory \(CUDA cannot pin"):
        shared.allocate(5000)
    assert status(shared).st_blocks == 0


def test_a_failed_gpu_does_not_stop_a_deallocation(simulator, grown):
    shared = SharedMemory(pinned=True)
    buffer = shared.allocate(100)
    simulator.error = "cudaErrorIllegalAddress"
    shared.deallocate(buffer)
    assert grown() == [0, 0]


@pytest.mark.parametrize(("pinned", "message"), [("cpu", "or a GPU, not 'cpu'"), (2, "no cuda:2")])
def test_pinning_needs_a_gpu(simulator, pinned, message):
    with pytest.raises(al.LoaderError, match=message):
        SharedMemory(pinned=pinned)
