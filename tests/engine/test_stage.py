"""Each stage is a task that owns its queue, its order, its errors and its cancellation."""

import asyncio
import contextlib
import threading

import pytest

import asyncloader as al
from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import STAGES, Step
from asyncloader._engine.plan import plan
from asyncloader._engine.prefetcher import Prefetcher
from asyncloader._util.threads import ThreadPool
from tests.loader import kinds
from tests.loader.support import PATIENCE, Gate, Log, other_tasks, soon


def task_of(stage):
    [task] = [task for task in asyncio.all_tasks() if task.get_name() == f"asyncloader.{stage}"]
    return task


@contextlib.asynccontextmanager
async def running(*steps, prefetch):
    loop, executors = asyncio.get_running_loop(), Executors()
    context = RunContext(Counters(), lambda *_: "", loop, on_callers_loop=True)
    steps = [Step("sampler", lambda job: job.number, "inline", 1), *steps]
    jobs = Prefetcher(plan(steps, 1, fuse=False), context, executors, prefetch=prefetch)
    jobs.start()
    try:
        yield jobs
    finally:
        context.stop()
        await executors.aclose(list)


async def test_a_loop_has_one_task_for_each_stage():
    async with al.DataLoader(range(99), 2) as loader:
        async for _ in loader:
            names = {task.get_name() for task in other_tasks()}
            assert names == {f"asyncloader.{stage}" for stage in STAGES}
            break


async def test_a_blocked_collate_fills_its_queue_and_stops_fetch():
    class Rows(kinds.Indexed):
        thread_safe = True

    reads = Log()
    with Gate([1]) as gate:
        options = {"prefetch": 5, "collate_fn": gate}
        async with al.DataLoader(Rows(99, reads), 1, **options) as loader:
            batches = aiter(loader)
            assert await anext(batches) == [0]
            await soon(lambda: loader.stats().stages["collate"].queue_depth == 4)
            await soon(lambda: len(reads) == 6)
            [fetch, collate] = loader._core.current.jobs.chain.stages[1:3]
            assert collate.queue.reserved == collate.queue.capacity == 5
            assert (len(fetch.queue), sorted(reads)) == (0, list(range(6)))
            gate.opened.set()
            assert [batch async for batch in batches] == [[index] for index in range(1, 99)]
            assert max(stage.peak_queue_depth for stage in loader.stats().stages.values()) <= 5


async def test_jobs_that_finish_backwards_leave_in_order():
    done, finished, collated = [asyncio.Event() for _ in range(5)], Log(), Log()
    done[4].set()

    async def fetch(job):
        if job.number < 4:
            await done[job.number + 1].wait()
            done[job.number].set()
        return finished(job.value)

    steps = (
        Step("fetch", fetch, "async", 4),
        Step("collate", lambda j: collated(j.value), "loop", 1),
    )
    async with running(*steps, prefetch=4) as jobs:
        assert [(await jobs.next()).value for _ in range(4)] == [0, 1, 2, 3]
    assert (finished[:4], collated[:4]) == ([3, 2, 1, 0], [0, 1, 2, 3])


async def test_a_free_worker_takes_the_oldest_job_in_the_queue():
    arrivals, taken = [asyncio.Event() for _ in range(6)], Log()
    gates = [Gate(number) for number in (5, 4)]

    async def fetch(job):
        await (arrivals[job.number] if job.number < 6 else asyncio.Event()).wait()
        return job.value

    def collate(job):
        return gates[1](gates[0](taken(job.value)))

    steps = Step("fetch", fetch, "async", 6), Step("collate", collate, "threads", 2)
    async with running(*steps, prefetch=6) as jobs:
        with gates[0], gates[1]:
            for number in (5, 4):
                arrivals[number].set()
                await soon(gates[5 - number].reached.is_set)
            for count, number in enumerate((3, 1, 2, 0), 1):
                arrivals[number].set()
                await soon(lambda count=count: len(jobs.chain.stages[2].queue) == count)
            gates[0].opened.set()
            await soon(lambda: len(taken) == 6)
    assert taken == [5, 4, 0, 1, 2, 3]


async def test_without_workers_each_function_runs_in_the_task_of_its_stage():
    seen = {}

    def noting(role):
        def note(value):
            seen.setdefault(role, set()).add(asyncio.current_task().get_name())
            return value

        return note

    options = {role: noting(role) for role in ("transform", "collate_fn", "batch_transform")}
    sampler = map(noting("sampler"), range(6))
    dataset = kinds.Indexed(6, noting("read"))
    async with al.DataLoader(dataset, 2, sampler=sampler, num_workers=0, **options) as loader:
        assert len([batch async for batch in loader]) == 3
    stages = {"sampler": "sampler", "read": "fetch", "transform": "fetch"}
    assert seen == {role: {f"asyncloader.{stages.get(role, 'collate')}"} for role in seen}
    assert len(seen) == 5


