import gc
from dataclasses import astuple

import pytest

from asyncloader.errors import OutOfMemory
from asyncloader.memory import HostMemory, Limited, Pooled, Tracked
from tests.memory.test_resources import FakeGpu

MIB = 1 << 20


@pytest.fixture
def upstream():
    """Counts, and holds no real memory."""
    return Tracked(FakeGpu())


def cycle(resource, *sizes):
    for buffer in [resource.allocate(size) for size in sizes]:
        resource.deallocate(buffer)


def test_tracked_counts_an_allocation_and_its_return():
    tracked = Tracked(HostMemory())
    buffer = tracked.allocate(1024, alignment=64)
    before = tracked.stats
    tracked.deallocate(buffer)
    after = tracked.stats
    assert (before.current_bytes, before.peak_bytes, before.total_bytes) == (1024, 1024, 1024)
    assert (before.allocations, before.deallocations) == (1, 0)
    assert astuple(after) == (0, 1024, 1024, 1, 1)


def test_the_peak_is_the_most_held_at_once(upstream):
    cycle(upstream, 10, 20)
    cycle(upstream, 25)
    assert (upstream.stats.peak_bytes, upstream.stats.total_bytes) == (30, 55)


def test_limited_serves_up_to_its_limit_and_again_after_a_return(upstream):
    limited = Limited(upstream, 1000)
    first = limited.allocate(600)
    with pytest.raises(OutOfMemory, match=r"401 bytes on cuda:1: 600 of the limit of 1,000"):
        limited.allocate(401)
    limited.allocate(400)
    limited.deallocate(first)
    limited.allocate(600)
    assert upstream.stats.peak_bytes == 1000


def test_the_pool_reuses_the_block_returned_last():
    pool = Pooled(HostMemory())
    first, second = pool.allocate(1000), pool.allocate(1000)
    pool.deallocate(second)
    pool.deallocate(first)
    assert [pool.allocate(990).ptr, pool.allocate(1010).ptr] == [first.ptr, second.ptr]


def test_a_block_is_not_reused_for_a_stricter_alignment():
    pool = Pooled(FakeGpu())
    cycle(pool, 1000)
    assert pool.allocate(1000, alignment=4096).ptr % 4096 == 0


def test_size_classes_waste_less_than_an_eighth(upstream):
    pool = Pooled(upstream, max_idle_bytes=0)
    for nbytes in [*range(1, 3000), *(2**bits + step for bits in range(12, 40) for step in (0, 1))]:
        buffer = pool.allocate(nbytes)
        assert 0 <= upstream.stats.current_bytes - nbytes < max(nbytes / 8, 64)
        pool.deallocate(buffer)


def test_the_stalest_blocks_go_first(upstream):
    pool = Pooled(upstream, max_idle_bytes=7 * MIB)
    for size in (1, 2, 4, 1, 1.5):
        cycle(pool, int(size * MIB))
    assert upstream.stats.current_bytes == (4 + 1 + 1.5) * MIB


def test_a_block_over_the_bound_does_not_flush_the_others(upstream):
    pool = Pooled(upstream, max_idle_bytes=2 * MIB)
    cycle(pool, MIB, 4 * MIB)
    assert upstream.stats.current_bytes == MIB


def test_a_steady_flow_of_large_batches_is_allocated_once(upstream):
    pool = Pooled(upstream)
    for _ in range(300):
        cycle(pool, *[150_000_000] * 12)
        cycle(pool, 110_000_000)  # an epoch's short last batch
    assert (upstream.stats.allocations, upstream.stats.deallocations) == (13, 0)


def test_ragged_batches_do_not_hoard(upstream):
    pool = Pooled(upstream)
    for size in range(1, 200):
        cycle(pool, size * MIB)
    assert upstream.stats.current_bytes <= 208 * MIB * 1.25 + 32 * MIB


def test_an_old_peak_is_forgotten(upstream):
    pool = Pooled(upstream)
    cycle(pool, *[MIB] * 500)
    assert upstream.stats.current_bytes == 500 * MIB
    for _ in range(2048):
        cycle(pool, MIB)
    assert upstream.stats.current_bytes == 33 * MIB
    assert upstream.stats.allocations == 500


def test_release_returns_idle_blocks_only(upstream):
    pool = Pooled(upstream)
    pool.allocate(1024)
    cycle(pool, 1024, 2048, 0)
    pool.release()
    assert (upstream.stats.current_bytes, upstream.stats.deallocations) == (1024, 3)


def test_a_dropped_pool_returns_its_blocks(upstream):
    cycle(Pooled(upstream), 1024, 2048)
    assert (upstream.stats.peak_bytes, upstream.stats.current_bytes) == (3072, 0)


def test_a_pool_collected_together_with_its_last_user_returns_everything(upstream):
    class Lease:
        def __init__(self, pool):
            self.cycle, self.pool, self.buffer = self, pool, pool.allocate(1024)

        def __del__(self):
            self.pool.deallocate(self.buffer)

    Lease(Pooled(upstream))
    gc.collect()
    assert (upstream.stats.peak_bytes, upstream.stats.current_bytes) == (1024, 0)


def test_idle_blocks_make_way_when_upstream_is_full(upstream):
    pool = Pooled(Limited(upstream, 5000))
    cycle(pool, 2048, 2048)
    cycle(pool, 4000)
    assert upstream.stats.current_bytes == 4096


def test_a_pool_serves_all_of_its_upstreams_limit(upstream):
    pool = Pooled(Limited(upstream, 1_000_001))
    cycle(pool, 500)
    cycle(pool, 1_000_001)
    with pytest.raises(OutOfMemory, match="1,000,002 bytes"):
        pool.allocate(1_000_002)  # the same class, but the exact block would be too small
