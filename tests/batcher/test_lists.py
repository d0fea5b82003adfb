"""`many`."""

import asyncio

import pytest

import asyncloader as al
from asyncloader.errors import OptionError, OptionTypeError, UsageError
from tests.batcher.support import Model, busy, counts, double, outcomes, submit
from tests.loader.support import soon


def invert(batch):
    return [60 // n for n in batch.tolist()]


async def started(call):
    task = asyncio.create_task(call)
    await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("max_queue", [1, 5, 1024])
def test_lists_longer_than_the_queue_come_back_in_order(run, max_queue):
    async def main():
        async with al.Batcher(double, max_queue=max_queue, concurrency=2) as batcher:
            assert await batcher.many([]) == []
            assert await batcher.many(iter(range(2000))) == list(range(0, 4000, 2))
        return counts(batcher)

    assert run(main()) == {"answered": 2000}


async def test_a_list_fills_its_batches_and_lets_others_in():
    async with al.Batcher(model := Model(), max_batch_size=4, max_queue=100) as batcher:
        async with busy(batcher, model):
            calls = [await started(batcher.many(range(99))), await submit(batcher, -1)]
            assert batcher.stats().queue_depth == 9
        assert await outcomes(calls) == [list(range(0, 198, 2)), -2]
    assert -1 in model.batches[2] and len(model.batches) == 25


async def test_a_full_queue_refuses_a_new_list_but_not_one_under_way():
    async with al.Batcher(model := Model(), max_batch_size=2, max_queue=4) as batcher:
        async with busy(batcher, model):
            long = await started(batcher.many(range(50)))
            others = [await submit(batcher, 1), await submit(batcher, 2)]
            with pytest.raises(al.Overloaded):
                await batcher.many([1], return_exceptions=True)
        while not long.done():
            await outcomes(map(batcher, range(8)))
        assert await outcomes([long, *others]) == [list(range(0, 100, 2)), 2, 4]


async def test_an_error_withdraws_the_rest_or_takes_its_samples_place():
    async with al.Batcher(invert, max_batch_size=4, cost=abs, max_cost=50) as batcher:
        with pytest.raises(ZeroDivisionError):
            await batcher.many([1, 0, 0, *[1] * 1000])
        assert batcher.stats().requests < 20
        results = await batcher.many([1, 0, 51, 2], return_exceptions=True)
    assert results[::3] == [60, 30]
    assert list(map(type, results[1:3])) == [ZeroDivisionError, OptionError] and counts(batcher)


async def test_the_timeout_covers_the_whole_list():
    async with al.Batcher(model := Model(), max_batch_size=2) as batcher, busy(batcher, model):
        with pytest.raises(TimeoutError, match=r"0\.01 s"):
            await batcher.many(range(50), timeout=0.01)
        errors = await batcher.many(range(50), timeout=0.01, return_exceptions=True)
    assert len(errors) == 50 and all("0.01 s" in str(error) for error in errors)
    assert not model.batches and counts(batcher)


async def test_a_cancelled_list_leaves_the_queue():
    async with al.Batcher(model := Model(), max_batch_size=2) as batcher, busy(batcher, model):
        (call := await started(batcher.many(range(50)))).cancel()
        await outcomes([call])
    assert not model.batches and counts(batcher) == {"answered": 1, "cancelled": 4}


async def test_closing_lets_a_list_finish_or_fails_it():
    call = await started((batcher := al.Batcher(double, max_batch_size=2)).many(range(200)))
    await batcher.aclose(None)
    assert await call == list(range(0, 400, 2))
    async with batcher:
        call = await started(batcher.many(range(2000), return_exceptions=True))
        await batcher.aclose(0)
    assert type((await call)[-1]) is UsageError and counts(batcher)


@pytest.mark.parametrize("samples", ["text", b"text", {"a": [1]}, 3])
async def test_one_sample_is_not_taken_for_a_list(samples):
    with pytest.raises(OptionTypeError, match="list of samples"):
        await al.Batcher(double).many(samples)


@pytest.mark.parametrize("options", [{"max_queue": 6}, {"key": lambda n: n % 5}])
async def test_a_list_that_can_queue_no_more_does_not_wait_for_company(options):
    model = Model()
    async with al.Batcher(model, max_batch_size=4, max_delay=3600, **options) as batcher:
        call = await started(batcher.many(range(100)))
        await soon(lambda: batcher.stats().requests == 100)
    assert await call == list(range(0, 200, 2))


async def test_a_list_that_is_all_queued_waits_for_company():
    async with al.Batcher(model := Model(), max_batch_size=4, max_delay=3600) as batcher:
        call = await started(batcher.many(range(11)))
        await soon(lambda: batcher.stats().answered == 8)
        await outcomes([call, batcher(11)])
    assert model.batches[2:] == [[8, 9, 10, 11]]
