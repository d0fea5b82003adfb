"""The cache of decoded blocks."""

import pickle
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncloader._util.layout import Field
from asyncloader.datasets._blocks._cache import CACHE_BYTES, BlockCache
from tests.datasets.blocks.blocked import Decoder

WAIT = 10


class Cache(BlockCache):
    """A cache that keeps its `load`."""

    def __init__(self, bounds, fields, load, nbytes=None):
        super().__init__(bounds, fields, nbytes)
        self.load = load

    def read_into(self, indices, outs):
        super().read_into(indices, outs, self.load)


def cache_of(sizes, *, row_bytes=8, fields=None):
    """`row_bytes` is what the cache takes a row to cost, so that tiny data can overflow it."""
    decoder = Decoder(sizes)
    fields = fields or [Field((), np.int64)]
    return Cache(decoder.bounds, fields, decoder, row_bytes * sum(sizes)), decoder


def read(cache, indices):
    out = np.full(len(indices), -1)
    cache.read_into(np.array(indices, np.int64), [out])
    return out.tolist()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), st.lists(st.sampled_from([0, 1, 2, 3, 7, 40]), min_size=1).filter(any))
def test_any_reads_give_the_right_rows_whatever_fits(data, sizes):
    fits = data.draw(st.sampled_from([1, 5, 30, 10_000]))
    fields = [Field((), np.int64), Field((), object)]
    cache, _ = cache_of(sizes, row_bytes=CACHE_BYTES // fits, fields=fields)
    batches = st.lists(st.integers(0, sum(sizes) - 1), min_size=1, max_size=30)
    for indices in data.draw(st.lists(batches, min_size=1, max_size=6)):
        numbers, texts = np.empty(len(indices), np.int64), np.empty(len(indices), object)
        cache.read_into(np.array(indices), [numbers, texts])
        assert numbers.tolist() == indices
        assert texts.tolist() == list(map(str, indices))


def test_threads_that_crowd_a_small_cache_get_right_rows_and_never_share_a_load():
    sizes = np.random.default_rng(0).choice([1, 4, 60], 100).tolist()
    cache, decoder = cache_of(sizes, row_bytes=CACHE_BYTES // 150)
    busy = [threading.Lock() for _ in sizes]

    def check(blocks):
        assert all(busy[block].acquire(blocking=False) for block in blocks)
        np.sort(np.arange(2000))  # lets other threads run
        for block in blocks:
            busy[block].release()

    def work(seed):
        if seed % 10 == 0:
            cache.release()
        indices = np.random.default_rng(seed).integers(0, sum(sizes), 40).tolist()
        return read(cache, indices) == indices

    decoder.before = check
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(100)))


def test_data_that_fits_is_decoded_once_until_released():
    cache, _ = cache_of([4, 0, 4, 2])
    for _ in range(3):
        assert read(cache, [9, 0, 5, 0]) == [9, 0, 5, 0]
    assert cache.loads == 3
    cache.release()
    assert read(cache, [1]) == [1]
    assert cache.loads == 4


