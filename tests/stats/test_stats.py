"""What `stats()` counts."""

import asyncio
import time

import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import Gate, eventually

HOLD = 0.05


@pytest.mark.parametrize("kind", kinds.ALL)
def test_stats_count_every_stage_over_all_epochs(front, kind):
    loader = front.loader(kind(10), 4)
    front.take(loader)
    first = loader.stats()
    front.take(loader)
    for stats, epochs in [(first, 1), (loader.stats(), 2)]:
        assert list(stats.stages) == ["sampler", "fetch", "collate", "transfer"]
        stages = list(stats.stages.values())[kind in kinds.STREAMS :]  # a stream has no sampler
        counts = {(stage.items, stage.batches) for stage in stages}
        assert counts == {(10 * epochs, 3 * epochs)}
        assert stats.stages["fetch"].busy > 0
        assert not stats.skipped


def test_stats_show_the_queue_before_a_stuck_stage(sync):
    with Gate(1) as gate:
        loader = sync.loader(kinds.Indexed(99, gate), 1, prefetch=5)
        batches = iter(loader)
        next(batches)
        eventually(lambda: loader.stats().stages["fetch"].queue_depth == 4)
        assert 4 <= loader.stats().stages["fetch"].peak_queue_depth <= 5


def test_the_plan_shows_one_hop_for_fetch_and_collate():
    plan = al.DataLoader(kinds.Indexed(9), num_workers=4).stats().plan
    assert plan.startswith("sampler | fetch+collate")
    assert plan.count("thread") == 1
    assert "(4 threads)" in plan


def test_the_table_has_the_plan_and_every_stage_and_ends_with_the_verdict(sync):
    loader = sync.loader(range(6))
    sync.take(loader)
    stats = loader.stats()
    lines = str(stats).splitlines()
    assert lines[0] == f"plan: {stats.plan}; prefetch {stats.prefetch}"
    assert lines[1] == f"kernel: {stats.kernel}"
    assert [line.split()[0] for line in lines[3:8]] == [*stats.stages, "consumer"]
    assert lines[-1] == f"bottleneck: {stats.bottleneck}; {stats.advice}"


def hold(sample):
    time.sleep(HOLD)
    return sample


async def hold_the_loop(sample):
    await asyncio.sleep(0)
    return hold(sample)


class HoldingStream:
    async def __aiter__(self):
        yield hold(0)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        ([0], {"transform": hold_the_loop}),
        ([0], {"batch_transform": hold_the_loop}),
        ([0], {"transform": hold, "num_workers": 0}),
        (HoldingStream(), {}),
    ],
)
async def test_code_that_blocks_the_loop_shows_as_a_stall(dataset, options):
    async with al.DataLoader(dataset, **options) as loader:
        assert len([batch async for batch in loader]) == 1
        assert loader.stats().worst_stall >= HOLD


async def test_a_plain_loop_inside_a_running_one_stalls_it_while_it_waits():
    with al.DataLoader([0, 1], transform=hold, prefetch=1) as loader:
        started = time.perf_counter()
        assert len(list(loader)) == 2
        assert HOLD / 2 <= loader.stats().worst_stall <= time.perf_counter() - started


def test_without_a_loop_nothing_can_stall(sync):
    loader = sync.loader([0], transform=hold_the_loop)
    sync.take(loader)
    assert loader.stats().worst_stall == 0


@pytest.mark.parametrize("background", [False, True])
async def test_waits_and_the_consumers_own_step_are_no_stall(background):
    pause = 0.4

    def block(sample):
        time.sleep(pause)
        return sample

    async def elsewhere(sample):
        return block(sample) if background else await asyncio.sleep(pause, sample)

    async with al.DataLoader([0], transform=[block, elsewhere], background=background) as loader:
        async for batch in loader:
            block(batch)
        assert 0 < loader.stats().worst_stall < pause
