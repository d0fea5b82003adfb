"""A model that hangs."""

import asyncio
import threading

import numpy as np
import pytest

import asyncloader as al
from asyncloader._batcher.dispatch import MAX_HUNG
from asyncloader.errors import BatchTimeoutError, OptionError, OptionTypeError
from tests.batcher.support import Model, counts, double, outcomes, read
from tests.loader.support import PATIENCE, other_tasks, our_threads, soon

LIMIT = 0.25  # seconds: enough for a call that does not hang, on a busy machine


class Hanging:
    """Hangs on a batch with a negative number, until it is released."""

    def __init__(self):
        self.released = threading.Event()
        self.inside = []

    def __call__(self, batch):
        if batch.min() < 0:
            self.inside.append(None)
            assert self.released.wait(PATIENCE)
            self.inside.pop()
        return batch * 2


def test_a_hung_call_fails_its_batch_and_gives_up_its_thread(run):
    async def main():
        before, model = our_threads(), Hanging()
        async with al.Batcher(model, batch_timeout=LIMIT, max_batch_size=2) as batcher:
            first, second, *rest = await outcomes(map(batcher, [-1, 1, 2, 3]))
            assert type(first) is type(second) is BatchTimeoutError and first is not second
            assert "batch_timeout=0.25" in str(first) and rest == [4, 6] and model.inside
            model.released.set()  # its late result goes to nobody
            assert await batcher.many(range(99)) == list(range(0, 198, 2))
        assert our_threads() <= before
        return counts(batcher)

    assert run(main()) == {"answered": 101, "expired": 2}


async def test_hung_threads_are_bounded_and_the_batcher_recovers():
    before, model = len(our_threads()), Hanging()
    async with al.Batcher(model, batch_timeout=0.05, max_batch_size=1) as batcher:
        errors = await outcomes(map(batcher, [-1] * (MAX_HUNG + 2)))
        assert list(map(type, errors)) == [BatchTimeoutError] * MAX_HUNG + [al.Overloaded] * 2
        assert "still running" in str(errors[-1]) and len(our_threads()) - before <= MAX_HUNG
        model.released.set()
        async with asyncio.timeout(PATIENCE):
            while await batcher.many([4], return_exceptions=True) != [8]:
                pass
    assert counts(batcher)


def test_a_thread_that_hung_under_an_earlier_loop_is_not_waited_for(run):
    batcher = al.Batcher(model := Hanging(), batch_timeout=LIMIT)
    with pytest.raises(TimeoutError):
        run(batcher(-1))
    assert run(batcher(1, timeout=PATIENCE)) == 2 and model.inside
    model.released.set()
    run(batcher.aclose())


async def test_an_async_model_is_cancelled_and_its_clean_up_holds_no_place():
    cleaning, cleaned = asyncio.Event(), asyncio.Event()

    async def model(batch):
        if batch.min() < 0:
            try:
                await asyncio.Future()
            finally:
                cleaning.set()
                await cleaned.wait()
        return batch * 2

    async with al.Batcher(model, batch_timeout=0.01, max_batch_size=1) as batcher:
        error, answer, _ = await outcomes([batcher(-1), batcher(1), cleaning.wait()])
        assert (type(error), answer) == (BatchTimeoutError, 2)
        cleaned.set()
    assert not other_tasks()


async def test_the_limit_covers_each_yield_and_not_the_whole_stream():
    hanging, closed = Hanging(), threading.Event()

    def model(batch):
        try:
            for _ in range(8):
                closed.wait(LIMIT / 5)
                yield batch
            yield hanging(-batch)
            raise AssertionError("it was resumed")
        finally:
            closed.set()

    async with al.Batcher(model, batch_timeout=LIMIT) as batcher:
        *pieces, error = await read(batcher.stream(1))
        assert (pieces, type(error)) == ([1] * 8, BatchTimeoutError)
        hanging.released.set()
        await soon(closed.is_set)
    assert counts(batcher) == {"expired": 1}


@pytest.mark.parametrize("seconds", [0, -1, "1", True, float("nan")])
def test_a_limit_that_cannot_work_is_refused(seconds):
    with pytest.raises((OptionError, OptionTypeError), match="batch_timeout"):
        al.Batcher(double, batch_timeout=seconds)


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_a_hung_collate_gives_up_its_thread_and_its_batch_never_runs(concurrency):
    hanging, model = Hanging(), Model()
    options = {"batch_timeout": LIMIT, "max_batch_size": 1, "concurrency": concurrency}
    async with al.Batcher(model, collate_fn=lambda s: hanging(np.array(s)), **options) as batcher:
        error, *rest = await outcomes(map(batcher, [-1, 1, 2]))
        assert (type(error), rest) == (BatchTimeoutError, [4, 8]) and hanging.inside
        assert "collate_fn took" in str(error)
        hanging.released.set()
        await soon(lambda: not batcher._current._hung)
    assert sorted(model.batches) == [[2], [4]]


async def test_a_hung_async_collate_is_cancelled():
    cancelled = asyncio.Event()

    async def collate(samples):
        try:
            return await asyncio.Future() if samples[0] < 0 else np.array(samples)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    async with al.Batcher(double, collate_fn=collate, batch_timeout=LIMIT) as batcher:
        error, _ = await outcomes([batcher(-1), cancelled.wait()])
        assert (type(error), await batcher(1)) == (BatchTimeoutError, 2)


async def test_closing_says_where_a_call_that_timed_out_is_stuck():
    batcher = al.Batcher(model := Hanging(), batch_timeout=0.05)
    await outcomes([batcher(-1)])
    with pytest.warns(RuntimeWarning, match="in the model"):
        await batcher.aclose()
    model.released.set()
