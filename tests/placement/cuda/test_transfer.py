"""What only a simulator can show: what is in flight when, and what happens when the GPU fails."""

import asyncio
import gc
import itertools
import threading

import numpy as np
import pytest

import asyncloader as al
from asyncloader._engine import executors
from asyncloader._placement.cuda import frameworks
from asyncloader.memory import DeviceMemory, Limited, PinnedMemory, Pooled, Tracked
from tests.loader.support import Gate, eventually, soon
from tests.placement.cuda.contract import (
    BATCH_BYTES,
    SIZE,
    SMALL_BATCHES,
    each_its_own,
    numbered,
    on_gpu,
    small_batches,
)
from tests.placement.cuda.simulator import MODES, PATIENCE


def marks(gpu, batches):
    return [np.unique(gpu.read(batch)).tolist() for batch in batches]


def test_a_step_a_copy_and_a_disk_read_are_in_flight_together(gpu, simulator, tmp_path):
    np.save(tmp_path / "rows.npy", numbered(4))
    targets = []

    class Watched(al.datasets.NpyDataset):
        def read_into(self, indices, out):
            reading(int(indices[0]) // SIZE)
            targets.append(simulator.block_at(out.ctypes.data).kind)
            super().read_into(indices, out)

    dataset = Watched(tmp_path / "rows.npy")
    loader = on_gpu(gpu, dataset, num_workers=1, device_memory=DeviceMemory())
    with loader, Gate(2) as reading, simulator.hold_copy(1) as copying:
        batches = iter(loader)
        step = gpu.read_later(next(batches))
        assert copying.reached.wait(PATIENCE) and reading.reached.wait(PATIENCE)
        assert simulator.find_stream(0).queue
        reading.opened.set()
        copying.opened.set()
        assert marks(gpu, batches) == each_its_own(4)[1:]
        assert not step().any()
    assert targets == ["pinned"] * 4


def test_the_next_copy_is_queued_while_one_runs(gpu, simulator):
    with on_gpu(gpu, numbered(4)) as loader, simulator.hold_copy(0) as copying:
        (consumer := threading.Thread(target=list, args=(loader,))).start()
        eventually(lambda: len(simulator.copies) >= 2)
        copying.opened.set()
        consumer.join()


@pytest.mark.parametrize("backend", ["cupy", "torch"])
def test_copies_do_not_wait_for_the_step(gpu, simulator):
    with on_gpu(gpu, numbered(5), timeout=PATIENCE) as loader:
        with simulator.hold(simulator.find_stream(0)) as step:
            kept = list(itertools.islice(loader, 2))
            assert not step.reached.is_set()
        assert marks(gpu, kept) == each_its_own(2)


def test_each_slab_takes_one_pinned_copy_on_one_stream_off_the_callers_thread(gpu, simulator):
    columns = {f"c{i}": np.full((24, 8), i, np.float32) for i in range(20)}
    with on_gpu(gpu, al.datasets.ArrayDataset(**columns)) as loader:
        for _ in range(2):
            assert [marks(gpu, batch.values()) for batch in loader] == [each_its_own(20)] * 3
    copies = simulator.copies
    assert [(copy.source_kind, copy.nbytes) for copy in copies] == [("pinned", 20 * 256)] * 6
    assert all(copy.stream.copies and copy.thread.daemon for copy in copies)
    assert (simulator.calls["stream"], simulator.calls["load"]) == (1, 0)


@pytest.mark.parametrize(
    ("options", "constants"),
    [({"batch_transform": al.transforms.Normalize(0, 1 / 255)}, 8), ({"dtype": ("float32",)}, 0)],
)
def test_uint8_crosses_the_bus(gpu, simulator, options, constants):
    images = np.full((SIZE, 3, 16, 16), 9, np.uint8)
    with on_gpu(gpu, [(image,) for image in images], **options) as loader:
        ((batch,),) = loader
    np.testing.assert_array_equal(gpu.read(batch), images.astype(np.float32), strict=True)
    assert [copy.nbytes for copy in simulator.copies] == [images.nbytes + constants]
    assert simulator.calls["launch"] == 1


async def test_the_loop_runs_during_a_copy_and_a_cancelled_wait_loses_nothing(gpu, simulator):
    async with on_gpu(gpu, numbered(3)) as loader:
        batches = aiter(loader)
        with simulator.hold_copy(0) as copying:
            waiting = asyncio.ensure_future(anext(batches))
            await soon(copying.reached.is_set)
            assert waiting.cancel()
            await asyncio.wait([waiting])
        assert marks(gpu, [batch async for batch in batches]) == each_its_own(3)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("leave", ["cancel", "break", "close"])
async def test_leaving_during_a_copy_keeps_its_memory_until_it_ends(
    gpu, simulator, monkeypatch, leave
):
    pinned, device = Tracked(PinnedMemory()), Tracked(DeviceMemory())
    loader = on_gpu(gpu, numbered(9), memory=pinned, device_memory=device)

    async def consume():
        async for _ in loader:
            await soon(copying.reached.is_set)
            if leave == "break":
                break

    with simulator.hold_copy(1) as copying:
        consumer = asyncio.create_task(consume())
        await soon(copying.reached.is_set)
        if leave == "cancel":
            consumer.cancel()
        if leave == "close":
            with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="abandoned"):
                patch.setattr(executors, "GRACE", 0.02)
                await loader.aclose()
        await asyncio.gather(consumer, return_exceptions=True)
        del consumer
        gc.collect()
        copy = simulator.copies[1]
        assert not simulator.block_at(copy.source).freed
        assert not simulator.block_at(copy.target).freed
    await loader.aclose()
    await soon(lambda: gc.collect() < 0 or pinned.stats.current_bytes == 0)
    await soon(lambda: gc.collect() < 0 or device.stats.current_bytes == 0)


