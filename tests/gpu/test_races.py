"""Races that give wrong data with no error. Each has a control, with its fence off, that must."""

import asyncio
import contextlib
import gc
import threading
import time
from collections import defaultdict

import numpy as np
import pytest

import asyncloader as al
from asyncloader._placement.cuda import frameworks
from asyncloader.memory import DeviceMemory, HostMemory, PinnedMemory, Pooled, Tracked
from asyncloader.memory._driver import Driver, cuda
from tests.placement.cuda.contract import (
    BATCH_BYTES,
    each_its_own,
    numbered,
    on_gpu,
    seen_by_a_slow_consumer,
)

fenced = pytest.mark.parametrize("fenced", [True, False], ids=["fenced", "control"])


def slow_copies(monkeypatch, card, seconds, begun=None):
    copy = Driver.copy

    def late(self, target, source, nbytes, stream):
        card.spin(stream, seconds)
        copy(self, target, source, nbytes, stream)
        if begun:
            begun.set()

    monkeypatch.setattr(Driver, "copy", late)


def warm_pool(resource, nbytes=BATCH_BYTES, blocks=16):
    """Allocating can synchronise, so a race test does it beforehand."""
    pool = Pooled(resource)
    for buffer in [pool.allocate(nbytes) for _ in range(blocks)]:
        pool.deallocate(buffer)
    return pool


@fenced
@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("resource", ["default", "ours"])
def test_slow_consumer(streamed, monkeypatch, fenced, on_side_stream, resource):
    if not fenced:
        monkeypatch.setattr(frameworks, "current_streams", lambda driver, device: {})
    memory = warm_pool(DeviceMemory()) if resource == "ours" else None
    loader = on_gpu(streamed, numbered(40), prefetch=2, device_memory=memory)
    with streamed.using(streamed.stream()) if on_side_stream else contextlib.nullcontext():
        seen, addresses = seen_by_a_slow_consumer(streamed, loader)
    assert len(addresses) < 20
    assert (seen == each_its_own(40)) == fenced


@fenced
def test_consumer_on_a_further_stream(streamed, fenced):
    side = streamed.stream()

    def read(batch):
        if fenced:
            al.record_stream(batch, side)
        with streamed.using(side):
            return streamed.read_later(batch)

    seen, _ = seen_by_a_slow_consumer(streamed, on_gpu(streamed, numbered(40), prefetch=2), read)
    assert (seen == each_its_own(40)) == fenced


@fenced
def test_torchs_own_record_stream_works_on_the_default_memory(card, fenced):
    gpu = card.rig("torch")
    side = gpu.stream()

    def read(batch):
        if fenced:
            batch.record_stream(side)
        with gpu.using(side):
            return gpu.read_later(batch)

    seen, _ = seen_by_a_slow_consumer(gpu, on_gpu(gpu, numbered(40), prefetch=2), read)
    assert (seen == each_its_own(40)) == fenced


@fenced
def test_slow_copy(streamed, card, monkeypatch, fenced):
    slow_copies(monkeypatch, card, 0.01)
    if not fenced:
        monkeypatch.setattr(Driver, "wait", lambda self, event: None)
    pools = {"memory": warm_pool(PinnedMemory()), "device_memory": warm_pool(DeviceMemory())}
    with on_gpu(streamed, numbered(12), prefetch=2, **pools) as loader:
        kept = list(loader)
        cuda().synchronize()
    assert ([np.unique(streamed.read(b)).tolist() for b in kept] == each_its_own(12)) == fenced


@fenced
def test_slow_jax_consumer(card, monkeypatch, fenced):
    gpu = card.rig("jax")
    if not fenced:
        monkeypatch.setattr(gpu.jax.numpy, "copy", lambda view: view)
    gpu.read_later(gpu.jax.device_put(numbered(1), gpu.jax.devices()[0]))()
    loader = on_gpu(gpu, numbered(40), prefetch=2, device_memory=warm_pool(DeviceMemory()))
    readings = [gpu.read_later(batch) for batch in loader]
    assert ([np.unique(reading()).tolist() for reading in readings] == each_its_own(40)) == fenced
    loader.close()


def test_jax_can_donate_a_batch(card):
    gpu = card.rig("jax")
    double = gpu.jax.jit(lambda x: x * 2, donate_argnums=0)
    with on_gpu(gpu, numbered(8)) as loader:
        batches = list(loader)
    assert [np.unique(double(batch)).tolist() for batch in batches] == [[2 * k] for k in range(8)]
    assert all(batch.is_deleted() for batch in batches)


