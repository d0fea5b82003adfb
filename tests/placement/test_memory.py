"""How a loader uses `memory=`."""

import gc
import threading

import numpy as np
import pytest

import asyncloader as al
from asyncloader.memory import Buffer, HostMemory, Limited, Pooled, Tracked
from tests.placement.support import consume, load, through

ROWS, ROW_BYTES = 24, 4096
DATA = np.repeat(np.arange(ROWS, dtype="f4"), 1024).reshape(ROWS, 1024)
FLOWS = [{}, {"in_order": False, "num_workers": 3}, {"num_workers": 0}, {"background": True}]


class ListedMemory(HostMemory):
    """Lists what is in use, and so is false when nothing is."""

    def __len__(self):
        return len(self._live)

    def holds(self, array):
        return any(0 <= array.ctypes.data - b.ptr < b.nbytes for b in self._live.copy())


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_batches_lie_in_the_resource_with_no_pool_between(path, dtype):
    listed = ListedMemory()
    with through(path, (DATA, DATA[:, 0]), 2, memory=listed, dtype=dtype) as loader:
        assert loader.options.memory is listed
        batches = list(loader)
        assert all(listed.holds(x) and x.ctypes.data % 256 == 0 for b in batches for x in b)
    del batches
    assert not listed


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("front", ["plain", "async"])
def test_a_budget_of_two_batches_is_enough(path, front, flow):
    memory, seen = Limited(HostMemory(), 4 * ROW_BYTES + 16), []
    with through(path, (DATA, DATA[:, 0]), 2, memory=memory, prefetch=6, **flow) as loader:
        consume(loader, front, lambda batch: seen.extend(batch[0][:, -1].tolist()))
    assert (seen if flow.get("in_order", True) else sorted(seen)) == list(range(ROWS))


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("front", ["plain", "async"])
@pytest.mark.parametrize("fitting", [0, 3])
def test_keeping_every_batch_ends_in_out_of_memory(path, front, flow, fitting):
    tracked, kept = Tracked(HostMemory()), []
    memory = Limited(tracked, (2 * fitting + 1) * ROW_BYTES)
    with through(path, (DATA,), 2, memory=memory, prefetch=6, **flow) as loader:
        with pytest.raises(al.OutOfMemory, match="Raise max_bytes"):
            consume(loader, front, kept.append)
        assert len(kept) == fitting
        kept.clear()
        if fitting and path != "stream":
            rows = []
            consume(loader, front, lambda batch: rows.append(len(batch[0])))
            assert sum(rows) == ROWS


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("pooled", [False, True])
def test_ragged_batches_share_a_budget(flow, pooled):
    lengths, seen = np.random.default_rng(0).integers(1, 1000, ROWS).tolist(), []
    memory = Limited(HostMemory(), 2 * 2 * 1125 * 8)
    with al.DataLoader(
        [np.ones(length) for length in lengths],
        2,
        collate_fn=al.collate.Pad(),
        memory=Pooled(memory) if pooled else memory,
        prefetch=6,
        timeout=20,
        **flow,
    ) as loader:
        consume(loader, "plain", lambda batch: seen.extend(batch.sum(1).tolist()))
    assert sorted(seen) == sorted(lengths)


def test_dropped_jax_batches_return_without_a_full_collection(no_collector):
    full = []

    def note(phase, info):
        full.extend([phase] * (info["generation"] == 2))

    memory = Limited(HostMemory(), 2 * ROW_BYTES)
    gc.callbacks.append(note)
    try:
        loader = al.DataLoader(DATA, backend="jax", memory=memory, num_workers=0)
        assert [np.asarray(batch)[0, 0] for batch in loader] == list(range(ROWS))
    finally:
        gc.callbacks.remove(note)
    assert not full


def test_a_batch_in_a_dead_cycle_is_collected_before_giving_up(no_collector):
    seen = []
    for batch in al.DataLoader(DATA[:4], memory=Limited(HostMemory(), 2 * ROW_BYTES)):
        cycle = [batch]
        cycle.append(cycle)
        seen.append(batch[0, 0])
    assert seen == [0, 1, 2, 3]


def test_a_new_loop_waits_for_the_memory_of_the_loop_that_was_left():
    reading, refused = threading.Event(), threading.Semaphore(0)

    class Slow:
        thread_safe = True
        schema = np.empty(1024, "f4")

        def __len__(self):
            return 2

        def read_into(self, indices, out):
            if indices[0] == 1 and not reading.is_set():
                reading.set()
                # Longer than a loop needs to give up, and shorter than it must wait.
                threading.Event().wait(0.6 if refused.acquire(timeout=10) else 0)
            out[:] = indices[0]

    class Watched(Limited):
        def allocate(self, nbytes, **options):
            try:
                return super().allocate(nbytes, **options)
            except al.OutOfMemory:
                refused.release()
                raise

    with al.DataLoader(Slow(), memory=Watched(HostMemory(), 2 * ROW_BYTES)) as loader:
        batches = iter(loader)
        held = next(batches)
        assert reading.wait(10)
        assert next(iter(loader))[0, 0] == held[0, 0] == 0


class Locked(HostMemory):
    """Has a lock that is not re-entrant, and starts a collection while it holds it."""

    def __init__(self):
        super().__init__()
        self._lock = threading.Lock()

    def _locked(self, call, *args, **options):
        assert self._lock.acquire(timeout=5), "deadlock"
        try:
            gc.collect(0)
            return call(*args, **options)
        finally:
            self._lock.release()

    def allocate(self, nbytes, **options):
        return self._locked(super().allocate, nbytes, **options)

    def deallocate(self, buffer, **options):
        self._locked(super().deallocate, buffer, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_collection_does_not_reenter_a_resource(workers, no_collector):
    memory = Tracked(Locked())

    def drop_in_a_cycle(batch):
        cycle = [batch]
        cycle.append(cycle)

    with al.DataLoader(DATA, memory=memory, num_workers=workers) as loader:
        batches = iter(loader)
        for _ in range(ROWS):
            drop_in_a_cycle(next(batches))
    assert memory.stats.deallocations > 0
    gc.collect()
    assert memory.stats.current_bytes == 0


@pytest.mark.parametrize(("shift", "short"), [(8, 0), (0, 1)])
def test_a_resource_that_breaks_its_contract_is_named(shift, short):
    class Sloppy(HostMemory):
        def allocate(self, nbytes, **options):
            buffer = super().allocate(nbytes + shift, **options)
            return Buffer(buffer.ptr + shift, nbytes - short, buffer)

        def deallocate(self, buffer, **options):
            super().deallocate(buffer.owner, **options)

    with pytest.raises(al.LoaderError, match=r"Sloppy\(\) was asked for 4096 bytes"):
        load(DATA, memory=Sloppy())
