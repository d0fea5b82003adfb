"""Who calls the user's code, and how many at once."""

import asyncio
import contextvars
import threading
import time

import anyio
import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import PATIENCE, Gate, Log, chunks, eventually, flat, soon


class Overlap:
    """A user function that notes how many threads were ever inside it at once."""

    def __init__(self):
        self.inside = set()
        self.peak = 0

    def __call__(self, value):
        self.inside.add(threading.get_ident())
        time.sleep(0.0002)  # lets another thread in, if there is one
        self.peak = max(self.peak, len(self.inside))
        self.inside.discard(threading.get_ident())
        return value


def meeting(parties):
    """A function that returns only when `parties` threads are inside it."""
    barrier = threading.Barrier(parties, timeout=PATIENCE)

    def meet(value):
        barrier.wait()
        return value

    return meet


@pytest.mark.parametrize("kind", kinds.PLAIN)
def test_a_dataset_is_called_by_one_thread_at_a_time_across_epochs(front, kind):
    read = Overlap()
    loader = front.loader(kind(12, read), 2)
    for count in (1, 2, 1, None):
        front.take(loader, count)
        front.run(loader.peek())
    assert read.peak == 1


@pytest.mark.parametrize("kind", kinds.PLAIN)
def test_a_read_left_from_the_last_loop_holds_up_the_next(front, kind):
    reads = Log()
    with Gate(2) as gate:
        loader = front.loader(kind(8, lambda i: gate(reads(i))), 2, timeout=0.03)
        first = front.iter(loader)
        wait_for_batch(first)
        assert gate.reached.wait(PATIENCE)
        second = front.iter(loader)
        with pytest.raises(TimeoutError):
            next(second)
        assert reads == [0, 1, 2]
    assert wait_for_batch(second).tolist() == [0, 1]


def wait_for_batch(batches):
    while True:
        try:
            return next(batches)
        except TimeoutError:
            pass


@pytest.mark.parametrize("role", ["transform", "collate_fn", "batch_transform"])
@pytest.mark.parametrize("kind", [kinds.Indexed, kinds.AsyncIndexed])
def test_a_function_is_called_by_one_thread_at_a_time_in_order(sync, kind, role):
    dataset, function, calls = kind(24), Overlap(), Log()
    dataset.thread_safe = True
    sync.take(sync.loader(dataset, 2, **{role: lambda value: function(calls(value))}))
    assert function.peak == 1
    assert (calls if role == "transform" else flat(calls)) == list(range(24))


@pytest.mark.parametrize("kind", kinds.PLAIN)
def test_loaders_that_share_a_dataset_take_turns(sync, kind):
    read = Overlap()
    dataset = kind(24, read)
    list(zip(sync.loader(dataset, 2), sync.loader(dataset, 2), strict=True))
    assert read.peak == 1


@pytest.mark.parametrize("kind", [kinds.Indexed, kinds.Items, kinds.Batched, kinds.Filling])
def test_num_workers_threads_read_at_once(front, kind):
    loader = front.loader(kind(6, meeting(3)), 1, num_workers=3)
    assert flat(front.take(loader)) == list(range(6))


def test_no_more_than_num_workers_threads_read_at_once(sync):
    read = Overlap()
    loader = sync.loader(kinds.Indexed(40, read), 2, num_workers=2, prefetch=8)
    for count in (1, 1, None):
        sync.take(loader, count)
    assert read.peak <= 2


def test_a_thread_safe_dataset_is_read_by_several_threads(front):
    def read(index):
        # Threads may be added only once reads prove slow, so no given pair is sure to meet.
        inside.add(index)
        if len(inside) > 1:
            met.set()
        met.wait(0.01)
        inside.discard(index)
        return index

    inside, met = set(), threading.Event()
    dataset = kinds.Indexed(100, read)
    dataset.thread_safe = True
    assert flat(front.take(front.loader(dataset, 1))) == list(range(100))
    assert met.is_set()


@pytest.mark.parametrize("kind", kinds.PLAIN)
@pytest.mark.parametrize(("num_workers", "on_the_loop"), [(0, True), (None, False), (2, False)])
async def test_user_code_runs_on_the_loop_only_with_no_workers(kind, num_workers, on_the_loop):
    threads = set()

    def note(value):
        threads.add(threading.get_ident())
        return value

    options = {"transform": note, "batch_transform": note, "num_workers": num_workers}
    async with al.DataLoader(kind(6, note), 2, **options) as loader:
        assert [batch.tolist() async for batch in loader] == chunks(range(6), 2)
    here = threading.get_ident()
    assert threads == {here} if on_the_loop else here not in threads


