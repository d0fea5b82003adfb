"""The simulator notices what it claims to, since every other test here relies on that."""

import threading

import numpy as np
import pytest

from tests.placement.cuda.simulator import PER_THREAD, POISON, CUDARuntimeError, bytes_at


@pytest.fixture
def copying(simulator):
    """A queued copy of eight sevens: its pinned source, its target and its stream."""
    with simulator.on(0):
        host, device = simulator.allocate("pinned", 8), simulator.allocate("device", 8)
        bytes_at(host, 8)[:] = 7
        simulator.copy(device, host, 8, stream := simulator.stream())
        yield host, device, stream


def test_work_runs_only_when_the_host_waits_for_it(simulator, copying):
    _, device, stream = copying
    event = simulator.record(stream.ptr)
    assert not simulator.is_done(event) and set(bytes_at(device, 8)) == {POISON}
    simulator.wait(event)
    assert simulator.is_done(event) and set(bytes_at(device, 8)) == {7}


def test_an_event_covers_only_the_work_before_it(simulator, copying):
    host, device, stream = copying
    event = simulator.record(stream.ptr)
    simulator.copy(device, host, 8, stream)
    simulator.wait(event)
    simulator.read(device, (8,), "u1", simulator.side_stream())
    simulator.expect("race: the consumer's kernel")


def test_other_bytes_and_the_same_stream_do_not_race(simulator, copying):
    host, device, stream = copying
    assert set(simulator.read(device, (8,), "u1", stream)()) == {7}
    simulator.copy(device, host, 4, stream)
    simulator.read(device + 4, (4,), "u1", simulator.side_stream())
    assert simulator.faults == []


def test_writing_the_source_of_a_queued_copy_is_a_race(simulator, copying):
    bytes_at(copying[0], 8)[0] = 1
    simulator.expect("race: the host wrote")


def test_freeing_under_a_queued_copy_is_a_race(simulator, copying):
    simulator.free("device", copying[1])
    simulator.expect("race: a free")


def test_memory_is_pinned_only_while_it_is_registered(simulator, copying):
    _, device, stream = copying
    own = np.zeros(16, np.uint8)
    ptr = own.ctypes.data
    simulator.register(ptr + 8, 8)
    simulator.register(ptr, 8)
    simulator.copy(device, ptr + 8, 8, stream)
    simulator.synchronize()
    simulator.unregister(ptr + 8)
    simulator.copy(device, ptr + 8, 8, stream)
    assert [copy.source_kind for copy in simulator.copies[1:]] == ["pinned", "pageable"]


def test_unregistering_under_a_queued_copy_is_a_race(simulator, copying):
    _, device, stream = copying
    own = np.zeros(8, np.uint8)
    simulator.register(own.ctypes.data, 8)
    simulator.copy(device, own.ctypes.data, 8, stream)
    simulator.unregister(own.ctypes.data)
    simulator.expect("race: unregistering")


@pytest.mark.parametrize(
    "misuse",
    [
        lambda simulator, ptr: simulator.register(ptr + 4, 8),
        lambda simulator, ptr: simulator.register(ptr + 8, 0),
        lambda simulator, ptr: simulator.unregister(ptr + 4),
        lambda simulator, ptr: simulator.free("pinned", ptr),
    ],
)
def test_misuse_of_registered_memory_is_refused(simulator, misuse):
    own = np.zeros(16, np.uint8)
    with simulator.on(0):
        simulator.register(own.ctypes.data, 8)
        with pytest.raises(CUDARuntimeError):
            misuse(simulator, own.ctypes.data)
    simulator.excused = True


def test_freed_memory_is_poisoned(simulator, copying):
    _, device, stream = copying
    simulator.synchronize()
    simulator.free("device", device)
    assert set(simulator.read(device, (8,), "u1", stream)()) == {POISON}
    simulator.expect("use after free")


@pytest.mark.parametrize(
    ("device", "nbytes", "fault"), [(0, 9, "a copy reaches"), (1, 8, "copy on")]
)
def test_a_copy_too_long_or_on_another_gpu_is_refused(simulator, copying, device, nbytes, fault):
    host, target, stream = copying
    with simulator.on(device), pytest.raises(CUDARuntimeError):
        simulator.copy(target, host, nbytes, stream)
    simulator.expect(fault)


def test_a_call_needs_its_device_selected(simulator):
    simulator.allocate("device", 8)
    simulator.expect("allocate was called with no device selected")


def test_an_error_sticks_and_reads_as_not_done(simulator, copying):
    host, device, stream = copying
    simulator.fail_copy(1)
    simulator.copy(device, host, 8, stream)
    event = simulator.record(stream.ptr)
    for call in (lambda: simulator.wait(event), simulator.stream):
        with pytest.raises(CUDARuntimeError, match="IllegalAddress"):
            call()
    assert not simulator.is_done(event)


def test_the_device_and_the_streams_belong_to_a_thread(simulator):
    def look():
        streams = simulator.current_stream(1), simulator.find_stream(PER_THREAD)
        seen.append((simulator.current_device(), *streams))

    seen = []
    with simulator.on(1), simulator.side_stream(1):
        look()
        (thread := threading.Thread(target=look)).start()
        thread.join()
    assert all(here != there for here, there in zip(*seen, strict=True))