@pytest.mark.parametrize("host", [PinnedMemory, HostMemory], ids=["pinned", "control"])
def test_a_copy_from_pinned_memory_is_really_asynchronous(card, host):
    driver, nbytes = cuda(), 64 << 20
    memory, device_memory = host(), DeviceMemory()
    source, target = memory.allocate(nbytes), device_memory.allocate(nbytes)
    stream = driver.stream()
    card.spin(stream, 0.3)
    spinning = driver.record(stream.ptr)
    driver.copy(target.ptr, source.ptr, nbytes, stream)
    assert driver.is_done(spinning) == (host is HostMemory)
    driver.synchronize()
    memory.deallocate(source)
    device_memory.deallocate(target)


@fenced
def test_a_copy_ends_while_stream_0_is_busy(streamed, card, monkeypatch, fenced):
    import cupy

    with on_gpu(streamed, numbered(2)) as loader:
        if not fenced:
            monkeypatch.setattr(Driver, "stream", lambda self: cupy.cuda.Stream())
        monkeypatch.setattr("asyncloader._placement.cuda.copy_stream._spare_streams", {})
        list(loader)
        card.spin(cupy.cuda.Stream.null, 0.5)
        spinning = cuda().record(0)
        batch = next(iter(loader))
        assert cuda().is_done(spinning) != fenced
        assert not streamed.read(batch).any()


@fenced
def test_waiting_for_a_copy_takes_no_core_and_leaves_the_loop_free(card, monkeypatch, fenced):
    import cupy

    gpu = card.rig("cupy")
    slow_copies(monkeypatch, card, 0.5)
    if not fenced:
        event = cupy.cuda.Event
        monkeypatch.setattr(cuda(), "_spare_events", defaultdict(list))
        monkeypatch.setattr(cupy.cuda, "Event", lambda **_: event(disable_timing=True))

    async def main():
        async with on_gpu(gpu, numbered(1)) as loader:
            waiting, beats = asyncio.ensure_future(anext(aiter(loader))), 0
            began = time.process_time()
            while not waiting.done():
                await asyncio.sleep(0.01)
                beats += 1
            return time.process_time() - began, beats

    used, beats = asyncio.run(main())
    assert beats > 10
    assert (used < 0.25) == fenced


def test_cancelling_during_a_copy_frees_nothing_early_and_everything_in_the_end(card, monkeypatch):
    gpu, begun = card.rig("cupy"), threading.Event()
    slow_copies(monkeypatch, card, 0.3, begun)
    memory, device_memory = Tracked(warm_pool(PinnedMemory())), Tracked(warm_pool(DeviceMemory()))

    async def main():
        options = {"memory": memory, "device_memory": device_memory, "prefetch": 1}
        async with on_gpu(gpu, numbered(4), **options) as loader:
            waiting = asyncio.ensure_future(anext(aiter(loader)))
            await asyncio.to_thread(begun.wait)
            waiting.cancel()
            await asyncio.wait([waiting])
            del waiting
            gc.collect()
            return memory.stats.current_bytes, device_memory.stats.current_bytes

    assert asyncio.run(main()) == (numbered(1).nbytes,) * 2
    assert memory.stats.current_bytes == device_memory.stats.current_bytes == 0


@fenced
def test_loading_does_not_break_a_graph_capture(card, monkeypatch, fenced):
    import cupy

    gpu, gate, runtime = card.rig("cupy"), threading.Event(), cupy.cuda.runtime
    if not fenced:
        monkeypatch.setattr(cuda(), "_exchange_capture_mode", None)

    def held_back(batch):
        if batch[0, 0]:
            gate.wait()
        return batch

    with on_gpu(gpu, numbered(4), batch_transform=held_back) as loader:
        batches, stream = iter(loader), gpu.stream()
        kept = [next(batches)]
        runtime.streamBeginCapture(stream.ptr, runtime.streamCaptureModeGlobal)
        card.spin(stream, 0)
        gate.set()
        with contextlib.suppress(RuntimeError):
            kept.extend(batches)
        try:
            runtime.graphDestroy(runtime.streamEndCapture(stream.ptr))
            captured = True
        except runtime.CUDARuntimeError:
            captured = False
    assert (captured, len(kept) == 4) == (fenced, fenced)
