"""What a loader holds, and when it lets go."""

import asyncio
import gc
import os
import threading
import weakref

import anyio
import numpy as np
import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import (
    PATIENCE,
    Front,
    Gate,
    Log,
    chunks,
    eventually,
    failing,
    other_tasks,
    our_threads,
    plain,
    soon,
)

both_hosts = pytest.mark.parametrize("background", [False, True])


def descriptors():
    return pytest.importorskip("psutil").Process().num_fds()


@pytest.mark.parametrize("kind", kinds.ALL)
@both_hosts
async def test_the_constructor_starts_nothing(kind, background):
    reads, before = Log(), (threading.enumerate(), descriptors())
    loader = al.DataLoader(kind(9, reads), 2, num_workers=2, background=background)
    repr(loader), loader.stats(), loader.position
    assert (threading.enumerate(), descriptors()) == before
    assert not reads
    assert not other_tasks()


@pytest.mark.parametrize("kind", kinds.ALL)
def test_kept_batches_are_never_overwritten_and_outlive_the_loader(front, kind):
    loader = front.loader(kind(40), 2, prefetch=1)
    views = [batch[1:] for _ in range(2) for batch in front.iter(loader)]
    front.close(loader)
    assert plain(views) == [[index] for index in range(1, 40, 2)] * 2


@pytest.mark.parametrize("kind", kinds.ALL)
@pytest.mark.usefixtures("no_collector")
def test_the_loader_keeps_no_batch_that_it_delivered(front, kind):
    class Batch:
        pass

    batches = front.iter(front.loader(kind(9), 2, batch_transform=lambda _: Batch()))
    for _ in range(5):
        delivered = weakref.ref(next(batches))
        eventually(lambda delivered=delivered: delivered() is None)


@pytest.mark.parametrize("kind", kinds.ALL)
@both_hosts
async def test_async_with_ends_every_task_and_thread(kind, background):
    before = our_threads(), descriptors()
    async with al.DataLoader(kind(99), 2, transform=kinds.same, background=background) as loader:
        batches = aiter(loader)
        await anext(batches)
        assert our_threads() > before[0]
    assert (our_threads(), descriptors()) == before
    assert not other_tasks()
    with pytest.raises(al.LoaderError, match="close"):
        await anext(batches)


@pytest.mark.parametrize("kind", kinds.ALL)
def test_with_ends_every_thread(kind):
    before = our_threads(), descriptors()
    with al.DataLoader(kind(99), 2, transform=kinds.same) as loader:
        batches = iter(loader)
        next(batches)
        assert our_threads() > before[0]
    assert (our_threads(), descriptors()) == before


@pytest.mark.parametrize("kind", kinds.ALL)
def test_closing_twice_is_safe_and_a_closed_loader_can_be_used_again(front, kind):
    loader = front.loader(kind(5), 2)
    front.close(loader)
    assert front.take(loader, 1) == [[0, 1]]
    front.close(loader)
    front.close(loader)
    assert loader.position == (0, 1)
    assert front.take(loader) == chunks(range(5), 2)


def test_closing_closes_our_files(front, tmp_path):
    process = pytest.importorskip("psutil").Process()
    path = tmp_path / "rows.npy"
    np.save(path, np.arange(50))
    loader = front.loader(al.datasets.NpyDataset(path), 2)
    assert front.take(loader, 1) == [[0, 1]]
    front.close(loader)
    assert os.fspath(path) not in [file.path for file in process.open_files()]


@pytest.mark.parametrize("kind", kinds.ALL)
@pytest.mark.parametrize("leave", ["break", "raise", "cancel"])
@pytest.mark.usefixtures("no_collector")
async def test_leaving_a_bare_loop_stops_the_work(kind, leave):
    async def train():
        async for _ in loader:
            if leave == "break":
                break
            if leave == "raise":
                raise ValueError
            asyncio.current_task().cancel()

    loader = al.DataLoader(kind(10**6), 2)
    # The outcome is kept, and with it a traceback through the loop.
    [outcome] = await asyncio.gather(train(), return_exceptions=True)
    await soon(lambda: not other_tasks())
    assert (outcome is None) == (leave == "break")
    assert loader.position == (0, 1)


