"""Which requests go together, and when."""

import asyncio
import dataclasses
import json
import math
import time

import numpy as np
import pytest

import asyncloader as al
from asyncloader._batcher.queue import Request, RequestQueue
from tests.batcher.support import Model, busy, counts, double, outcomes, submit, together
from tests.loader.support import soon


def lengths(texts):
    return [len(text) for text in texts]


async def test_an_idle_model_starts_without_a_timer(monkeypatch):
    async with al.Batcher(double) as batcher:
        with monkeypatch.context() as patch:
            patch.setattr(asyncio.get_running_loop(), "call_at", None)
            assert await batcher(21) == 42


async def test_batches_form_while_the_model_is_busy():
    async with al.Batcher(model := Model(), max_batch_size=4) as batcher:
        async with busy(batcher, model):
            calls = [await submit(batcher, n) for n in range(6)]
        assert await outcomes(calls) == [0, 2, 4, 6, 8, 10]
    assert model.batches == [[0, 1, 2, 3], [4, 5]]


@pytest.mark.parametrize("max_delay", [0, 0.0003, 0.01])
def test_one_more_than_a_full_batch_is_answered_too(run, max_delay):
    answers = run(together(model := Model(), range(5), max_batch_size=4, max_delay=max_delay))
    assert answers == [0, 2, 4, 6, 8]
    assert model.batches == [[0, 1, 2, 3], [4]]


async def test_a_delay_waits_for_company_and_a_full_batch_ends_it():
    async with al.Batcher(model := Model(), max_batch_size=3, max_delay=3600) as batcher:
        assert await outcomes([await submit(batcher, n) for n in range(3)]) == [0, 2, 4]
    assert model.batches == [[0, 1, 2]]


async def test_a_model_slower_than_the_delay_refuses_nobody():
    model = Model(lambda batch: time.sleep(0.02) or batch)
    assert await together(model, range(3), max_batch_size=1, max_delay=0.001) == [0, 1, 2]


async def test_higher_priority_goes_first_and_equals_keep_their_order():
    async with al.Batcher(model := Model(), max_batch_size=2) as batcher:
        async with busy(batcher, model):
            priorities = [0, -1, 2.5, 0, np.int64(3), 2.5]
            calls = [await submit(batcher, n, priority=p) for n, p in enumerate(priorities)]
        await outcomes(calls)
    assert model.batches == [[4, 2], [5, 0], [3, 1]]


async def test_keys_take_turns_by_their_oldest_request():
    texts = ["aaa", "bbbb", "ccccc", "ddd", "eeee", "fff"]
    answers = await together(model := Model(lengths), texts, key=len, max_batch_size=2)
    assert answers == lengths(texts)
    assert model.batches == [["aaa", "ddd"], ["bbbb", "eeee"], ["ccccc"], ["fff"]]


async def test_a_key_whose_comparison_gives_no_bool_stops_nothing():
    torch = pytest.importorskip("torch")
    assert await together(double, range(3), key=lambda n: torch.ones(2)) == [0, 2, 4]


async def test_a_batch_keeps_to_its_budget_and_an_oversized_request_is_refused():
    texts = ["x" * n for n in (32, 40, 20, 12, 1)]
    answers = await together(model := Model(lengths), texts, cost=len, max_cost=32)
    assert "costs 40" in str(answers.pop(1))
    assert answers == [32, 20, 12, 1]
    assert list(map(lengths, model.batches)) == [[32], [20, 12], [1]]


async def test_ragged_requests_warn_once_and_padding_joins_them():
    samples = [np.ones(n, int) for n in (3, 4, 5) * 3]
    model = Model(lambda batch: batch.sum(axis=1))
    with pytest.warns(UserWarning, match="collate.Pad") as caught:
        assert await together(model, samples) == [3, 4, 5] * 3
    assert len(caught) == 1
    assert await together(model, samples, collate_fn=al.collate.Pad()) == [3, 4, 5] * 3
    assert list(map(len, model.batches)) == [3, 3, 3, 9]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(("options", "width"), [({}, 1), ({"concurrency": 3}, 3)])
