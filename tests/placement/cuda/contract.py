"""What the CUDA path promises. Runs on the simulator and on a real card, with no pytest plugin.

The tests use a fixture `gpu`, for one backend on cuda:0:

    backend                  its name
    read(array)              the values as a NumPy array, now
    read_later(array)        queue a slow kernel on the current stream that reads the array,
                             holding no reference to it; returns a function that waits and gives
                             what the kernel saw
    address(array)           the device pointer
    stream()                 a new non-blocking stream of the backend
    using(stream)            a context in which that stream is current
    is_on_device(array)
"""

import asyncio
import gc
import threading

import ml_dtypes
import numpy as np
import pytest

import asyncloader as al
from asyncloader.memory import (
    DeviceMemory,
    HostMemory,
    Limited,
    ManagedMemory,
    PinnedMemory,
    Pooled,
    Tracked,
)

SIZE, ROWS = 8, 4096
BATCH_BYTES = SIZE * ROWS * 4
SMALL_BATCHES = {
    "one thread": {"num_workers": None, "prefetch": 2},
    "bundles": {"num_workers": None, "prefetch": 16},
}
small_batches = pytest.mark.parametrize("small", SMALL_BATCHES.values(), ids=SMALL_BATCHES)


def numbered(batches):
    """Batch k holds only k."""
    return np.repeat(np.arange(batches, dtype=np.int32), SIZE * ROWS).reshape(-1, ROWS)


def on_gpu(gpu, dataset, batch_size=SIZE, **options):
    """It has copy threads, as large batches do. `SMALL_BATCHES` overrides that."""
    options.setdefault("num_workers", 2)
    return al.DataLoader(dataset, batch_size, device="cuda", backend=gpu.backend, **options)


def seen_by_a_slow_consumer(gpu, loader, read_later=None):
    """What queued kernels found in each batch after it was dropped, and the addresses used."""
    readings, addresses = [], set()
    with loader:
        for batch in loader:
            readings.append((read_later or gpu.read_later)(batch))
            addresses.add(gpu.address(batch))
            del batch
        return [np.unique(reading()).tolist() for reading in readings], addresses


def each_its_own(batches):
    return [[k] for k in range(batches)]


def our_threads():
    return [t.name for t in threading.enumerate() if t.name.startswith("asyncloader")]


def needs_streams(gpu):
    if gpu.backend == "jax":
        pytest.skip("JAX owns its streams and its memory")


def test_batches_equal_those_on_the_cpu(gpu):
    rng = np.random.default_rng(0)
    dataset = al.datasets.ArrayDataset(
        image=rng.integers(0, 256, (50, 3, 5, 7), np.uint8),
        weight=rng.random(50, np.float32),
        label=np.arange(50, dtype=np.int32),
        flag=rng.random(50) > 0.5,
        empty=np.empty((50, 0), np.float32),
    )

    async def collect():
        async with on_gpu(gpu, dataset, shuffle=True) as loader:
            return [batch async for batch in loader]

    expected = al.DataLoader(dataset, SIZE, shuffle=True)
    for got, wanted in zip(asyncio.run(collect()), expected, strict=True):
        for key in wanted:
            assert gpu.is_on_device(got[key])
            np.testing.assert_array_equal(gpu.read(got[key]), wanted[key], strict=True)


def test_samples_and_the_results_of_user_functions_arrive_too(gpu):
    samples = [(np.full(3, i, np.float32), f"name {i}") for i in range(10)]
    for options in ({}, {"batch_transform": lambda batch: (batch[0] + 0, batch[1])}):
        with on_gpu(gpu, samples, 4, **options) as loader:
            values, names = zip(*loader, strict=True)
        assert np.concatenate([gpu.read(v) for v in values])[:, 0].tolist() == list(range(10))
        assert names[2] == ["name 8", "name 9"]