@pytest.mark.parametrize("kind", kinds.ALL)
@pytest.mark.usefixtures("no_collector")
async def test_a_kept_error_keeps_no_work_running(kind):
    loader = al.DataLoader(kind(99, failing(3, ValueError)), 2)
    batches = aiter(loader)
    await anext(batches)
    with pytest.raises(ValueError, match="bad sample"):
        await anext(batches)
    await soon(lambda: not other_tasks())
    await loader.aclose()


@pytest.mark.parametrize("kind", kinds.ALL)
@both_hosts
@pytest.mark.usefixtures("no_collector")
async def test_a_dropped_loader_ends_its_threads_and_frees_its_dataset(kind, background):
    before, dataset = our_threads(), kind(99)
    freed = weakref.ref(dataset)
    async for _ in al.DataLoader(dataset, 2, transform=kinds.same, background=background):
        break
    del dataset
    await soon(lambda: our_threads() == before and not other_tasks())
    await soon(lambda: freed() is None)


@pytest.mark.parametrize("kind", kinds.ALL)
@both_hosts
async def test_a_wait_outlives_its_iterator_and_loader(kind, background):
    batch = await anext(aiter(al.DataLoader(kind(9), 2, background=background)))
    assert batch.tolist() == [0, 1]
    await soon(lambda: not other_tasks())


@pytest.mark.parametrize("kind", kinds.ALL)
def test_an_iterator_outlives_its_loader(kind):
    assert plain(list(iter(al.DataLoader(kind(9), 2)))) == chunks(range(9), 2)


@pytest.mark.parametrize(
    ("kind", "background"), [(kinds.Indexed, False), (kinds.AsyncStream, True)]
)
async def test_a_thousand_breaks_leave_nothing_behind(kind, background):
    before = our_threads(), descriptors()
    async with al.DataLoader(kind(50), 2, background=background) as loader:
        for _ in range(1000):
            async for _ in loader:
                break
        await soon(lambda: not other_tasks())
        assert len(our_threads() - before[0]) < 5
        assert loader.position == (999, 1)
    assert (our_threads(), descriptors()) == before


async def test_no_scope_stays_open_on_the_consumer():
    async with al.DataLoader(kinds.AsyncIndexed(9), 2, timeout=PATIENCE) as loader:
        batches = aiter(loader)
        with anyio.CancelScope():
            await anext(batches)
        await asyncio.create_task(wait(batches))
        async for _ in batches:
            assert anyio.current_effective_deadline() == float("inf")
            break
        del batches
        await soon(lambda: not other_tasks())
    assert loader.position == (0, 3)


async def wait(batches):
    return await anext(batches)


@both_hosts
async def test_a_cancelled_wait_can_be_tried_again(background):
    async with al.DataLoader(kinds.Indexed(4, gate := Gate(0)), 2, background=background) as loader:
        batches = aiter(loader)
        with gate:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(batches), 0.005)
            with anyio.move_on_after(0.005) as scope:
                await anext(batches)
            assert scope.cancelled_caught
        assert [batch.tolist() async for batch in batches] == [[0, 1], [2, 3]]


@both_hosts
@pytest.mark.parametrize("native", [False, True])
async def test_a_cancelled_task_still_closes_the_loader(background, native):
    async def train():
        with anyio.CancelScope() as scope:
            async with al.DataLoader(kinds.Indexed(99), background=background) as loader:
                async for _ in loader:
                    (asyncio.current_task() if native else scope).cancel()
        return loader.position

    before = our_threads()
    [outcome] = await asyncio.gather(train(), return_exceptions=True)
    assert isinstance(outcome, asyncio.CancelledError) if native else outcome == (0, 1)
    assert our_threads() == before
    assert not other_tasks()