@pytest.mark.parametrize("mode", MODES)
def test_a_cuda_error_reaches_the_consumer_and_its_memory_is_never_reused(gpu, simulator):
    pinned, device = Pooled(PinnedMemory()), Pooled(DeviceMemory())
    simulator.fail_copy(2)
    options = {"memory": pinned, "device_memory": device, "timeout": PATIENCE}
    delivered = []
    with on_gpu(gpu, numbered(9), **options) as loader:
        with pytest.raises(al.LoaderError, match=r"CUDA failed on cuda:0.*IllegalAddress"):
            delivered.extend(loader)
        with pytest.raises(RuntimeError, match="IllegalAddress"):
            list(loader)
    assert len(delivered) == 2
    simulator.error = None
    gc.collect()
    copy = simulator.copies[2]
    assert copy.source not in [pinned.allocate(BATCH_BYTES).ptr for _ in range(20)]
    assert copy.target not in [device.allocate(BATCH_BYTES).ptr for _ in range(20)]


@pytest.mark.parametrize("backend", ["cupy", "torch"])
def test_a_fault_of_the_model_reaches_the_consumer_and_closing_is_quiet(gpu, simulator):
    with on_gpu(gpu, numbered(30), timeout=PATIENCE) as loader:
        batches = iter(loader)
        for batch in itertools.islice(batches, 10):
            gpu.read_later(batch)
        simulator.error = "cudaErrorAssert: device-side assert triggered"
        with pytest.raises(RuntimeError, match="device-side assert"):
            list(batches)


@pytest.mark.parametrize("backend", ["cupy", "torch"])
def test_a_consumer_far_ahead_of_its_gpu_does_not_grow_memory(gpu, simulator):
    with on_gpu(gpu, numbered(100), prefetch=2) as loader:
        readings = [gpu.read_later(batch) for batch in loader]
    assert simulator.calls["allocate"] <= 12
    assert [np.unique(reading()).tolist() for reading in readings] == each_its_own(100)


@pytest.mark.parametrize("mode", MODES)
def test_limits_hold_under_a_consumer_whose_kernels_lag(gpu):
    pinned, device = Tracked(PinnedMemory()), Tracked(DeviceMemory())
    options = {
        "memory": Pooled(Limited(pinned, BATCH_BYTES)),
        "device_memory": Pooled(Limited(device, 2 * BATCH_BYTES)),
    }
    with on_gpu(gpu, numbered(20), prefetch=8, timeout=PATIENCE, **options) as loader:
        readings = [gpu.read_later(batch) for batch in loader]
    assert [np.unique(reading()).tolist() for reading in readings] == each_its_own(20)
    assert (pinned.stats.allocations, device.stats.allocations) == (1, 2)


def test_two_open_loaders_share_one_limit(gpu):
    shared = Limited(DeviceMemory(), 2 * BATCH_BYTES)
    train, test = (on_gpu(gpu, numbered(5), device_memory=shared, timeout=PATIENCE) for _ in "ab")
    with train, test:
        for loader in (train, test, train):
            assert marks(gpu, loader) == each_its_own(5)


