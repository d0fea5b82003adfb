"""What each step yields."""

import asyncio
import itertools
import queue
import threading
import time

import numpy as np
import pytest

import asyncloader as al
from tests.loader.support import PATIENCE, Gate, chunks, flat, notes
from tests.pipeline.support import SOURCES, drain, numbers, same, same_async, uneven


@pytest.mark.parametrize("length", [0, 1, 11])
@pytest.mark.parametrize("source", SOURCES)
def test_each_loop_is_one_whole_pass(front, source, length):
    pipeline = front.own(al.Pipeline(SOURCES[source](length)).map(same).map(same_async))
    assert [numbers(front.take(pipeline)) for _ in range(2)] == [list(range(length))] * 2


def test_the_steps_apply_in_turn(front):
    async def odd(number):
        return number % 2

    squares = al.Pipeline(range(20)).map(uneven, concurrency=4).filter(odd).map(lambda n: n * n)
    assert front.take(front.own(squares.batch(4))) == chunks((n * n for n in range(1, 20, 2)), 4)


def test_none_and_other_false_items_are_items(front):
    items = [None, 0, False, "", None]
    assert front.take(front.own(al.Pipeline(iter(items)).map(same))) == items


def test_a_method_leaves_its_pipeline_as_it_was_and_reads_nothing(front):
    source = iter(range(4))
    short = front.own(al.Pipeline(source).map(same))
    assert repr(short.filter(bool).batch(2)) == (
        "Pipeline(range_iterator).map(same).filter(bool).batch(2)"
    )
    assert front.take(short) == [0, 1, 2, 3]


def test_part_of_an_epoch_is_a_source(front):
    loader = front.loader(np.arange(10), 2)
    assert front.take(front.own(al.Pipeline(loader.epoch(2)))) == [(0, [0, 1]), (1, [2, 3])]


def test_concurrency_calls_run_at_once_and_no_more(front):
    barrier, threads = threading.Barrier(3, timeout=PATIENCE), set()

    def meet(item):
        threads.add(threading.current_thread())
        barrier.wait()
        return item

    assert front.take(front.own(al.Pipeline(range(9)).map(meet, concurrency=3))) == list(range(9))
    assert len(threads) == 3 and threading.current_thread() not in threads


def test_out_of_order_a_slow_item_holds_up_no_other(front):
    with Gate(0) as gate:
        pipeline = al.Pipeline(range(50)).map(gate, concurrency=2, in_order=False).map(same)
        items = front.iter(front.own(pipeline))
        assert list(itertools.islice(items, 49)) == list(range(1, 50))
        gate.opened.set()
        assert list(items) == [0]


@pytest.mark.parametrize(("drop_last", "tail"), [(False, [[6]]), (True, [])])
def test_the_last_batch_may_be_short(front, drop_last, tail):
    pipeline = front.own(al.Pipeline(range(7)).batch(3, drop_last=drop_last))
    assert front.take(pipeline) == [[0, 1, 2], [3, 4, 5], *tail]


def test_collate_fn_may_be_plain_async_or_pad(front):
    async def longest(rows):
        return max(map(len, rows))

    rows = al.Pipeline([np.ones(1, int), np.ones(2, int)])
    results = [
        front.take(front.own(rows.batch(2, collate_fn=collate)))
        for collate in (len, longest, al.collate.Pad())
    ]
    assert results == [[2], [2], [[[1, 0], [1, 1]]]]


def test_a_ragged_batch_names_the_items_by_their_place_in_the_source(front):
    rows = [np.ones(size) for size in (1, 1, 0, 2, 3)]
    pipeline = front.own(al.Pipeline(rows).filter(len).batch(2))
    seen, error = front.until_error(pipeline, al.LoaderError)
    assert len(seen) == 1
    assert "item 3" in str(error) and "item 4" in str(error)
    assert "step 2, batch(2)" in notes(error)


@pytest.mark.parametrize("drop_last", [False, True])
async def test_max_delay_sends_a_short_batch_and_loses_no_later_item(drop_last):
    live = asyncio.Queue()
    async with al.Pipeline(drain(live)).batch(4, max_delay=0.001, drop_last=drop_last) as batches:
        iterator = aiter(batches)
        for group in ([0], [1, 2], [3, 4, 5, 6], [7]):
            for item in group:
                live.put_nowait(item)
            assert (await asyncio.wait_for(anext(iterator), PATIENCE)).tolist() == group


async def test_a_full_batch_waits_neither_for_the_delay_nor_for_another_item():
    live = asyncio.Queue()
    for item in range(3):
        live.put_nowait(item)
    async with al.Pipeline(drain(live)).batch(3, max_delay=3600) as batches:
        assert (await asyncio.wait_for(anext(aiter(batches)), PATIENCE)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("max_delay", [0, 0.001])
async def test_a_backlog_gives_full_batches_although_the_step_blocks_the_loop(max_delay):
    live = asyncio.Queue()
    for item in [*range(800), None]:
        live.put_nowait(item)
    seen = []
    async with al.Pipeline(drain(live)).map(same_async).batch(100, max_delay=max_delay) as batches:
        async for batch in batches:
            seen.append(batch.tolist())
            time.sleep(0.003)
    assert seen == chunks(range(800), 100)


def test_max_delay_holds_while_a_filter_drops_everything_else(front):
    async def first(item):
        return item == 0

    pipeline = front.own(al.Pipeline(range(10**12)).filter(first).batch(4, max_delay=0.001))
    assert front.take(pipeline, 1) == [[0]]


def test_max_delay_alone_can_decide(front):
    pipeline = front.own(al.Pipeline(range(300)).batch(10**12, max_delay=0.001))
    assert flat(front.take(pipeline)) == list(range(300))


@pytest.mark.parametrize("batched", [False, True])
def test_to_converts_items_and_batches(front, batched):
    torch = pytest.importorskip("torch")
    rows = al.Pipeline([{"x": np.full(2, n / 2), "name": "a"} for n in range(4)])
    rows = rows.filter(lambda row: row["x"][0] != 1)
    placed = (rows.batch(1) if batched else rows).to("cpu", dtype="float16", backend="torch")
    items = list(front.iter(front.own(placed)))
    assert {item["x"].dtype for item in items} == {torch.float16}
    assert [item["x"].flatten().tolist() for item in items] == [[0, 0], [0.5, 0.5], [1.5, 1.5]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: al.Pipeline("data.txt"), "not a str"),
        (lambda: al.Pipeline(drain), "Call it"),
        (lambda: al.Pipeline(asyncio.Queue()), "Pass a generator"),
        (lambda: al.Pipeline(queue.Queue()), "Pass a generator"),
        (lambda: al.Pipeline([]).map(3), "map takes functions"),
        (lambda: al.Pipeline([]).map(same, concurrency=0), "concurrency must be at least 1"),
        (lambda: al.Pipeline([]).map(same, in_order="no"), "in_order must be True or False"),
        (lambda: al.Pipeline([]).map(same, on_error="skip"), "on_error must be None"),
        (lambda: al.Pipeline([]).batch(0), "size must be at least 1"),
        (lambda: al.Pipeline([]).batch(2, max_delay=-1), "max_delay must be 0 or more"),
        (lambda: al.Pipeline([]).to(backend="keras"), "keras"),
    ],
)
def test_a_bad_argument_is_refused_at_once(make, message):
    with pytest.raises(al.LoaderError, match=message):
        make()