def test_each_field_goes_to_its_own_device(gpu):
    dataset = al.datasets.ArrayDataset(np.ones((8, 2), np.float32), np.arange(8))
    options = {"device": ("cuda:0", "cpu"), "backend": (gpu.backend, "numpy")}
    with al.DataLoader(dataset, 8, dtype=("float16", None), **options) as loader:
        ((inputs, labels),) = loader
    np.testing.assert_array_equal(gpu.read(inputs), np.ones((8, 2), np.float16), strict=True)
    assert type(labels) is np.ndarray and labels.tolist() == list(range(8))


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    ("inside", "final"),
    [("float32", None), ("float16", None), ("bfloat16", None), ("float32", "bfloat16")],
)
def test_normalize_gives_the_bits_of_the_cpu(gpu, axis, inside, final):
    images = np.random.default_rng(0).integers(0, 256, (20, 3, 9, 3), np.uint8)
    normalize = al.transforms.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.1], axis=axis, dtype=inside)
    options = {"batch_transform": normalize, "dtype": final}
    with on_gpu(gpu, images, **options) as loader:
        for got, wanted in zip(loader, al.DataLoader(images, SIZE, **options), strict=True):
            assert gpu.read(got).dtype == wanted.dtype
            assert gpu.read(got).tobytes() == wanted.tobytes()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_small_floats_round_trip_or_are_refused_by_name(gpu, dtype):
    values = np.linspace(-3, 3, 64, dtype=np.float32).reshape(8, 8)
    wanted = values.astype(getattr(ml_dtypes, dtype))
    for dataset, options in ((values, {"dtype": dtype}), (wanted, {})):
        with on_gpu(gpu, dataset, **options) as loader:
            if gpu.backend == "cupy" and dtype != "bfloat16":
                with pytest.raises(al.LoaderError, match=f"{dtype}.*torch"):
                    list(loader)
            else:
                (batch,) = loader
                assert gpu.read(batch).dtype == wanted.dtype
                assert gpu.read(batch).tobytes() == wanted.tobytes()


def test_an_integer_that_would_overflow_is_an_error(gpu):
    loader = on_gpu(gpu, np.array([1, 300]), dtype="uint8")
    with loader, pytest.raises(OverflowError, match="300"):
        list(loader)


def test_memory_is_not_reused_under_a_slow_consumer(gpu):
    needs_streams(gpu)
    seen, addresses = seen_by_a_slow_consumer(gpu, on_gpu(gpu, numbered(40), prefetch=2))
    assert seen == each_its_own(40)
    assert len(addresses) < 20


@small_batches
def test_small_batches_are_not_reused_under_a_slow_consumer(gpu, small):
    needs_streams(gpu)
    with gpu.using(gpu.stream()):
        seen, addresses = seen_by_a_slow_consumer(gpu, on_gpu(gpu, numbered(50), **small))
    assert seen == each_its_own(50)
    assert len(addresses) < 40


@small_batches
def test_small_batches_equal_those_on_the_cpu(gpu, small):
    images = np.random.default_rng(0).integers(0, 256, (75, 3, 5, 7), np.uint8)
    dataset = al.datasets.ArrayDataset(images, np.arange(75, dtype=np.int32))
    normalize = al.transforms.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.1])
    options = {"shuffle": True, "batch_transform": normalize}
    with on_gpu(gpu, dataset, **options, **small) as loader:
        for got, wanted in zip(loader, al.DataLoader(dataset, SIZE, **options), strict=True):
            for there, here in zip(got, wanted, strict=True):
                assert gpu.is_on_device(there)
                np.testing.assert_array_equal(gpu.read(there), here, strict=True)


def test_the_stream_current_at_delivery_is_fenced(gpu):
    needs_streams(gpu)
    with gpu.using(gpu.stream()):
        seen, addresses = seen_by_a_slow_consumer(gpu, on_gpu(gpu, numbered(40), prefetch=2))
    assert seen == each_its_own(40)
    assert len(addresses) < 20


def test_a_recorded_stream_is_fenced(gpu):
    needs_streams(gpu)
    side = gpu.stream()

    def read_on_the_side(batch):
        al.record_stream({"nested": [batch], "host": np.ones(2)}, side)
        with gpu.using(side):
            return gpu.read_later(batch)

    loader = on_gpu(gpu, numbered(40), prefetch=2)
    assert seen_by_a_slow_consumer(gpu, loader, read_on_the_side)[0] == each_its_own(40)