async def test_concurrency_is_reached_and_not_exceeded(asynchronous, options, width):
    model = Model()

    async def awaited(batch):
        model.batches.append(batch)
        await soon(model.gate.is_set)
        return batch * 2

    model.gate.clear()
    async with al.Batcher(awaited if asynchronous else model, max_batch_size=2, **options) as b:
        calls = outcomes([asyncio.create_task(b(n)) for n in range(8)])
        await soon(lambda: len(model.batches) == width)
        assert b.stats().queue_depth == 8 - 2 * width
        model.gate.set()
        assert await calls == list(range(0, 16, 2))


async def test_a_full_queue_sheds_at_once_and_recovers():
    async with al.Batcher(model := Model(), max_queue=3) as batcher:
        async with busy(batcher, model):
            doomed = [asyncio.create_task(batcher(n, timeout=0.01)) for n in range(9)]
            kinds = [type(error).__name__ for error in await outcomes(doomed)]
            assert kinds == ["BatchTimeoutError"] * 3 + ["Overloaded"] * 6
            calls = [await submit(batcher, n) for n in range(3)]
        assert await outcomes(calls) == [0, 2, 4]
    assert model.batches == [[0, 1, 2]]
    assert counts(batcher) == {"answered": 4, "expired": 3, "rejected": 6}


@pytest.mark.parametrize(
    ("deadlines", "batches"),
    [
        ([0.5, 9, 9, 9], [[9, 9, 9], [0.5]]),
        ([0.5, 9], [[9], [0.5]]),
        ([1.2, 9, 9, 9], [[9, 9, 9], [1.2]]),
        ([1.2, 0.5, 9], [[9, 1.2], [0.5]]),
        ([-1, 0.5, 0.6], [[0.5, 0.6]]),
    ],
)
async def test_a_request_that_would_expire_in_the_model_gives_way(deadlines, batches):
    queue = RequestQueue(3, math.inf, 0)
    for deadline in deadlines:
        queue.add(Request(None, asyncio.Future(), 0, 0, 0, deadline), (None, None))
    taken = []
    while group := queue.ready_group(0):
        taken.append([request.deadline for request in queue.take(group, now=0, usual=1)])
    assert taken == batches


async def test_a_key_whose_requests_would_all_expire_gives_way_to_another():
    queue = RequestQueue(3, math.inf, 0)
    for key, deadline in [("old", 0.5), ("old", 0.9), ("new", 5)]:
        queue.add(Request(None, asyncio.Future(), 0, 0, 0, deadline), (key, None))
    served = []
    while group := queue.ready_group(0, answered_at=1):
        served.append((group.key[0], len(queue.take(group, now=0, usual=1))))
    assert served == [("new", 1), ("old", 2)]


async def test_priorities_keep_their_order_and_the_oldest_sets_the_delay_as_requests_leave():
    queue = RequestQueue(9, math.inf, 10)
    requests = [
        Request(number, asyncio.Future(), priority, 0, number // 2, math.inf)
        for number, priority in enumerate([0, 0, 2, 1, 2, 2, 0])
    ]
    for request in requests:
        queue.add(request, (None, None))
    assert queue.next_due() == 10
    for number in (1, 5, 0):
        queue.remove(requests[number])
    assert (queue.next_due(), queue.length, queue.ready_group(10)) == (11, 4, None)
    assert [r.sample for r in queue.take(queue.ready_group(11), 11, 0)] == [2, 4, 3, 6]


async def test_stats_describe_the_batches_and_turn_into_json():
    async with al.Batcher(double, max_batch_size=4) as batcher:
        assert batcher.stats().latency.max == 0
        await outcomes(map(batcher, range(10)))
    stats = batcher.stats()
    assert (stats.batches, stats.mean_batch_size) == (3, 10 / 3)
    assert 0 < stats.queue_time.p50 < stats.latency.p50 <= stats.latency.p99 <= stats.latency.max
    assert json.loads(json.dumps(dataclasses.asdict(stats)))["batch_sizes"] == {"2": 1, "4": 2}
    assert "10 requests: 10 answered" in str(stats)


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_size": 0},
        {"max_delay": -1},
        {"max_queue": 1.5},
        {"concurrency": 0},
        {"collate_fn": al.collate.Pad},
        {"key": "length"},
        {"cost": len},
        {"max_cost": 0, "cost": len},
        {"max_cost": "8", "cost": len},
        {"isolate_errors": "no"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(options):
    with pytest.raises(al.LoaderError, match=next(iter(options))):
        al.Batcher(double, **options)
