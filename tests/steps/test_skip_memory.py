"""A skipped sample's error must not keep its batch until the next garbage collection."""

import gc
import weakref

import numpy as np
import pytest

import asyncloader as al

LENGTH, BATCH = 400, 4
_alive = weakref.WeakValueDictionary()  # each process has its own


@pytest.fixture(autouse=True)
def _collect_again():
    yield
    gc.enable()
    gc.collect()


def load(index):
    """The sample, and how many others are still in memory."""
    gc.disable()
    _alive[index] = row = np.zeros(8)
    if index % 7 == 3:
        try:
            raise KeyError(index)
        except KeyError as cause:
            error = ExceptionGroup("bad", [cause]) if index % 2 else ValueError("bad")
            raise error from cause
    return row, len(_alive)


class Sized:
    def __len__(self):
        return LENGTH


class Indexed(Sized):
    def __getitem__(self, index):
        return load(index)


class Awaited(Sized):
    async def __getitem__(self, index):
        return load(index)


class Batched(Sized):
    def get_batch(self, indices):
        samples = [load(index) for index in indices.tolist()]
        return tuple(map(np.array, zip(*samples, strict=True)))


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("kind", [Indexed, Awaited, Batched])
def test_the_samples_around_a_bad_one_are_freed_at_once(kind, executor, replace):
    options = {"executor": executor, "num_workers": 1, "prefetch": 2}
    with al.DataLoader(kind(), BATCH, on_error=al.Skip(replace=replace), **options) as loader:
        most = max(alive.max() for _, alive in loader)
        assert len(loader.stats().skipped) >= LENGTH // 7
    assert most <= 5 * BATCH


def test_batches_from_workers_are_freed_at_once():
    gc.disable()
    options = {"executor": "process", "num_workers": 1, "on_error": al.Skip()}
    with al.DataLoader(Indexed(), BATCH, **options) as loader:
        before = sum(type(each) is ValueError for each in gc.get_objects())
        assert sum(len(rows) for rows, _ in loader) == LENGTH - LENGTH // 7
        assert sum(type(each) is ValueError for each in gc.get_objects()) <= before + 1


def test_a_pipeline_frees_its_bad_items_at_once():
    pipeline = al.Pipeline(range(LENGTH)).map(load, on_error=al.Skip())
    with pipeline:
        assert max(alive for _, alive in pipeline) <= 5 * BATCH
