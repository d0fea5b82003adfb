"""Starting, closing, and what is left afterwards."""

import asyncio
import contextlib
import contextvars
import gc
import weakref

import anyio
import numpy as np
import pytest
from blockbuster import blockbuster_ctx

import asyncloader as al
from asyncloader._engine import executors
from asyncloader.errors import UsageError
from tests.batcher.support import Model, busy, counts, double, outcomes, submit
from tests.loader.support import eventually, other_tasks, our_threads, soon


def test_a_batcher_made_without_a_loop_serves_one_after_another(run):
    before = our_threads()
    batcher = al.Batcher(double)
    assert our_threads() <= before

    async def lifespan():
        async with batcher:
            return await batcher(3)

    assert [run(batcher(1)), run(batcher(2)), run(lifespan()), run(lifespan())] == [2, 4, 6, 6]
    with pytest.raises(UsageError, match="closed"):
        run(batcher(1))
    assert counts(batcher) == {"answered": 4}


def test_a_loop_that_ends_with_waiters_leaves_the_batcher_usable(run):
    batcher = al.Batcher(model := Model())

    async def leave():
        model.gate.clear()
        await submit(batcher, 1)
        await soon(lambda: model.batches)
        await submit(batcher, 2)

    run(leave())
    model.gate.set()
    assert run(batcher(3)) == 6
    run(batcher.aclose())
    assert counts(batcher) == {"answered": 1, "cancelled": 2}


async def test_a_second_running_loop_is_refused():
    async with al.Batcher(double) as batcher:
        with pytest.raises(UsageError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, batcher(1))
        assert await batcher(2) == 4


async def test_closing_from_several_tasks_answers_those_who_wait_for_company():
    batcher = al.Batcher(double, max_delay=3600, max_batch_size=2)
    calls = [await submit(batcher, n) for n in range(3)]
    assert await outcomes([batcher.aclose(), batcher.aclose()]) == [None, None]
    await batcher.aclose()
    assert [call.result() for call in calls] == [0, 2, 4]
    assert not other_tasks()


async def test_closing_fails_those_whom_a_stuck_model_cannot_answer(monkeypatch):
    monkeypatch.setattr(executors, "GRACE", 0.05)
    batcher = al.Batcher(model := Model())
    async with busy(batcher, model) as running:
        queued = await submit(batcher, 1)
        with pytest.warns(RuntimeWarning, match="in the model"):
            await batcher.aclose(timeout=0.01)
        assert list(map(type, await outcomes([running, queued]))) == [UsageError] * 2
    assert counts(batcher) == {"failed": 2}


async def test_a_cancelled_close_still_ends_everything():
    entered = asyncio.Event()

    async def model(batch):
        entered.set()
        await asyncio.Future()

    call = await submit(batcher := al.Batcher(model), 1)
    await entered.wait()
    closing = asyncio.create_task(batcher.aclose())
    await asyncio.sleep(0)
    closing.cancel()
    assert list(map(type, await outcomes([call, closing]))) == [
        UsageError,
        asyncio.CancelledError,
    ]
    assert not other_tasks()


async def test_closing_in_a_cancelled_scope_answers_the_waiters():
    with anyio.CancelScope() as scope:
        async with al.Batcher(double, max_delay=3600) as batcher:
            call = await submit(batcher, 1)
            scope.cancel()
    assert await call == 2


async def test_a_close_that_is_overtaken_leaves_the_new_life_alone():
    call = await submit(batcher := al.Batcher(double, max_delay=3600, max_batch_size=2), 1)
    closing = asyncio.create_task(batcher.aclose())
    await asyncio.sleep(0)
    async with batcher:
        waiting = await submit(batcher, 2)
        await closing
        assert call.done()
        assert (await outcomes([call, waiting, batcher(3)]))[1:] == [4, 6]


async def test_the_first_callers_context_does_not_reach_the_model():
    user = contextvars.ContextVar("user", default="nobody")

    async def model(batch):
        return [user.get()]

    async with contextlib.aclosing(al.Batcher(model)) as batcher:
        user.set("first")
        assert await batcher(1) == "nobody"


async def test_a_dropped_batcher_ends_its_tasks_and_threads(no_collector):
    before = our_threads()
    assert await al.Batcher(double)(1, timeout=3600) == 2
    await soon(lambda: not other_tasks() and our_threads() <= before)


def test_an_owner_whose_method_is_the_model_can_be_collected(run):
    class Service:
        def __init__(self):
            self.batcher = al.Batcher(self.model)

        def model(self, batch):
            return batch

    service = Service()
    assert run(service.batcher(1)) == 1
    reference = weakref.ref(service)
    del service
    eventually(lambda: gc.collect() >= 0 and reference() is None)


def test_no_outcome_keeps_its_sample_until_a_collection(run, no_collector):
    references = []

    async def call(batcher, value, **options):
        references.append(weakref.ref(sample := np.full(2, value)))
        with contextlib.suppress(Exception, asyncio.CancelledError):
            await batcher(sample, **options)

    async def main():
        model = Model(lambda batch: [1 // int(row.max()) for row in np.atleast_2d(batch)])
        async with al.Batcher(model, max_queue=4) as batcher:
            async with busy(batcher, model):
                cases = [(0, None), (1, 3600), (1, 0.001), (1, 3600), (1, None)]
                calls = [asyncio.create_task(call(batcher, v, timeout=t)) for v, t in cases]
                await asyncio.sleep(0)
                calls[3].cancel()
                await calls[2]
            await outcomes(calls)
            await soon(lambda: not any(reference() is not None for reference in references))
        return counts(batcher)

    assert run(main()) == {"answered": 2, "failed": 1, "rejected": 1, "expired": 1, "cancelled": 1}


async def test_serving_makes_no_blocking_call_on_the_loop():
    async with al.Batcher(double) as batcher:
        await batcher(0)  # starts the thread
        with blockbuster_ctx():
            assert await outcomes(map(batcher, range(3))) == [0, 2, 4]