def test_kernels_queued_long_after_delivery_are_fenced(gpu):
    needs_streams(gpu)
    held, readings = [], []
    with on_gpu(gpu, numbered(40), prefetch=2) as loader:
        for batch in loader:
            held.append(batch)
            if len(held) > 3:
                readings.append(gpu.read_later(held.pop(0)))
    assert [np.unique(reading()).tolist() for reading in readings] == each_its_own(37)


def test_a_batch_dropped_after_closing_is_fenced(gpu):
    needs_streams(gpu)
    shared = Pooled(DeviceMemory())
    with on_gpu(gpu, numbered(1), device_memory=shared) as loader:
        (batch,) = loader
    address, reading = gpu.address(batch), gpu.read_later(batch)
    del batch
    with on_gpu(gpu, numbered(1) + 7, device_memory=shared) as loader:
        (batch,) = loader
    assert gpu.address(batch) == address
    assert np.unique(reading()).tolist() == [0]


def test_kept_batches_outlive_the_loader(gpu):
    with on_gpu(gpu, numbered(30), prefetch=2) as loader:
        kept = list(loader)
    del loader
    gc.collect()
    with on_gpu(gpu, numbered(30) + 100) as other:
        assert len(list(other)) == 30
    assert [np.unique(gpu.read(batch)).tolist() for batch in kept] == each_its_own(30)


@pytest.mark.parametrize("host", [HostMemory, PinnedMemory, ManagedMemory])
@pytest.mark.parametrize("device", [DeviceMemory, ManagedMemory])
def test_resources_are_used_as_given_and_get_everything_back(gpu, host, device):
    memory, device_memory = Tracked(host()), Tracked(device())
    with on_gpu(gpu, numbered(6), memory=memory, device_memory=device_memory) as loader:
        assert [np.unique(gpu.read(batch)).tolist() for batch in loader] == each_its_own(6)
    for stats in (memory.stats, device_memory.stats):
        assert (stats.allocations, stats.total_bytes) == (6, 6 * BATCH_BYTES)
        assert stats.current_bytes == 0


def test_only_uint8_is_staged_when_normalizing(gpu):
    memory, images = Tracked(PinnedMemory()), np.ones((SIZE, ROWS), np.uint8)
    normalize = al.transforms.Normalize(0, 1)
    with on_gpu(gpu, images, memory=memory, batch_transform=normalize) as loader:
        (batch,) = loader
    assert gpu.read(batch).dtype == np.float32
    assert memory.stats.total_bytes < images.nbytes + 512


@pytest.mark.parametrize("leave", ["break", "raise", "cancel"])
def test_leaving_early_gives_back_memory_and_threads(gpu, leave):
    memory, device_memory = Tracked(PinnedMemory()), Tracked(DeviceMemory())
    before = our_threads()

    async def consume():
        async with on_gpu(gpu, numbered(50), memory=memory, device_memory=device_memory) as loader:
            async for _ in loader:
                if leave == "break":
                    break
                if leave == "raise":
                    raise KeyError(leave)
                asyncio.current_task().cancel()

    async def main():
        (outcome,) = await asyncio.gather(consume(), return_exceptions=True)
        return type(outcome)

    expected = {"break": type(None), "raise": KeyError, "cancel": asyncio.CancelledError}
    assert asyncio.run(main()) is expected[leave]
    gc.collect()
    assert memory.stats.allocations > 0
    assert memory.stats.current_bytes == device_memory.stats.current_bytes == 0
    assert set(our_threads()) <= set(before)


def test_tight_limits_only_lower_the_prefetch(gpu):
    limits = {
        "memory": Limited(PinnedMemory(), BATCH_BYTES),
        "device_memory": Limited(DeviceMemory(), 2 * BATCH_BYTES),
    }
    with on_gpu(gpu, numbered(20), prefetch=8, timeout=30, **limits) as loader:
        assert [np.unique(gpu.read(batch)).tolist() for batch in loader] == each_its_own(20)


def test_keeping_more_than_the_limit_is_an_error(gpu):
    needs_streams(gpu)
    kept, limited = [], Limited(DeviceMemory(), 3 * BATCH_BYTES)
    loader = on_gpu(gpu, numbered(20), device_memory=limited, timeout=30)
    with loader, pytest.raises(al.OutOfMemory, match="keep fewer"):
        kept.extend(loader)
    assert [np.unique(gpu.read(batch)).tolist() for batch in kept] == each_its_own(3)
