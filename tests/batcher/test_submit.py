"""`submit`, and the plain `with`."""

import asyncio
import signal
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import asyncloader as al
from asyncloader.errors import OptionTypeError, UsageError
from tests.batcher.support import Model, counts, double, outcomes
from tests.loader.support import PATIENCE, eventually, our_threads


def test_threads_get_their_own_results_and_nothing_is_left():
    before, batcher = our_threads(), al.Batcher(double)
    for _ in range(2):
        with batcher, ThreadPoolExecutor(8) as pool:
            results = pool.map(lambda n: batcher.submit(n).result(PATIENCE), range(500))
            assert list(results) == list(range(0, 1000, 2))
        assert our_threads() <= before
    assert counts(batcher) == {"answered": 1000}


def test_it_needs_a_batcher_that_was_entered():
    with pytest.raises(UsageError, match="Enter it first"):
        (batcher := al.Batcher(double)).submit(1)
    with batcher, pytest.raises(UsageError, match="wrap_future"):
        asyncio.run(batcher(1))
    with pytest.raises(UsageError, match="closed"):
        batcher.submit(1)


async def test_threads_can_submit_to_a_batcher_on_a_loop():
    async with al.Batcher(double) as batcher:
        assert await asyncio.to_thread(lambda: batcher.submit(2).result(PATIENCE)) == 4
        last = batcher.submit(3)
    assert last.result(0) == 6


def test_errors_and_cancellations_go_through_the_future():
    with al.Batcher(model := Model(), max_queue=2) as batcher:
        model.gate.clear()
        running = batcher.submit(1)
        eventually(lambda: model.batches)
        assert isinstance(batcher.submit(2, timeout=0.01).exception(PATIENCE), TimeoutError)
        assert type(batcher.submit(2, priority="1").exception(PATIENCE)) is OptionTypeError
        queued, kept = batcher.submit(3), batcher.submit(4)
        assert type(batcher.submit(5).exception(PATIENCE)) is al.Overloaded
        assert running.cancel() and queued.cancel()
        assert not wait([running, queued], PATIENCE).not_done
        model.gate.set()
        assert kept.result(PATIENCE) == 8
    assert model.batches == [[1], [4]]
    assert counts(batcher) == {
        "answered": 1,
        "failed": 1,
        "rejected": 1,
        "expired": 1,
        "cancelled": 2,
    }


def test_leaving_answers_what_was_submitted_and_another_loop_can_set_the_time():
    with al.Batcher(double, max_delay=3600) as batcher:
        futures = [batcher.submit(n) for n in range(3)]
    with batcher:
        futures.append(batcher.submit(3))
        asyncio.run(batcher.aclose(timeout=None))
        assert [future.result(PATIENCE) for future in futures] == [0, 2, 4, 6]


def test_a_loop_that_ends_fails_its_futures(run):
    batcher = al.Batcher(double, max_delay=3600)

    async def main():
        await batcher.__aenter__()
        return batcher.submit(1)

    assert type(run(main()).exception(PATIENCE)) is UsageError


def test_a_future_that_is_kept_does_not_keep_its_sample(no_collector):
    with al.Batcher(double) as batcher:
        reference = weakref.ref(sample := np.ones(2))
        future = batcher.submit(sample)
        del sample
        future.result(PATIENCE)
        eventually(lambda: reference() is None)


def program(text):
    command = [sys.executable, "-c", "import asyncloader as al\n" + textwrap.dedent(text)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def test_a_forked_child_gets_a_loop_of_its_own():
    ended = program("""
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with al.Batcher(lambda batch: batch * 2) as batcher:
            batcher.submit(1).result()
            if child := os.fork():
                os.waitpid(child, 0)
            print(batcher.submit(2).result(), batcher.stats().requests, flush=True)
    """)
    assert (ended.stdout, ended.stderr) == ("4 1\n4 2\n", "")


def test_a_forked_child_never_cleans_up_after_its_parents_call():
    ended = program("""
        import asyncio, gc, os, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        parent, running = os.getpid(), threading.Event()

        async def model(batch):
            try:
                running.set()
                await asyncio.Future()
            finally:
                os.write(1, b"parent" if os.getpid() == parent else b"child")

        with al.Batcher(model) as batcher:
            batcher.submit(1)
            running.wait()
            if child := os.fork():
                os.waitpid(child, 0)
            asyncio.run(batcher.aclose(0))
        del batcher
        gc.collect()
    """)
    assert (ended.stdout, ended.stderr) == ("parent", "")


def test_ctrl_c_ends_a_program_whose_model_hangs():
    ended = program("""
        import signal, threading

        def model(batch):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            threading.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with al.Batcher(model) as batcher:
            batcher.submit(1).result()
    """)
    assert ended.returncode == -signal.SIGINT and "in the model" in ended.stderr


def test_a_drain_from_another_thread_does_not_overtake_the_last_answers():
    with al.Batcher(double, max_delay=3600) as batcher:
        futures, dispatcher = [batcher.submit(n) for n in range(3)], batcher._current
        # The closing thread may run at the very moment at which the drain ends.
        dispatcher._idle.add_done_callback(lambda _: dispatcher.stop())
        asyncio.run(batcher.aclose(timeout=None))
    assert [future.result(0) for future in futures] == [0, 2, 4]


class NoComplaints(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("kind", [StopIteration, SystemExit, asyncio.CancelledError, NoComplaints])
async def test_an_error_that_a_future_cannot_carry_still_reaches_its_caller(kind):
    def key(sample):
        if sample < 0:
            raise kind

    with al.Batcher(double, key=key) as batcher:
        error, answer = await outcomes(asyncio.wrap_future(batcher.submit(n)) for n in (-1, 1))
    assert (type(error), type(error.__cause__), answer) == (RuntimeError, kind, 2)