async def test_async_functions_run_in_children_of_their_own_stages():
    seen = {}

    async def note(role, value):
        seen.setdefault(role, set()).add(asyncio.current_task().get_name())
        return value

    class Rows(kinds.Batched):
        async def get_batch(self, indices):
            return await note("read", indices)

    async def finish(batch):
        return await note("batch_transform", batch)

    async with al.DataLoader(Rows(6), 2, batch_transform=finish) as loader:
        assert len([batch async for batch in loader]) == 3
    assert seen == {
        "read": {"asyncloader.fetch.worker"},
        "batch_transform": {"asyncloader.collate.worker"},
    }


@pytest.mark.parametrize("fails_in", ["fetch", "collate"])
async def test_an_error_cancels_the_coroutines_of_later_jobs_and_spares_the_earlier(fails_in):
    started, cancelled, go_on = Log(), Log(), asyncio.Event()

    async def read(index):
        started(index)
        try:
            await (soon(lambda: len(started) == 4) if index == 1 else go_on.wait())
        except asyncio.CancelledError:
            cancelled(index)
            raise
        return check(index) if fails_in == "fetch" else index

    def check(sample):
        if sample in (1, [1]):
            raise OSError("bad sample")
        return sample

    options = {"collate_fn": check, "num_workers": 2, "prefetch": 4}
    async with al.DataLoader(kinds.Awaiting(4, read), 1, **options) as loader:
        batches = aiter(loader)
        first = asyncio.ensure_future(anext(batches))
        await soon(lambda: sorted(cancelled) == [2, 3])  # before anything is delivered
        go_on.set()
        assert await first == [0]
        with pytest.raises(OSError, match="bad sample"):
            await anext(batches)
    assert sorted(cancelled) == [2, 3]


async def test_an_error_does_not_wait_for_a_later_sample_of_its_batch():
    async def read(index):
        if index == 1:
            raise OSError("bad sample")
        await (asyncio.Event().wait() if index else asyncio.sleep(0))

    async with al.DataLoader(kinds.Awaiting(4, read), 4, timeout=PATIENCE) as loader:
        with pytest.raises(OSError, match="bad sample"):
            await anext(aiter(loader))


@pytest.mark.parametrize("stage", STAGES)
async def test_cancelling_a_stage_ends_the_loop_with_an_error_that_names_it(stage):
    async with al.DataLoader(kinds.AsyncIndexed(99), 2, transform=kinds.same) as loader:
        batches = aiter(loader)
        await anext(batches)
        (task := task_of(stage)).cancel()
        await soon(lambda: not other_tasks())
        assert task.cancelled()
        with pytest.raises(al.LoaderError, match=f"its {stage} stage was cancelled"):
            await anext(batches)
        assert loader.position == (0, 1)
        assert len([batch async for batch in loader]) == 50


@pytest.mark.parametrize("runs_on", ["inline", "loop", "threads", "async"])
async def test_cancelling_a_stage_closes_its_steps_once(runs_on):
    closed = Log()

    async def keep(job):
        return job.value

    async def aclose():
        closed(1)

    calls = (keep, aclose) if runs_on == "async" else (lambda job: job.value, lambda: closed(1))
    async with running(Step("fetch", calls[0], runs_on, 1, close=calls[1]), prefetch=2) as jobs:
        await jobs.next()
        task_of("fetch").cancel()
        await soon(lambda: closed and not other_tasks())
        assert await jobs.next() is None
    assert closed == [1]


def test_a_plain_loop_does_the_work_of_the_tasks_itself():
    threads = Log()
    read = lambda index: (threads(threading.current_thread()), index)[1]  # noqa: E731
    with al.DataLoader(kinds.Indexed(6, read), 2, collate_fn=read, num_workers=0) as loader:
        assert list(loader) == [[0, 1], [2, 3], [4, 5]]
    assert set(threads) == {threading.current_thread()}


def test_running_out_of_threads_is_an_error_and_the_loader_recovers(front, monkeypatch):
    def refuse(pool, call):
        raise RuntimeError("can't start new thread")

    loader = front.loader(kinds.AsyncIndexed(6), 2, transform=kinds.same)
    with monkeypatch.context() as patch:
        patch.setattr(ThreadPool, "post", refuse)
        seen, error = front.until_error(loader, al.LoaderError)
    assert seen == [] and "can't start new thread" in str(error)
    assert front.take(loader) == [[0, 1], [2, 3], [4, 5]]
