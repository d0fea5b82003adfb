"""Each fence is needed: a scenario passes with it, and without it sees wrong data and a race."""

import itertools
import threading

import numpy as np
import pytest

import asyncloader as al
from asyncloader._placement.cuda import copy_stream, frameworks, leases
from asyncloader.memory import DeviceMemory, Pooled, TorchMemory
from tests.placement.cuda import contract
from tests.placement.cuda.contract import each_its_own, numbered, on_gpu, seen_by_a_slow_consumer
from tests.placement.cuda.simulator import PER_THREAD


def the_per_thread_stream_is_fenced(gpu):
    with gpu.simulator.find_stream(PER_THREAD):
        seen, addresses = seen_by_a_slow_consumer(gpu, on_gpu(gpu, numbered(40), prefetch=2))
    assert seen == each_its_own(40)
    assert len(addresses) < 20


def bundles_are_fenced(gpu):
    small = contract.SMALL_BATCHES["bundles"]
    contract.test_small_batches_are_not_reused_under_a_slow_consumer(gpu, small)


def our_memory_in_a_tensor_is_fenced(gpu):
    loader = on_gpu(gpu, numbered(40), prefetch=2, device_memory=Pooled(DeviceMemory()))
    with gpu.using(gpu.stream()):
        assert seen_by_a_slow_consumer(gpu, loader)[0] == each_its_own(40)


def a_block_that_the_model_has_just_freed_is_left_alone(gpu):
    import torch

    activation = torch.empty(contract.BATCH_BYTES, dtype=torch.uint8, device="cuda:0").fill_(9)
    reading = gpu.read_later(activation)
    del activation
    with on_gpu(gpu, numbered(1)) as loader:
        list(loader)
    assert np.unique(reading()).tolist() == [9]


def skip_the_wait_for_the_copy(simulator, patch):
    wait = simulator.wait
    patch.setattr(simulator, "wait", lambda event: event.stream.copies or wait(event))


def skip_the_consumers_events(simulator, patch, when=lambda: True):
    record, idle = simulator.record, simulator.side_stream()

    def only_for_copies(handle):
        event = record(handle)
        return simulator.mark(idle) if when() and not event.stream.copies else event

    patch.setattr(simulator, "record", only_for_copies)


def skip_the_events_after_closing(simulator, patch):
    def dropping_thread():
        return threading.current_thread() is threading.main_thread()

    skip_the_consumers_events(simulator, patch, when=dropping_thread)


def record_at_the_hand_over(simulator, patch):
    record, tickets, early = simulator.record, itertools.count(1 << 40), {}

    def current_streams(driver, device):
        stream = driver.current_stream(device)
        early[ticket := next(tickets)] = simulator.mark(stream)
        return {ticket: stream}

    patch.setattr(frameworks, "current_streams", current_streams)
    patch.setattr(simulator, "record", lambda handle: early.get(handle) or record(handle))


def assume_the_default_stream(simulator, patch):
    patch.setattr(frameworks, "current_streams", lambda *_: {0: simulator.find_stream(0)})


def ignore_record_stream(simulator, patch):
    patch.setattr(al, "record_stream", lambda batch, stream: None)


def treat_the_per_thread_stream_as_any_other(simulator, patch):
    patch.setattr(leases, "_PER_THREAD_STREAM", -1)


def tell_torch_nothing(simulator, patch):
    patch.setattr(copy_stream, "tell_torch", lambda tensor, stream: None)


def allocate_on_the_default_stream(simulator, patch):
    allocate = TorchMemory.allocate
    patch.setattr(TorchMemory, "allocate", lambda self, nbytes, **_: allocate(self, nbytes))


FENCES = [
    ("cupy", contract.test_batches_equal_those_on_the_cpu, skip_the_wait_for_the_copy),
    ("cupy", contract.test_memory_is_not_reused_under_a_slow_consumer, skip_the_consumers_events),
    ("cupy", contract.test_kernels_queued_long_after_delivery_are_fenced, record_at_the_hand_over),
    ("cupy", contract.test_the_stream_current_at_delivery_is_fenced, assume_the_default_stream),
    ("cupy", contract.test_a_recorded_stream_is_fenced, ignore_record_stream),
    ("cupy", contract.test_a_batch_dropped_after_closing_is_fenced, skip_the_events_after_closing),
    ("cupy", the_per_thread_stream_is_fenced, treat_the_per_thread_stream_as_any_other),
    ("torch", contract.test_batches_equal_those_on_the_cpu, skip_the_wait_for_the_copy),
    ("torch", contract.test_memory_is_not_reused_under_a_slow_consumer, tell_torch_nothing),
    ("torch", contract.test_a_recorded_stream_is_fenced, ignore_record_stream),
    ("cupy", bundles_are_fenced, skip_the_wait_for_the_copy),
    ("cupy", bundles_are_fenced, skip_the_consumers_events),
    ("torch", bundles_are_fenced, tell_torch_nothing),
    ("torch", our_memory_in_a_tensor_is_fenced, skip_the_consumers_events),
    ("torch", a_block_that_the_model_has_just_freed_is_left_alone, allocate_on_the_default_stream),
]
each_fence = pytest.mark.parametrize(
    ("backend", "scenario", "remove"), FENCES, ids=[f"{b}-{r.__name__}" for b, _, r in FENCES]
)


@each_fence
def test_the_scenario_passes_with_its_fence(gpu, scenario, remove):
    scenario(gpu)


@each_fence
def test_the_scenario_fails_without_its_fence(gpu, simulator, monkeypatch, scenario, remove):
    remove(simulator, monkeypatch)
    with pytest.raises(AssertionError):
        scenario(gpu)
    simulator.expect("race: ")


@pytest.mark.parametrize("mode", ["eager"])
def test_a_race_is_found_even_when_the_data_come_out_right(gpu, simulator, monkeypatch):
    skip_the_wait_for_the_copy(simulator, monkeypatch)
    with on_gpu(gpu, numbered(1)) as loader:
        (batch,) = loader
        assert not gpu.read(batch).any()
    simulator.expect("race: the consumer's kernel on stream 0 of cuda:0 is not after a copy")