@pytest.mark.parametrize("mode", MODES)
def test_fields_go_to_two_gpus_and_each_is_fenced(gpu, simulator):
    dataset = al.datasets.ArrayDataset(numbered(30), numbered(30), numbered(30))
    readings = []
    with al.DataLoader(dataset, SIZE, device=("cuda:1", "cuda:0", "cpu"), prefetch=2) as loader:
        for first, second, third in loader:
            assert (first.device.id, second.device.id, type(third)) == (1, 0, np.ndarray)
            readings += [gpu.read_later(first), gpu.read_later(second)]
    seen = [np.unique(reading()).tolist() for reading in readings]
    assert seen[::2] == seen[1::2] == each_its_own(30)
    assert {copy.stream.device for copy in simulator.copies} == {0, 1}


def test_a_stream_of_one_gpu_can_be_recorded_on_a_batch_that_spans_two(gpu, simulator):
    dataset = al.datasets.ArrayDataset(numbered(30), numbered(30))
    side, readings = simulator.side_stream(1), []
    with al.DataLoader(dataset, SIZE, device=("cuda:0", "cuda:1"), prefetch=2) as loader:
        for batch in loader:
            al.record_stream(batch, side)
            with side:
                readings.append(gpu.read_later(batch[1]))
    assert [np.unique(reading()).tolist() for reading in readings] == each_its_own(30)


def test_cuda_means_the_callers_current_gpu(gpu, simulator):
    with simulator.on(1):
        loader = on_gpu(gpu, numbered(3))
    with loader:
        assert [batch.device.id for batch in loader] == [1] * 3
    assert {block.device for block in simulator.blocks} == {1}


def test_a_view_keeps_its_batch_and_closing_frees_the_rest(gpu, simulator):
    with on_gpu(gpu, numbered(20), prefetch=2) as loader:
        kept = [batch[1:2] for k, batch in enumerate(loader) if k == 3]
    assert marks(gpu, kept) == [[3]]
    assert (simulator.in_use("pinned"), simulator.in_use("device")) == (0, BATCH_BYTES)
    del kept, loader
    gc.collect()
    assert simulator.in_use("device") == 0


@small_batches
def test_small_batches_are_read_and_copied_on_one_thread_of_ours(gpu, simulator, small):
    with on_gpu(gpu, numbered(10), **small) as loader:
        assert marks(gpu, loader) == each_its_own(10)
        stats = loader.stats()
    assert "transfer (1 thread)" in stats.plan
    assert ("bundles" in stats.plan) == (small is SMALL_BATCHES["bundles"])
    assert [stage.items for stage in stats.stages.values()] == [10 * SIZE] * 4
    (thread,) = {copy.thread for copy in simulator.copies}
    assert thread.daemon and {copy.source_kind for copy in simulator.copies} == {"pinned"}


@small_batches
@pytest.mark.parametrize("cause", ["value", "GPU"])
def test_an_error_among_small_batches_comes_at_its_own(gpu, simulator, small, cause):
    rows, delivered = numbered(12), []
    if cause == "value":
        rows[6 * SIZE] = 300
    else:
        simulator.fail_copy(6)
    with on_gpu(gpu, rows, dtype="uint8", timeout=PATIENCE, **small) as loader:
        with pytest.raises(al.LoaderError, match=r"300|IllegalAddress"):
            delivered.extend(loader)
        simulator.error = None
        assert marks(gpu, delivered) == each_its_own(6)


@pytest.mark.parametrize("backend", ["cupy", "torch"])
def test_a_bundle_is_copied_while_the_kernels_of_the_last_are_unfinished(gpu, simulator):
    with on_gpu(gpu, numbered(24), timeout=PATIENCE, **SMALL_BATCHES["bundles"]) as loader:
        with simulator.hold(simulator.find_stream(0)) as step:
            readings = [gpu.read_later(batch) for batch in itertools.islice(loader, 7)]
            assert not step.reached.is_set()
        assert [np.unique(reading()).tolist() for reading in readings] == each_its_own(7)


def test_memory_outlasts_its_copy_when_making_the_arrays_fails(gpu, simulator, monkeypatch):
    def refuse(*_):
        raise KeyError("no array")

    monkeypatch.setattr(frameworks, "view_of", refuse)
    pinned, device = Tracked(PinnedMemory()), Tracked(DeviceMemory())
    loader = on_gpu(gpu, numbered(6), memory=pinned, device_memory=device)
    with loader, pytest.raises(KeyError, match="no array"):
        list(loader)
    eventually(lambda: gc.collect() < 0 or device.stats.current_bytes == 0)
    assert simulator.copies and not simulator.copies[0].stream.queue
