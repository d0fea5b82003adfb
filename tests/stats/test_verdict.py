"""A bottleneck is planted in each place, and `stats()` must name it and its cure."""

import asyncio
import time

import numpy as np
import pytest

import asyncloader as al
from asyncloader._placement.batch_plan import BatchPlan
from asyncloader._stats import advice as _advice
from asyncloader.datasets._blocks import _cache
from tests.loader import kinds

PAUSE = 0.02


def wait(value):
    time.sleep(PAUSE)
    return value


async def awaits(value):
    return await asyncio.sleep(PAUSE, value)


def compute(value):
    """Pure Python, for a fixed amount of this thread's CPU time."""
    until = time.thread_time() + PAUSE
    while time.thread_time() < until:
        sum(range(2000))
    return value


def safe(function):
    def wrapper(value):
        return function(value)

    wrapper.thread_safe = True
    return wrapper


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.setattr(_advice, "own_cores", lambda: 8)


def verdict(front, dataset=range(12), step=lambda batch: batch, **options):
    loader = front.loader(dataset, **options)
    for batch in front.iter(loader):
        step(batch)
    stats = loader.stats()
    return stats.bottleneck, stats.advice


class SlowSampler:
    def __iter__(self):
        return map(wait, range(12))


@pytest.mark.parametrize(
    ("planted", "stage", "cure"),
    [
        ({"sampler": SlowSampler()}, "sampler", "al.samplers"),
        ({"dataset": kinds.Indexed(12, wait)}, "fetch", "num_workers (now 1), if your code is"),
        ({"transform": wait, "num_workers": 2}, "fetch", "raise num_workers (now 2)"),
        ({"transform": wait, "num_workers": 0}, "fetch", "leave out num_workers=0"),
        ({"transform": awaits, "concurrency": 2}, "fetch", "raise concurrency (now 2)"),
        ({"transform": wait, "num_workers": 8, "prefetch": 1}, "fetch", "raise prefetch (now 1)"),
        ({"collate_fn": wait}, "collate", "raise num_workers (now 1)"),
        ({"batch_transform": wait}, "collate", "raise num_workers (now 1)"),
        ({"step": wait}, "consumer", "keeps up"),
    ],
)
def test_a_planted_bottleneck_is_named_with_its_cure(front, planted, stage, cure):
    bottleneck, advice = verdict(front, **planted)
    assert bottleneck == stage
    assert cure in advice


def test_a_slow_transfer_is_named(front, monkeypatch):
    finish = BatchPlan.finish
    monkeypatch.setattr(BatchPlan, "finish", lambda *arguments: wait(finish(*arguments)))
    assert verdict(front, kinds.Indexed(12))[0] == "transfer"


def test_a_slow_stream_is_told_that_it_has_one_reader(front):
    bottleneck, advice = verdict(front, map(wait, range(12)))
    assert bottleneck == "fetch"
    assert "one reader" in advice


def test_the_fullest_workers_count_and_not_the_longest_work(sync):
    """Eight coroutines spend more time in all than the one thread that they wait for."""

    async def twice(value):
        return await awaits(await awaits(value))

    assert verdict(sync, range(24), transform=twice, concurrency=8, collate_fn=wait)[0] == "collate"


@pytest.mark.parametrize(
    "options",
    [
        {"transform": compute},
        {"transform": safe(compute)},
        {"transform": compute, "num_workers": 4},
    ],
)
def test_work_under_the_gil_is_sent_to_processes(sync, options, monkeypatch):
    loader, began = sync.loader(range(24), **options), time.perf_counter()
    sync.take(loader)
    # A busy machine grants only a share of a core, so the threshold is scaled by that share.
    share = 24 * PAUSE / (time.perf_counter() - began)
    monkeypatch.setattr(_advice, "_COMPUTING", _advice._COMPUTING * share)
    stats = loader.stats()
    assert stats.bottleneck == "fetch"
    assert 'executor="process", num_workers=8' in stats.advice


@pytest.mark.parametrize(
    ("own", "in_all", "cure"), [(3.8, 4.0, "raise num_workers (now 4)"), (3.8, 7.5, "RayExecutor")]
)
def test_threads_that_scale_are_not_sent_to_processes(own, in_all, cure):
    assert cure in _advice._for_threads(4, own, in_all, None)


async def test_a_blocking_step_over_async_reads_is_told_of_background():
    async with al.DataLoader(range(12), transform=awaits, concurrency=1, prefetch=1) as loader:
        async for batch in loader:
            wait(batch)
        assert "background=True" in loader.stats().advice


def test_tiny_batches_are_told_to_grow(sync):
    bottleneck, advice = verdict(sync, al.datasets.ArrayDataset(np.arange(5000)))
    assert bottleneck != "consumer"
    assert "raise batch_size" in advice


def test_a_full_shuffle_of_blocks_is_told_to_shuffle_blocks(sync, tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "CACHE_BYTES", 1)
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("x", data=np.ones((4096, 256)), chunks=(256, 256), compression="gzip")
    rows = al.datasets.HDF5Dataset(tmp_path / "rows.h5", "x")
    with pytest.warns(UserWarning, match="blocks"):
        bottleneck, advice = verdict(sync, rows, batch_size=256, shuffle=True)
    assert bottleneck == "fetch"
    assert 'shuffle="blocks"' in advice


@pytest.mark.parametrize(("option", "stage"), [("transform", "fetch"), ("collate_fn", "collate")])
def test_the_stage_is_told_apart_inside_worker_processes(sync, option, stage):
    def pause(value):
        time.sleep(0.02)
        return value

    found = verdict(sync, executor="process", num_workers=1, **{option: pause})
    assert found == (stage, "raise num_workers (now 1)")


def test_a_slow_start_is_not_held_against_the_loader(sync):
    slow_first = kinds.Indexed(12, lambda index: time.sleep(0.3 * (index == 0)) or index)
    assert verdict(sync, slow_first, step=wait)[0] == "consumer"
