"""Each rule of `check_memory_resource` catches a resource that breaks it."""

import ctypes
import mmap
import subprocess
import sys
import threading

import numpy as np
import pytest

import asyncloader as al
from asyncloader.memory import Buffer, Device, HostMemory, Limited, Pooled, TorchMemory, Tracked
from asyncloader.testing import check_memory_resource
from tests import ROOT


class Sound(al.memory.MemoryResource):
    device = Device("cpu")
    host_accessible = True
    device_accessible = False

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def block(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def allocate(self, nbytes, *, alignment=256, stream=None):
        block = self.block(nbytes + alignment)
        return Buffer(block.ctypes.data + -block.ctypes.data % alignment, nbytes, block)

    def deallocate(self, buffer, *, stream=None):
        pass


class GivesAnArray(Sound):
    def allocate(self, nbytes, **options):
        return np.empty(nbytes, np.uint8)


class GivesNull(Sound):
    def allocate(self, nbytes, **options):
        return Buffer(0, nbytes)


class RoundsDown(Sound):
    def allocate(self, nbytes, **options):
        return super().allocate(nbytes & ~1, **options)


class TakesNoStream(Sound):
    def deallocate(self, buffer):
        pass


class AlignsTo256Only(Sound):
    def allocate(self, nbytes, **options):
        buffer = super().allocate(nbytes + 256, alignment=4096)
        return Buffer(buffer.ptr + 256, nbytes, buffer)


class RefusesZero(Sound):
    def allocate(self, nbytes, **options):
        if not nbytes:
            raise ValueError("cannot map nothing")
        return super().allocate(nbytes, **options)


class OneBlockForEachSize(Sound):
    def allocate(self, nbytes, *, alignment=256, stream=None):
        fresh = super().allocate(nbytes, alignment=alignment)
        return Buffer(vars(self).setdefault(f"{nbytes}/{alignment}", fresh).ptr, nbytes)


class ReadOnly(Sound):
    def block(self, nbytes):
        return np.frombuffer(mmap.mmap(-1, nbytes, prot=mmap.PROT_READ), np.uint8)


class WipesTheNeighbours(Sound):
    def __init__(self):
        self.live = set()

    def allocate(self, nbytes, **options):
        self.live.add(buffer := super().allocate(nbytes, **options))
        return buffer

    def deallocate(self, buffer, *, stream=None):
        self.live.remove(buffer)
        for other in self.live:
            ctypes.memset(other.ptr, 0, min(8, other.nbytes))


class BoundToItsThread(Sound):
    def deallocate(self, buffer, *, stream=None):
        if threading.current_thread() is not threading.main_thread():
            raise KeyError(buffer)


class OneArenaForAllThreads(Sound):
    """Each thread has its own cursor into the same block."""

    def __init__(self):
        self.arena = super().allocate(16 << 20, alignment=4096)
        self.local = threading.local()

    def allocate(self, nbytes, *, alignment=256, stream=None):
        start = getattr(self.local, "end", 0)
        start += -start % alignment
        self.local.end = start + nbytes
        return Buffer(self.arena.ptr + start, nbytes)


@pytest.mark.parametrize(
    ("resource", "rule", "finding"),
    [
        (Sound(device="cpu"), "attributes", "device is 'cpu'"),
        (Sound(device_accessible=None), "attributes", "device_accessible is None"),
        (Sound(host_accessible=False), "attributes", "on cpu must be host_accessible"),
        (Sound(device=Device("cuda", 0)), "attributes", "on cuda:0 must be device_accessible"),
        (GivesAnArray(), "size", "not a Buffer"),
        (GivesNull(), "size", "ptr is 0"),
        (RoundsDown(), "size", "asked for 1 bytes, it gave nbytes=0"),
        (TakesNoStream(), "size", "unexpected keyword argument 'stream'"),
        (AlignsTo256Only(), "alignment", "a multiple of 4096"),
        (RefusesZero(), "zero bytes", "cannot map nothing"),
        (OneBlockForEachSize(), "no overlap", "are in use, and overlap"),
        (ReadOnly(), "access", "Bad address"),
        (WipesTheNeighbours(), "contents", "changed while other buffers came and went"),
        (BoundToItsThread(), "other threads", "KeyError"),
        (OneArenaForAllThreads(), "concurrent use", "are in use, and overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_broken_rule_is_named(resource, rule, finding):
    with pytest.raises(
        AssertionError, match=f'(?s)breaks the rule "{rule}": .*{finding}'
    ) as caught:
        check_memory_resource(resource)
    assert isinstance(caught.value, al.LoaderError)
    assert type(resource).__name__ in str(caught.value)


def test_a_deadlock_is_reported(monkeypatch):
    over = threading.Event()

    class Stuck(Sound):
        def deallocate(self, buffer, *, stream=None):
            if threading.current_thread() is not threading.main_thread():
                over.wait()

    monkeypatch.setattr(al.testing._rules, "TIMEOUT", 0.01)
    with pytest.raises(AssertionError, match='"other threads": a call has not returned'):
        check_memory_resource(Stuck())
    over.set()


@pytest.mark.parametrize(
    "adapt", [lambda base: base, Pooled, Tracked, lambda base: Limited(base, 256 << 10)]
)
@pytest.mark.parametrize("base", [Sound, HostMemory, lambda: TorchMemory("cpu")])
def test_sound_resources_pass_and_get_everything_back(base, adapt):
    tracked = Tracked(adapt(base()))
    check_memory_resource(tracked)
    assert tracked.stats.allocations == tracked.stats.deallocations > 0


def test_a_failing_check_gives_everything_back():
    tracked = Tracked(AlignsTo256Only())
    with pytest.raises(AssertionError):
        check_memory_resource(tracked)
    assert tracked.stats.allocations == tracked.stats.deallocations > 0


def test_a_class_in_place_of_an_instance_is_refused():
    with pytest.raises(TypeError, match=r"must be an instance .* not <class"):
        check_memory_resource(HostMemory)


def test_the_check_needs_neither_pytest_nor_assert_statements():
    code = (
        "import sys; sys.modules['pytest'] = None; import asyncloader as al\n"
        "resource = al.memory.HostMemory(); al.testing.check_memory_resource(resource)\n"
        "resource.host_accessible = False; al.testing.check_memory_resource(resource)"
    )
    done = subprocess.run([sys.executable, "-Oc", code], cwd=ROOT, capture_output=True, text=True)
    assert 'HostMemory() breaks the rule "attributes"' in done.stderr
