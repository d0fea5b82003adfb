"""Cancelled waits, read-ahead, and what is left when a loop ends."""

import asyncio
import itertools
import random
import signal
import subprocess
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader._engine import executors
from tests import ROOT
from tests.loader.support import PATIENCE, Gate, Log, eventually, other_tasks, our_threads, soon
from tests.pipeline.support import (
    FRONTS,
    SOURCES,
    STEPS,
    Driver,
    as_promised,
    build,
    drain,
    same,
    same_async,
)


@settings(max_examples=120)
@given(
    front=st.sampled_from([name for name in FRONTS if name != "plain"]),
    source=st.sampled_from(list(SOURCES)),
    steps=st.lists(st.sampled_from(list(STEPS)), max_size=3),
    sieve=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_waits_cancelled_at_random_moments_consume_nothing(front, source, steps, sieve, seed):
    pipeline, expected = build(source, 30, steps, sieve)
    rng, seen = random.Random(seed), []

    async def consume():
        iterator = aiter(pipeline)
        while True:
            wait = asyncio.ensure_future(anext(iterator, None))
            for _ in range(rng.randrange(8)):
                await asyncio.sleep(0)
            wait.cancel()
            await asyncio.wait([wait])
            if not wait.cancelled():
                if wait.result() is None:
                    return
                seen.append(wait.result())

    with Driver(front) as driver:
        driver.own(pipeline)
        driver.run(asyncio.wait_for(consume(), PATIENCE))
    assert as_promised(seen, steps) == expected


async def test_a_timed_out_wait_leaves_a_live_source_and_a_partial_batch_whole():
    live = asyncio.Queue()
    async with al.Pipeline(drain(live)).batch(2) as batches:
        iterator = aiter(batches)
        for item in range(2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(iterator), 0.005)
            live.put_nowait(item)
        assert (await anext(iterator)).tolist() == [0, 1]


@pytest.mark.parametrize("in_order", [True, False])
async def test_a_slow_consumer_bounds_what_is_read(in_order):
    read = Log()

    async def endless():
        for item in itertools.count():
            yield read(item)

    async def collate(items):
        return items

    source = al.Pipeline(endless()).map(same_async, concurrency=4, in_order=in_order)
    async with source.batch(10, collate_fn=collate) as batches:
        iterator = aiter(batches)
        await anext(iterator)
        for _ in range(2000):  # no step needs a thread, so turns are all that it takes
            await asyncio.sleep(0)
        assert len(read) == 10 + 5 * 10 + (10 + 2 + 2 * 4)


class Tidy:
    def __init__(self):
        self.closed = threading.Event()


class TidyStream(Tidy):
    def __iter__(self):
        try:
            yield from itertools.count()
        finally:
            self.closed.set()


class TidyAsyncStream(Tidy):
    async def __aiter__(self):
        try:
            for item in range(5):
                yield item
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            self.closed.set()


@pytest.mark.parametrize("kind", [TidyStream, TidyAsyncStream])
async def test_break_ends_the_tasks_and_the_generator(kind, no_collector):
    source, before = kind(), our_threads()
    pipeline = al.Pipeline(source).map(same, in_order=False).batch(2).map(same_async)
    async for _ in pipeline:
        break
    await soon(lambda: source.closed.is_set() and not other_tasks())
    del pipeline
    await soon(lambda: our_threads() <= before)


@pytest.mark.parametrize("kind", [TidyStream, TidyAsyncStream])
@pytest.mark.parametrize("wrap", [same, al.Pipeline, lambda source: al.DataLoader(source, None)])
def test_close_leaves_nothing_running_even_with_the_iterator_held(front, kind, wrap):
    source, before = kind(), our_threads()
    pipeline = al.Pipeline(wrap(source)).map(same, concurrency=2).batch(2)
    items = front.iter(pipeline)
    next(items)
    front.close(pipeline)
    assert source.closed.is_set() and our_threads() <= before
    with pytest.raises(al.LoaderError, match="the pipeline was closed"):
        next(items)


def test_a_dropped_pipeline_ends_its_threads_and_those_of_its_loader(no_collector):
    before = our_threads()
    for _ in al.Pipeline(al.DataLoader(range(1000), 2, transform=same)).map(same).batch(2):
        assert our_threads() - before
        break
    eventually(lambda: our_threads() <= before)


async def test_no_task_is_left_when_the_loop_ends():
    pipeline = al.Pipeline(al.DataLoader(range(9), 2)).map(same_async).batch(2, collate_fn=len)
    assert [size async for size in pipeline] == [2, 2, 1]
    assert not other_tasks()


async def test_cancelling_the_consumer_cancels_the_calls_in_flight():
    started, cleaned = asyncio.Event(), []

    async def stuck(item):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(item)

    async def consume():
        async with al.Pipeline(range(9)).map(stuck).batch(2, max_delay=1) as batches:
            await anext(aiter(batches))

    consumer = asyncio.create_task(consume())
    await started.wait()
    consumer.cancel()
    with pytest.raises(asyncio.CancelledError):
        await consumer
    assert cleaned == [0] and not other_tasks()


def test_a_newer_loop_closes_the_older(front):
    pipeline = front.own(al.Pipeline(range(5)).batch(2))
    older = front.iter(pipeline)
    next(older)
    assert front.take(pipeline) == [[0, 1], [2, 3], [4]]
    with pytest.raises(al.LoaderError, match="a newer loop"):
        next(older)


async def test_a_plain_for_works_under_a_running_loop():
    with al.Pipeline(range(3)).map(same_async) as pipeline:
        assert list(pipeline) == [0, 1, 2]


def test_close_abandons_a_stuck_call_and_names_it(monkeypatch):
    monkeypatch.setattr(executors, "GRACE", 0.05)
    with Gate(1) as gate:
        pipeline = al.Pipeline([0, 1]).map(gate)
        next(items := iter(pipeline))
        assert gate.reached.wait(PATIENCE)
        with pytest.warns(RuntimeWarning, match=r"map\(Gate\), at item 1"):
            pipeline.close()
        items.close()


SCRIPT = """
import asyncio, signal, sys, threading
import asyncloader as al

signal.signal(signal.SIGINT, signal.default_int_handler)
delivered = threading.Event()

def read(item):
    if item == 2:
        delivered.wait()
        print("ready", flush=True)
        threading.Event().wait()
    return item

def plain():
    for _ in pipeline:
        delivered.set()

async def plain_in_loop():
    plain()

async def awaited():
    async for _ in pipeline:
        delivered.set()

pipeline = al.Pipeline(al.DataLoader(range(10**9), None)).map(read).batch(2)
front = globals()[sys.argv[1]]
front() if front is plain else asyncio.run(front())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
@pytest.mark.parametrize("entry", ["plain", "plain_in_loop", "awaited"])
def test_ctrl_c_gives_one_keyboard_interrupt_with_a_call_stuck(entry):
    command = [sys.executable, "-W", "error", "-c", SCRIPT, entry]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=PATIENCE)[1]
        finally:
            child.kill()
    assert errors.splitlines().count("KeyboardInterrupt") == 1, errors
    assert errors.startswith("Traceback") and errors.endswith("KeyboardInterrupt\n"), errors