def test_a_read_larger_than_the_cache_decodes_each_block_once():
    cache, decoder = cache_of([4] * 50, row_bytes=CACHE_BYTES // 8)
    indices = np.random.default_rng(0).permutation(200).tolist()
    assert read(cache, indices) == indices
    assert decoder.counts() == dict.fromkeys(range(50), 1)


def test_a_short_read_among_very_many_blocks_decodes_only_its_own():
    cache, decoder = cache_of([2] * 5000, row_bytes=CACHE_BYTES // 4)
    indices = [9999, 0, 4001, 1, 9998, 77, 4000]
    assert read(cache, indices) == indices
    assert decoder.counts() == dict.fromkeys([0, 38, 2000, 4999], 1)


def test_a_failed_read_gives_back_the_room_of_the_blocks_that_it_decoded():
    cache, decoder = cache_of([1] * 20, row_bytes=CACHE_BYTES // 3)  # room for 4

    def fail(blocks):
        if blocks == [2]:
            raise OSError("block 2")

    decoder.before = fail
    with pytest.raises(OSError, match="block 2"):
        read(cache, [0, 1, 2])
    for _ in range(2):
        assert read(cache, range(10, 14)) == [10, 11, 12, 13]
    assert decoder.log == [0, 1, 10, 11, 12, 13]


def test_reserved_blocks_stay():
    cache, _ = cache_of([4] * 50, row_bytes=CACHE_BYTES)
    cache.blocks.reserve(20)
    for _ in range(2):
        read(cache, range(0, 160, 2)[:40])
    assert cache.loads == 20


@pytest.mark.parametrize(("rows", "count"), [(1, 8), (10, 2)])
def test_threads_that_miss_the_same_blocks_share_the_decoding(rows, count):
    cache, decoder = cache_of([rows] * count, row_bytes=1 << 20)
    decoder.before = lambda _, both=threading.Barrier(2): both.wait(WAIT)  # noqa: B008
    indices = list(range(rows * count))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read, [cache] * 2, [indices] * 2)) == [indices] * 2
    assert cache.loads == count


def test_a_read_that_waits_for_a_load_that_fails_decodes_the_block_itself():
    cache, decoder = cache_of([2] * 3, row_bytes=1 << 20)
    started, go = threading.Event(), threading.Event()

    def fail_once(blocks):
        if not started.is_set():
            started.set()
            assert go.wait(WAIT)
            raise OSError("block 0")
        go.set()

    decoder.before = fail_once
    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(read, cache, [0])
        assert started.wait(WAIT)
        assert read(cache, [5, 1, 2]) == [5, 1, 2]
        with pytest.raises(OSError, match="block 0"):
            failing.result()
    assert decoder.log == [1, 2, 0]


def test_a_block_in_use_is_not_replaced():
    started, go = threading.Event(), threading.Event()

    def load(blocks, outs):
        for block, (out,) in zip(blocks, outs, strict=True):
            out[:] = block
        if blocks == [0]:
            started.set()
            assert go.wait(WAIT)

    cache = Cache(range(21), [Field((), np.int64)], load, nbytes=20 * CACHE_BYTES // 2)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(read, cache, [0])
        assert started.wait(WAIT)
        assert read(cache, range(1, 20)) == list(range(1, 20))
        go.set()
        assert slow.result() == [0]


@pytest.mark.parametrize("row_bytes", [8, CACHE_BYTES // 6])
def test_a_failed_load_fails_only_the_reads_that_need_it(row_bytes):
    cache, decoder = cache_of([2] * 10, row_bytes=row_bytes)

    def fail(blocks):
        if 3 in blocks:
            raise OSError("block 3")

    decoder.before = fail
    for _ in range(10):
        with pytest.raises(OSError, match="block 3"):
            read(cache, [4, 6, 8])
        assert read(cache, [4, 8, 19]) == [4, 8, 19]
    decoder.before = None
    assert read(cache, range(20)) == list(range(20))


@pytest.mark.parametrize("count", [30, 300])
def test_memory_is_bounded_at_any_size(count):
    def load(blocks, outs):
        for block, (out,) in zip(blocks, outs, strict=True):
            out[:, 0] = block % 256

    field, block_bytes = Field((1 << 16,), np.uint8), 8 << 20
    cache = Cache(np.arange(count + 1) * 128, [field], load)
    out = np.empty((1, 1 << 16), np.uint8)
    tracemalloc.start()
    try:
        for block in range(count):
            cache.read_into(np.array([block * 128]), [out])
            assert out[0, 0] == block % 256
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert CACHE_BYTES < peak < CACHE_BYTES + block_bytes + (1 << 20)


def test_replaced_objects_are_freed():
    alive = weakref.WeakSet()

    def load(blocks, outs):
        for (out,) in outs:
            out[0] = threading.Event()
            alive.add(out[0])

    cache = Cache(range(101), [Field((), object)], load, nbytes=100 * CACHE_BYTES // 4)
    for index in range(100):
        cache.read_into(np.array([index]), [np.empty(1, object)])
    assert len(alive) == 5
    cache.release()
    assert not alive


def test_it_pickles_without_its_contents():
    cache, decoder = cache_of([10_000] * 2)
    read(cache, [0, 10_000])
    stored = pickle.dumps(cache)
    assert len(stored) < 2000
    copy = pickle.loads(stored)
    copy.load = Decoder([10_000] * 2)
    assert (read(copy, [19_999]), copy.loads) == ([19_999], 1)
    assert decoder.log == [0, 1]
