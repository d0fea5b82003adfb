"""Everything at once: each caller gets its own answer or its own error, and nothing is left."""

import asyncio
import random
import weakref
from collections import Counter

import numpy as np
import pytest

import asyncloader as al
from asyncloader.errors import OptionError
from tests.batcher.storm import Storm
from tests.batcher.support import counts
from tests.loader.support import other_tasks, our_threads, soon

REQUESTS, CLIENTS, MAX_SIZE, MAX_COST = 100_000, 300, 32, 100
# What each kind of request gets, unless it is shed, expires or is cancelled first.
ERRORS = {"poisoned": KeyError, "declined": ValueError, "oversized": OptionError}
KINDS = ["good"] * 97 + list(ERRORS)


@pytest.mark.parametrize("asynchronous", [False, True], ids=["plain", "async"])
def test_a_storm(run, asynchronous, no_collector):
    seen, endings, samples = set(), Counter(), weakref.WeakValueDictionary()
    never_due, numbers = set(), iter(range(REQUESTS))

    def model(batch):
        rows = batch.tolist()
        assert len(rows) <= MAX_SIZE and batch.size <= MAX_COST
        assert len({row[0] % 2 for row in rows}) == 1
        seen.update(row[0] for row in rows)
        for number, kind, *_ in rows:
            if KINDS[kind] == "poisoned":
                raise KeyError(number)
        return [ValueError(n) if KINDS[k] == "declined" else 3 * n for n, k, *_ in rows]

    async def awaited(batch):
        await asyncio.sleep(0)
        return model(batch)

    async def request(batcher, number, kind, timeout, priority):
        size = MAX_COST + 1 if KINDS[kind] == "oversized" else 2 + 2 * (number % 2)
        samples[number] = sample = np.full(size, kind)
        sample[0] = number
        try:
            answer = await batcher(sample, timeout=timeout, priority=priority)
        except al.Overloaded:
            never_due.add(number)
            return "rejected"
        except TimeoutError:
            assert timeout is not None
            return "expired"
        except asyncio.CancelledError:
            return "cancelled"
        except Exception as error:
            assert type(error) is ERRORS[KINDS[kind]]
            assert KINDS[kind] == "oversized" or error.args == (number,)
            return "failed"
        assert (KINDS[kind], answer) == ("good", 3 * number)
        return "answered"

    async def client(batcher):
        for number in numbers:
            choose = random.Random(number).choice
            timeout = choose([None] * 6 + [3600, 0, 0.001, 0.02])
            if timeout == 0:
                never_due.add(number)
            arguments = (number, choose(range(len(KINDS))), timeout, choose([0, 0, 1, -1.5]))
            task = asyncio.create_task(request(batcher, *arguments))
            if turns := choose([0] * 27 + [1, 2, 8]):
                for _ in range(turns):
                    await asyncio.sleep(0)
                task.cancel()
            endings[await task] += 1

    async def main():
        before = our_threads()
        async with al.Batcher(
            awaited if asynchronous else model,
            max_batch_size=MAX_SIZE,
            max_queue=200,
            concurrency=2,
            key=lambda sample: sample[0] % 2,
            cost=len,
            max_cost=MAX_COST,
        ) as batcher:
            await asyncio.gather(*(client(batcher) for _ in range(CLIENTS)))
            await soon(lambda: not samples)
        assert not other_tasks() and our_threads() <= before
        return counts(batcher)

    counted = run(main())
    assert sum(counted.values()) == endings.total() == REQUESTS
    assert len(endings) == 5 and not seen & never_due
    assert counted["rejected"] == endings["rejected"]
    # A task that is cancelled just after its request has ended never sees how.
    assert all(counted[name] >= endings[name] for name in ("answered", "failed", "expired"))


@pytest.mark.parametrize("asynchronous", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize(("hangs", "drain"), [(False, None), (True, 0)])
def test_a_storm_of_every_kind_of_call_that_is_closed_under_load(run, asynchronous, hangs, drain):
    before = our_threads()
    storm = Storm(1, 2000, asynchronous=asynchronous, hangs=hangs, drain=drain)
    run(storm.play())
    assert our_threads() <= before
    calls, endings = ("single", "many", "submit", "stream"), ("answered", "cancelled")
    assert set(storm.tally) >= {f"{call} {ending}" for call in calls for ending in endings}
    assert hangs or storm.tally["stream fell behind"]