@pytest.mark.parametrize("kind", kinds.ALL)
def test_no_workers_gives_the_same_batches(front, kind):
    loader = front.loader(kind(9), 2, num_workers=0, transform=lambda x: x + 1)
    assert front.take(loader) == chunks(range(1, 10), 2)


@pytest.mark.parametrize("batch_size", [1, 4, 50])
def test_concurrency_is_reached_and_never_passed(front, batch_size):
    inside, peaks, full = set(), [], asyncio.Event()

    async def read(index):
        inside.add(index)
        peaks.append(len(inside))
        if len(inside) == 20:
            full.set()
        await asyncio.wait_for(full.wait(), PATIENCE)
        await asyncio.sleep(0)
        inside.remove(index)
        return index

    loader = front.loader(kinds.Awaiting(100, read), batch_size, concurrency=20)
    assert flat(front.take(loader)) == list(range(100))
    assert max(peaks) == 20


def test_a_slow_sample_does_not_drain_the_window(front):
    later_batch_read = asyncio.Event()

    async def read(index):
        if index == 0:
            await asyncio.wait_for(later_batch_read.wait(), PATIENCE)
        elif index == 11:
            later_batch_read.set()
        return index

    loader = front.loader(kinds.Awaiting(12, read), 4, concurrency=2, prefetch=3)
    assert front.take(loader) == chunks(range(12), 4)


@pytest.mark.parametrize("kind", kinds.ALL)
@pytest.mark.parametrize("background", [False, True])
async def test_prefetch_bounds_the_reads_ahead_of_a_slow_consumer(kind, background):
    reads = Log()
    async with al.DataLoader(kind(100, reads), 2, prefetch=3, background=background) as loader:
        async for index, _ in loader.epoch():
            if index < 3:
                allowed = 2 * (index + 1 + 3)
                await soon(lambda allowed=allowed: len(reads) >= allowed)
                for _ in range(20):
                    await asyncio.sleep(0)
                assert len(reads) == allowed


@pytest.mark.parametrize(
    ("kind", "background"),
    [*((kind, False) for kind in kinds.PLAIN), *((kind, True) for kind in kinds.ALL)],
)
async def test_loading_goes_on_while_a_training_step_blocks_the_loop(kind, background):
    collated = Log()
    options = {"prefetch": 2, "background": background, "batch_transform": collated.hook()}
    async with al.DataLoader(kind(12), 2, **options) as loader:
        async for index, _ in loader.epoch():
            eventually(lambda index=index: len(collated) >= min(index + 3, 6))
    assert len(collated) == 6


async def test_other_tasks_get_a_turn_at_every_batch():
    turns = []
    async with al.DataLoader(al.datasets.ArrayDataset(range(50)), 1) as loader:
        async for index, _ in loader.epoch():
            assert len(turns) == index
            asyncio.get_running_loop().call_soon(turns.append, index)


async def test_slow_reads_leave_the_default_thread_pools_free():
    entered, opened = Log(), threading.Event()
    dataset = kinds.Indexed(64, lambda index: opened.wait(PATIENCE) if entered(index) >= 0 else 0)
    async with al.DataLoader(dataset, 1, num_workers=64, prefetch=64) as loader:
        first = asyncio.ensure_future(anext(aiter(loader)))
        await soon(lambda: len(entered) == 64)
        assert anyio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
        await asyncio.wait_for(asyncio.to_thread(opened.set), PATIENCE / 2)
        assert (await first).tolist() == [True]


async def test_an_async_dataset_sees_the_callers_context_variables():
    request = contextvars.ContextVar("request")
    request.set(7)
    async with al.DataLoader(kinds.AsyncIndexed(2, lambda _: request.get()), 2) as loader:
        assert [batch.tolist() async for batch in loader] == [[7, 7]]


@pytest.mark.parametrize("kind", kinds.ALL)
@pytest.mark.parametrize("background", [False, True])
async def test_nothing_blocks_the_callers_loop(kind, background):
    blockbuster = pytest.importorskip("blockbuster")

    def blocking(value):
        time.sleep(0.0001)
        return value

    dataset = kind(12, blocking) if kind in kinds.PLAIN else kind(12)
    loader = al.DataLoader(
        dataset, 2, transform=blocking, batch_transform=blocking, background=background
    )
    with blockbuster.blockbuster_ctx() as guard:
        # Our locks are held for a few instructions, and Thread.start waits on one of its own.
        guard.functions["threading.Lock.acquire"].can_block_in("threading.py", "start")
        with pytest.raises(blockbuster.BlockingError):
            blocking(0)
        async with loader:
            assert (await loader.peek()).tolist() == [0, 1]
            async for _ in loader:
                break
            assert [batch.tolist() async for batch in loader] == chunks(range(12), 2)
