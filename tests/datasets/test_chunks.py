import asyncio
import itertools
import json
import threading
from pathlib import Path

import numpy as np
import pytest

import asyncloader as al
from asyncloader._order.state_packing import unpack
from asyncloader.datasets import ArrayDataset, ChunkDataset
from tests.loader.support import (
    PATIENCE,
    Gate,
    Log,
    chunks,
    draw,
    eventually,
    failing,
    flat,
    notes,
    other_tasks,
    our_threads,
    saved,
    soon,
    with_draw,
)

SIZES = (4, 0, 7, 1, 5, 3, 0)


class Reader:
    """Chunks of these sizes that hold 0, 1, 2 and so on. `hook` sees each chunk's number."""

    def __init__(self, sizes=SIZES, hook=int):
        self.bounds = [0, *itertools.accumulate(sizes)]
        self.hook = hook

    def __len__(self):
        return len(self.bounds) - 1

    def read_chunk(self, i):
        self.hook(i)
        return list(range(self.bounds[i], self.bounds[i + 1]))


class AsyncReader(Reader):
    async def read_chunk(self, i):
        for _ in range(len(self) - i):  # later chunks are ready first
            await asyncio.sleep(0)
        return super().read_chunk(i)


either = pytest.mark.parametrize("kind", [Reader, AsyncReader])


@either
def test_batches_run_across_chunks_and_the_last_one_ends_the_epoch(front, kind):
    loader = front.loader(ChunkDataset(kind()), 5)
    for epoch in (1, 2):
        assert front.take(loader, 4) == chunks(range(20), 5)
        assert loader.position == (epoch, 0)


@either
def test_preloaders_cache_and_workers_never_change_the_batches(sync, kind):
    def epoch(kind, workers=None, **options):
        dataset = ChunkDataset(kind(), window=3, **options)
        return sync.take(
            sync.loader(dataset, 3, shuffle=True, transform=with_draw, num_workers=workers)
        )

    expected = epoch(Reader)
    assert epoch(kind, preloaders=4) == epoch(kind, cache_chunks=1) == expected
    assert epoch(kind, 0) == epoch(kind, 3) == expected


def test_chunks_that_finish_in_reverse_come_in_order(sync):
    read = [threading.Event() for _ in range(4)]

    def after_the_next(i):
        assert i == 3 or read[i + 1].wait(PATIENCE)
        read[i].set()

    dataset = ChunkDataset(Reader([2] * 4, after_the_next), preloaders=4)
    assert flat(sync.take(sync.loader(dataset, 3))) == list(range(8))


