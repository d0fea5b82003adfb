"""Worker processes that feed a GPU. `tests/workers/process` also runs these on the simulator."""

import numpy as np

import asyncloader as al
from asyncloader.memory import PinnedMemory, Pooled, Tracked
from tests.placement.cuda.contract import each_its_own, on_gpu, seen_by_a_slow_consumer

MIB = 1 << 20
WORKERS = {"executor": "process", "num_workers": 2}


def large(index):
    """Batch k of four holds only k, and is large enough to have a slab to itself."""
    return np.full(MIB // 16, index // 4, np.int32)


def picture(index):
    pixels = al.rng().integers(0, 256, (3, 300, 300), np.uint8)
    return {"image": pixels, "mask": pixels[0] > 127, "label": index}


def test_workers_give_the_gpu_the_batches_of_threads(streamed):
    normalize = al.transforms.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4], field="image")
    options = {"shuffle": True, "transform": picture, "batch_transform": normalize}
    with (
        on_gpu(streamed, range(30), 4, **WORKERS, **options) as loader,
        al.DataLoader(range(30), 4, **options) as expected,
    ):
        pairs = [pair for _ in range(2) for pair in zip(loader, expected, strict=True)]
    for got, wanted in pairs:
        for key in wanted:
            assert streamed.is_on_device(got[key])
            np.testing.assert_array_equal(streamed.read(got[key]), wanted[key], strict=True)


def test_the_gpu_copies_from_where_a_worker_wrote_before_it_writes_again(streamed, monkeypatch):
    staged, allocate = [], PinnedMemory.allocate

    def noting(self, nbytes, **options):
        staged.append(nbytes)
        return allocate(self, nbytes, **options)

    monkeypatch.setattr(PinnedMemory, "allocate", noting)
    loader = on_gpu(streamed, range(4 * 40), 4, transform=large, **WORKERS)
    assert seen_by_a_slow_consumer(streamed, loader)[0] == each_its_own(40)
    assert sum(staged) < MIB


def test_batches_from_workers_pass_through_memory_of_the_users(streamed):
    memory = Tracked(Pooled(PinnedMemory()))
    with on_gpu(streamed, range(4 * 10), 4, transform=large, memory=memory, **WORKERS) as loader:
        assert [np.unique(streamed.read(batch)).tolist() for batch in loader] == each_its_own(10)
    assert memory.stats.total_bytes >= 10 * MIB


def test_a_field_that_stays_on_the_host_outlives_the_workers(streamed):
    options = {"device": ("cuda", "cpu"), "backend": (streamed.backend, "numpy"), **WORKERS}
    with al.DataLoader(range(4 * 10), 4, transform=lambda i: (large(i),) * 2, **options) as loader:
        batches = list(loader)
    assert [np.unique(streamed.read(there)).tolist() for there, _ in batches] == each_its_own(10)
    assert [np.unique(here).tolist() for _, here in batches] == each_its_own(10)
