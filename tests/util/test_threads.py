"""Our thread pool."""

import threading

import pytest

from asyncloader._util.threads import ThreadPool

PATIENCE = 10


@pytest.fixture
def pool():
    with ThreadPool("test", 3) as threads:
        yield threads


def test_a_future_carries_the_result_or_the_error(pool):
    assert pool.submit(int, "ff", base=16).result(PATIENCE) == 255
    assert isinstance(pool.submit(int, "ff").exception(PATIENCE), ValueError)


def test_the_pool_grows_to_its_size_and_no_further(pool):
    barrier = threading.Barrier(3, timeout=PATIENCE)

    def meet():
        barrier.wait()
        return threading.current_thread()

    for _ in range(20):
        pool.submit(int).result(PATIENCE)
    threads = {future.result(PATIENCE) for future in [pool.submit(meet) for _ in range(9)]}
    assert len(threads) == 3
    assert all(thread.daemon for thread in threads)


def test_a_cancelled_call_never_runs():
    gate, calls = threading.Event(), []
    with ThreadPool("test", 1) as pool:
        pool.submit(gate.wait, PATIENCE)
        assert pool.submit(calls.append, "cancelled").cancel()
        pool.submit(calls.append, "kept")
        gate.set()
    assert calls == ["kept"]


def test_a_pool_core_again_after_shutdown(pool):
    first = pool.submit(threading.current_thread).result(PATIENCE)
    pool.shutdown()
    assert not first.is_alive()
    assert pool.submit(threading.current_thread).result(PATIENCE) is not first


def test_the_threads_end_with_the_last_reference_to_the_pool():
    thread = ThreadPool("test", 1).submit(threading.current_thread).result(PATIENCE)
    thread.join(PATIENCE)
    assert not thread.is_alive()
