"""The CUDA resources, on the simulator, and torch's."""

import pytest

from asyncloader.errors import OutOfMemory, UsageError
from asyncloader.memory import (
    Device,
    DeviceMemory,
    HostMemory,
    Limited,
    ManagedMemory,
    PinnedMemory,
    Pooled,
    SharedMemory,
    TorchMemory,
    Tracked,
)
from asyncloader.testing import check_memory_resource
from tests.placement.cuda.rigs import TorchRig, simulated

CPU, GPU = Device("cpu"), Device("cuda", 1)
ROWS = {
    "pinned": (lambda: PinnedMemory(1), CPU, True, True),
    "shared": (SharedMemory, CPU, True, False),
    "shared and pinned": (lambda: SharedMemory(pinned=1), CPU, True, True),
    "device": (lambda: DeviceMemory(1), GPU, False, True),
    "managed": (lambda: ManagedMemory(1), GPU, True, True),
    "torch on a GPU": (lambda: TorchMemory(1), GPU, False, True),
    "torch on the CPU": (lambda: TorchMemory("cpu"), CPU, True, False),
}
each_row = pytest.mark.parametrize("row", ROWS)


@pytest.fixture
def simulator(monkeypatch):
    with simulated(monkeypatch) as simulator:
        yield simulator


@pytest.fixture
def resource(row, simulator, monkeypatch):
    if row == "torch on a GPU":
        TorchRig(simulator, monkeypatch)
    return ROWS[row][0]()


@each_row
@pytest.mark.parametrize("wrap", [lambda r: r, lambda r: Tracked(Pooled(Limited(r, 1 << 20)))])
def test_it_keeps_the_contract(resource, wrap):
    check_memory_resource(wrap(resource))


@each_row
def test_it_says_where_it_lies(resource, row):
    assert (resource.device, resource.host_accessible, resource.device_accessible) == ROWS[row][1:]


@each_row
def test_a_second_or_foreign_deallocation_is_refused(resource):
    resource.deallocate(stale := resource.allocate(100))
    for buffer in (stale, HostMemory().allocate(100)):
        with pytest.raises(UsageError, match="deallocated already"):
            resource.deallocate(buffer)


@each_row
@pytest.mark.parametrize("nbytes", [2**60 + 1, 2**70 + 1])
def test_exhaustion_gives_the_size(resource, nbytes):
    with pytest.raises(OutOfMemory, match=f"{nbytes:,} bytes"):
        resource.allocate(nbytes)


@pytest.mark.parametrize("row", ["pinned", "device", "managed"])
def test_cuda_memory_is_of_its_kind_and_the_exact_size(resource, row, simulator):
    buffer = resource.allocate(3001)
    assert [(b.kind, b.device, b.nbytes) for b in simulator.blocks] == [(row, 1, 3001)]
    resource.deallocate(buffer)
    assert simulator.in_use(row) == simulator.current_device() == 0


def test_the_check_catches_device_memory_that_is_shorter_than_it_claims(simulator):
    class Short(DeviceMemory):
        def allocate(self, nbytes, **options):
            buffer = super().allocate(min(nbytes, 5000), **options)
            buffer.nbytes = nbytes
            return buffer

    with pytest.raises(AssertionError, match=r'breaks the rule "(no overlap|access)"'):
        check_memory_resource(Short())
    simulator.excused = True
