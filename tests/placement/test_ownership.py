"""A batch is the user's for as long as they hold it."""

import asyncio
import gc
import threading

import numpy as np
import pytest
import torch

from asyncloader.memory import HostMemory, Pooled, Tracked
from tests.placement.support import as_numpy, consume, identity, load, through

ROWS = 40
IMAGES = np.repeat(np.arange(ROWS, dtype="f4"), 1024).reshape(ROWS, 1024)
LABELS = np.arange(ROWS, dtype="i4")


class OverwritesOnReturn(HostMemory):
    """Spoils what is returned, so that a batch which is given back too early shows it."""

    def deallocate(self, buffer, *, stream=None):
        buffer.owner.fill(0xFF)
        super().deallocate(buffer, stream=stream)


@pytest.mark.parametrize(
    ("backend", "keep"),
    [
        ("numpy", identity),
        ("numpy", lambda x: x.T[5:6].T),
        ("numpy", torch.from_dlpack),
        ("torch", lambda x: x[:, 1:].detach()),
        ("torch", torch.Tensor.numpy),
        ("jax", identity),
        ("jax", np.asarray),
    ],
)
@pytest.mark.parametrize("memory", [None, OverwritesOnReturn()])
def test_what_is_kept_of_a_batch_stays_valid_after_close(path, backend, keep, memory):
    with through(path, (IMAGES, LABELS), 2, backend=backend, memory=memory) as loader:
        kept = [keep(x) for x, _ in loader]
    del loader
    gc.collect(0)
    load(-IMAGES, 2)
    assert np.concatenate([as_numpy(x)[:, 0] for x in kept]).tolist() == LABELS.tolist()


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_keeping_the_labels_does_not_keep_the_images(path, backend, no_collector):
    memory = Tracked(HostMemory())
    with through(path, (IMAGES, LABELS), 2, backend=backend, memory=memory) as loader:
        labels = [batch[1] for batch in loader]
    assert memory.stats.current_bytes == LABELS.nbytes
    del labels
    assert memory.stats.current_bytes == 0
    assert memory.stats.total_bytes == IMAGES.nbytes + LABELS.nbytes


@pytest.mark.parametrize("front", ["plain", "async"])
@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_the_pool_does_not_grow(path, backend, front, no_collector):
    system = Tracked(HostMemory())
    with through(path, (IMAGES,), 1, backend=backend, memory=Pooled(system), prefetch=2) as loader:
        consume(loader, front, lambda batch: float(batch[0].sum()))
    assert system.stats.allocations <= 6


def test_editing_a_batch_leaves_the_dataset(path):
    images = IMAGES.copy()
    with through(path, (images,), 8) as loader:
        for (x,) in loader:
            x[:] = -1
    for x in load(list(images), None):
        x[:] = -1
    assert np.array_equal(images, IMAGES)


class Reuser:
    """Writes each result into the buffers of its last one: a set for each thread."""

    def __init__(self, make=np.zeros):
        self._local = threading.local()
        self._make = make

    def __len__(self):
        return ROWS

    def fill(self, rows):
        if not hasattr(self._local, "out"):
            self._local.out = {"x": self._make(2), "name": [], "any": np.empty(2, object)}
        out = self._local.out
        rows = [int(row["x"] if isinstance(row, dict) else row) for row in rows]
        out["x"][0], out["x"][1] = rows
        out["name"][:] = out["any"][:] = list(map(str, rows))
        return out

    async def fill_async(self, rows):
        rows = list(rows)
        await asyncio.sleep(0)
        return self.fill(rows)


async def dawdle(value):
    for _ in range(5):
        await asyncio.sleep(0)
    return value


def reusing(where, awaited, make):
    reuser = Reuser(make)
    fill = reuser.fill_async if awaited else reuser.fill
    if where == "get_batch":
        kind = type("Rows", (), {"__len__": lambda _: ROWS, "get_batch": staticmethod(fill)})
        return kind(), {}
    return list(range(ROWS)), {where: fill}


def assert_intact(batches):
    assert [x for batch in batches for x in batch["x"].tolist()] == list(range(ROWS))
    for key in ("name", "any"):
        assert [x for batch in batches for x in batch[key]] == list(map(str, range(ROWS)))


@pytest.mark.parametrize("workers", [None, 0, 1, 4])
@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("where", ["get_batch", "collate_fn", "batch_transform"])
@pytest.mark.parametrize("then", ["nothing", "async", "plain", "memory", "torch"])
def test_user_code_may_reuse_its_output(where, awaited, workers, then):
    dataset, options = reusing(where, awaited, torch.zeros if then == "torch" else np.zeros)
    if then == "memory":
        options["memory"] = HostMemory()
    elif then in ("async", "plain"):
        own = [options["batch_transform"]] if where == "batch_transform" else []
        options["batch_transform"] = [*own, dawdle if then == "async" else identity]
    assert_intact(load(dataset, 2, num_workers=workers, prefetch=8, **options))


@pytest.mark.parametrize("workers", [None, 0, 1, 4])
def test_get_batch_may_reuse_its_output_under_an_async_transform(workers):
    dataset, _ = reusing("get_batch", False, lambda size: np.zeros((size, 1)))
    batches = load(dataset, 2, transform=dawdle, num_workers=workers, prefetch=8)
    assert np.concatenate([batch["x"] for batch in batches]).ravel().tolist() == list(range(ROWS))


def test_two_loaders_may_share_a_dataset_that_reuses_its_output():
    out, reached, overwritten = np.zeros(1), threading.Event(), threading.Event()

    class Rows:
        def __len__(self):
            return 2

        def get_batch(self, indices):
            out[:] = indices
            return out

    def wait(batch):
        reached.set()
        assert overwritten.wait(10)
        return batch

    def read_too():
        assert reached.wait(10)
        load(dataset, sampler=[1])
        overwritten.set()

    dataset, other = Rows(), threading.Thread(target=read_too)
    other.start()
    (batch,) = load(dataset, sampler=[0], batch_transform=wait)
    other.join()
    assert batch.tolist() == [0]


@pytest.mark.parametrize("workers", [None, 0, 1, 4])
@pytest.mark.parametrize("awaited", [False, True])
def test_a_stream_of_whole_batches_may_reuse_its_output(awaited, workers):
    def batches():
        reuser = Reuser()
        for row in range(0, ROWS, 2):
            yield reuser.fill([row, row + 1])

    async def async_batches():
        for batch in batches():
            yield batch

    stream = async_batches() if awaited else batches()
    assert_intact(load(stream, None, num_workers=workers, prefetch=8))