@both_hosts
async def test_closing_fails_a_wait_in_another_task(background):
    reached = threading.Event()

    async def read(_):
        reached.set()
        await asyncio.Event().wait()

    async with al.DataLoader(kinds.Awaiting(4, read), background=background) as loader:
        waiting = asyncio.create_task(wait(aiter(loader)))
        await soon(reached.is_set)
    with pytest.raises(al.LoaderError, match="close"):
        await waiting


def test_closing_lets_cancelled_reads_clean_up(front):
    started, cleaned, four_started = Log(), Log(), asyncio.Event()

    async def read(index):
        started(index)
        if len(started) == 4:
            four_started.set()
        try:
            await (asyncio.Event() if index else four_started).wait()
        finally:
            await asyncio.sleep(0.001)
            cleaned(index)

    loader = front.loader(kinds.Awaiting(9, read), 1, concurrency=4, timeout=PATIENCE)
    batches = front.iter(loader)
    next(batches)
    front.close(loader)
    assert len(started) >= 4
    assert sorted(cleaned) == started


@pytest.mark.parametrize("colour", ["plain", "async"])
@pytest.mark.parametrize("num_workers", [0, None])
def test_leaving_a_stream_runs_its_clean_up(front, colour, num_workers):
    cleaned = Log()

    def generate(self):
        try:
            yield from range(99)
        finally:
            cleaned(1)

    async def agenerate(self):
        try:
            for index in range(99):
                yield index
        finally:
            await asyncio.sleep(0)
            cleaned(1)

    methods = {"__iter__": generate} if colour == "plain" else {"__aiter__": agenerate}
    loader = front.loader(type("Feed", (), methods)(), 2, num_workers=num_workers)
    for _ in range(3):
        assert front.take(loader, 1) == [[0, 1]]
    front.close(loader)
    assert len(cleaned) == 3


@pytest.mark.parametrize("name", ["plain", "async"])
def test_closing_abandons_a_stuck_read_and_says_which(name):
    with Front(name) as front, Gate(3) as gate:
        loader = front.loader(kinds.Indexed(9, gate), 2)
        batches = front.iter(loader)
        next(batches)
        assert gate.reached.wait(PATIENCE)
        del batches
        with pytest.warns(RuntimeWarning, match="abandoned.*sample 3"):
            front.close(loader)


async def test_a_running_read_keeps_its_buffer_when_its_loop_is_dropped():
    class Late(kinds.Filling):
        def read_into(self, indices, out):
            if indices[0] == 2 and not gate.reached.is_set():
                gate(2)
                out[:] = -1
                wrote.set()
            else:
                out[:] = indices

    wrote = threading.Event()
    async with al.DataLoader(Late(40), 2, num_workers=2) as loader:
        with Gate(2) as gate:
            async for _ in loader:
                await soon(gate.reached.is_set)
                break
            kept = [batch async for batch in loader]
        await soon(wrote.is_set)
    assert plain(kept) == chunks(range(40), 2)


@pytest.mark.parametrize("kind", kinds.ALL)
@pytest.mark.usefixtures("no_collector")
def test_an_epochs_working_parts_do_not_wait_for_the_collector(front, kind):
    loader = front.loader(kind(9), 2)
    front.take(loader)
    gc.collect(0)
    for count in [None, 1] * 15:
        front.take(loader, count)
    front.close(loader)
    ours = [o for o in gc.get_objects(0) if type(o).__module__.startswith("asyncloader")]
    assert len(ours) < 50


def test_closing_from_another_thread_never_gives_a_wrong_batch():
    for _ in range(50):
        with al.DataLoader(range(10**6), 2, prefetch=8) as loader:
            closer, seen = threading.Thread(target=loader.close), []
            with pytest.raises(al.LoaderError, match="closed"):
                for batch in loader:
                    seen.append(batch.tolist())
                    if len(seen) == 1:
                        closer.start()
            closer.join()
        assert seen == chunks(range(2 * len(seen)), 2)