def test_shuffling_mixes_within_a_window_and_changes_with_seed_and_epoch(sync):
    dataset = ChunkDataset(Reader([10] * 12), window=3)
    loader = sync.loader(dataset, 30, shuffle=True)
    first, second = sync.take(loader), sync.take(loader)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(120))
    owners = [[sample // 10 for sample in window] for window in first]
    assert all(len(set(owner)) == 3 and len(set(owner[:10])) > 1 for owner in owners)
    assert [sorted(set(owner)) for owner in owners] != chunks(range(12), 3)
    assert len({tuple(sample % 10 for sample in window) for window in first}) == 4
    assert second != first != sync.take(sync.loader(dataset, 30, shuffle=True, seed=1))


@either
def test_preprocess_gets_the_shuffled_window_and_may_change_its_size(front, kind):
    def evens_sorted(samples):
        return sorted(sample for sample in samples if sample % 2 == 0)

    dataset = ChunkDataset(kind([4] * 6), window=2, preprocess=evens_sorted)
    batches = front.take(front.loader(dataset, 4, shuffle=True))
    assert all(batch == sorted(batch) for batch in batches)
    assert sorted(flat(batches)) == list(range(0, 24, 2)) != flat(batches)


def test_reading_ahead_fills_the_cache_and_stops_there(sync):
    log = Log()
    loader = sync.loader(ChunkDataset(Reader([100] * 50, log), window=2, cache_chunks=3), 1)
    batches = iter(loader)
    next(batches)
    eventually(lambda: len(log) >= 5)
    assert len(list(itertools.islice(batches, 150))) == 150
    loader.close()
    assert log == [0, 1, 2, 3, 4]


def test_a_plain_reader_is_called_by_one_thread_at_a_time_also_by_two_loaders(sync):
    busy = threading.Lock()

    def alone(_):
        assert busy.acquire(blocking=False)
        threading.Event().wait(0.001)  # gives another thread the chance to collide
        busy.release()

    dataset = ChunkDataset(Reader([1] * 30, alone))
    pairs = zip(sync.loader(dataset, num_workers=4), sync.loader(dataset), strict=True)
    assert len(list(pairs)) == 30


def test_a_thread_safe_reader_is_called_by_several_threads(sync):
    together = threading.Barrier(4, timeout=PATIENCE)
    reader = Reader([1] * 4, lambda _: together.wait())
    reader.thread_safe = True
    assert sync.take(sync.loader(ChunkDataset(reader), 4)) == [[0, 1, 2, 3]]


@either
def test_closing_in_the_middle_leaves_no_thread_or_task(front, kind):
    before = our_threads()
    loader = front.loader(ChunkDataset(kind([50] * 50), preloaders=3), 2)
    batches = front.iter(loader)
    next(batches)
    front.close(loader)
    assert our_threads() <= before


async def test_closing_cancels_async_reads_which_never_exceed_the_preloaders():
    begun = []

    class Stuck(Reader):
        async def read_chunk(self, i):
            begun.append(i)
            await asyncio.Event().wait()

    async with al.DataLoader(ChunkDataset(Stuck(), preloaders=2), timeout=0.05) as loader:
        batches = aiter(loader)
        with pytest.raises(TimeoutError):
            await anext(batches)
        await soon(lambda: len(begun) >= 2)
        with pytest.raises(TimeoutError, match="reading chunk 0"):
            await anext(batches)
        assert begun == [0, 1]
    assert not other_tasks()


@either
@pytest.mark.parametrize("shuffle", [False, True])
def test_resume_is_exact_from_every_batch(sync, kind, shuffle):
    def make():
        dataset = ChunkDataset(kind(), window=2, preprocess=lambda w: [(s, draw()) for s in w])
        return sync.loader(dataset, 2, shuffle=shuffle, transform=lambda s: (*s, draw()))

    loader = make()
    whole, following = sync.take(loader), sync.take(loader)
    for count in range(1, len(whole) + 1):
        loader, resumed = make(), make()
        sync.take(loader, count)
        resumed.load_state_dict(saved(loader))
        assert sync.take(resumed) == (whole[count:] or following)


@pytest.mark.parametrize(("batches", "chunks_read"), [(5, [2, 3, 4]), (6, [3, 4])])
def test_resume_reads_no_chunk_that_lies_behind(sync, batches, chunks_read):
    loader = sync.loader(ChunkDataset(Reader([4] * 5)), 2)
    sync.take(loader, batches)
    log = Log()
    resumed = sync.loader(ChunkDataset(Reader([4] * 5, log)), 3)
    resumed.load_state_dict(saved(loader))
    assert flat(sync.take(resumed)) == list(range(2 * batches, 20))
    assert log == chunks_read


def test_resume_is_exact_after_batches_overtook_a_slow_one(sync):
    def make(transform):
        dataset = ChunkDataset(Reader(), window=2)
        return sync.loader(dataset, 3, transform=transform, num_workers=2, in_order=False)

    with Gate(4) as gate:
        loader = make(gate)
        seen = sync.take(loader, 3)
    resumed = make(None)
    resumed.load_state_dict(saved(loader))
    assert [3, 4, 5] not in seen and sorted(flat(seen + sync.take(resumed))) == list(range(20))


def test_a_saved_state_of_version_1_still_gives_the_same_samples(sync):
    stored = json.loads(Path(__file__).with_name("chunk_state_v1.json").read_text())
    loader = sync.loader(ChunkDataset(Reader(), window=3), 3, shuffle=True, seed=7)
    loader.load_state_dict(stored["state"])
    assert sync.take(loader) == stored["rest"]


def test_a_state_for_other_chunks_is_refused(sync):
    loader = sync.loader(ChunkDataset(Reader([4, 4])), 3)
    sync.take(loader, 1)
    state = unpack(saved(loader))
    for dataset, text in (
        (ChunkDataset(Reader([4, 4, 4])), "chunks is 2 there and 3 here"),
        (ChunkDataset(Reader([4, 4]), window=2), "window is 1 there and 2 here"),
    ):
        with pytest.raises(al.LoaderError, match=text):
            sync.loader(dataset, 3).load_state_dict(state)
    for mark in ({}, {"window": 9, "offset": 0, "size": 0}, state["mark"] | {"offset": "3"}):
        with pytest.raises(al.LoaderError, match="damaged"):
            loader.load_state_dict(state | {"mark": mark})
    grown = sync.loader(ChunkDataset(Reader([5, 4])), 3)
    grown.load_state_dict(state)
    _, error = sync.until_error(grown, al.LoaderError)
    assert "4 samples, which now has 5" in str(error) and "chunk 0" in notes(error)


@pytest.mark.parametrize(("uneven", "total"), [("pad", 21), ("drop", 18), ("exact", 20)])
def test_ranks_share_out_the_samples_in_equal_steps(sync, uneven, total):
    dataset = ChunkDataset(Reader(), window=2)
    shards = [al.Shard(rank, 3, uneven) for rank in range(3)]
    parts = [sync.take(sync.loader(dataset, 2, shuffle=True, shard=shard)) for shard in shards]
    samples = flat(flat(parts))
    assert (len(samples), len(set(samples))) == (total, min(total, 20))
    assert [len(part) for part in parts] == {21: [4] * 3, 18: [3] * 3, 20: [4, 4, 3]}[total]


def test_one_ranks_state_serves_another_world_size(sync):
    dataset = ChunkDataset(Reader(), window=2)
    whole = flat(sync.take(sync.loader(dataset, 4, shuffle=True)))
    rank = sync.loader(dataset, 2, shuffle=True, shard=al.Shard(1, 3))
    sync.take(rank, 2)
    alone = sync.loader(dataset, 5, shuffle=True)
    alone.load_state_dict(saved(rank))
    assert flat(sync.take(alone)) == whole[12:]


@either
def test_an_error_names_its_chunk_after_the_earlier_batches_and_can_be_retried(front, kind):
    loader = front.loader(ChunkDataset(kind([4] * 4, failing(2, KeyError, times=1))), 4)
    seen, error = front.until_error(loader, KeyError)
    assert seen == chunks(range(8), 4) and "reading chunk 2" in notes(error)
    loader.load_state_dict(saved(loader))
    assert front.take(loader) == chunks(range(8, 16), 4)


@either
@pytest.mark.parametrize("stop", [StopIteration, StopAsyncIteration])
def test_a_readers_stop_iteration_is_not_the_end_of_the_data(sync, kind, stop):
    loader = sync.loader(ChunkDataset(kind(hook=failing(2, stop))), 4)
    assert "chunk 2" in notes(sync.until_error(loader, RuntimeError)[1])


@either
def test_an_error_in_preprocess_names_the_windows_chunks(sync, kind):
    loader = sync.loader(ChunkDataset(kind(), window=2, preprocess=lambda window: window.sort()))
    _, error = sync.until_error(loader, al.LoaderError)
    assert "preprocess must return a list" in str(error) and "chunks 0, 1" in notes(error)


def test_a_timeout_names_the_chunk_that_is_stuck(sync):
    with Gate(0) as gate:
        batches = iter(sync.loader(ChunkDataset(Reader(hook=gate)), 4, timeout=0.05))
        sync.until_error(batches, TimeoutError)
        assert gate.reached.wait(PATIENCE)
        assert "reading chunk 0" in str(sync.until_error(batches, TimeoutError)[1])


def returning(make):
    reader = Reader([0])
    reader.read_chunk = lambda _: make()
    return ChunkDataset(reader)


def test_a_chunk_is_any_iterable_of_samples(sync):
    for make in (lambda: np.arange(3), lambda: range(3), lambda: (i for i in range(3))):
        assert sync.take(sync.loader(returning(make), 3)) == [[0, 1, 2]]
    columns = returning(lambda: ArrayDataset(np.arange(2), np.ones(2)))
    assert sync.take(sync.loader(columns, 2)) == [([0, 1], [1, 1])]


@pytest.mark.parametrize("chunk", [None, 3, "ab", {"x": [1]}, (np.ones(3), np.ones(3)), {1, 2}])
def test_a_chunk_that_is_no_list_of_samples_is_refused(sync, chunk):
    _, error = sync.until_error(sync.loader(returning(lambda: chunk)), al.LoaderError)
    assert "read_chunk must return a list" in str(error) and "chunk 0" in notes(error)


@either
def test_peek_takes_nothing_from_the_loop(front, kind):
    loader = front.loader(ChunkDataset(kind()), 3)
    assert front.run(loader.peek(7)).tolist() == list(range(7))
    assert flat(front.take(loader)) == list(range(20))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: ChunkDataset([1]), "has no read_chunk"),
        (lambda: ChunkDataset(Reader), "instance"),
        (lambda: ChunkDataset(Reader(), preprocess=asyncio.sleep), "plain function"),
        (lambda: ChunkDataset(Reader(), preloaders=3, cache_chunks=2), "no room"),
        (lambda: al.DataLoader(ChunkDataset(Reader()), sampler=[0]), "no indices"),
        (lambda: al.DataLoader(Reader()), "ChunkDataset"),
        (lambda: len(al.DataLoader(ChunkDataset(Reader()))), "no length"),
    ],
)
def test_what_cannot_work_is_refused_at_once(make, text):
    with pytest.raises(al.LoaderError, match=text):
        make()
