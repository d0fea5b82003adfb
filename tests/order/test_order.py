"""The order of samples and their random draws."""

import asyncio
import random
import threading
import time

import numpy as np
import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import PATIENCE, Gate, chunks, draw, flat, with_draw


def jitter(value):
    time.sleep(random.random() / 5000)
    return value


@pytest.mark.parametrize("kind", kinds.INDEXED)
def test_the_shuffle_is_the_same_for_every_kind_and_front(front, sync, kind):
    ours, reference = (
        driver.loader(dataset, 4, shuffle=True, seed=5)
        for driver, dataset in [(front, kind(22)), (sync, range(22))]
    )
    assert [front.take(ours), front.take(ours)] == [sync.take(reference), sync.take(reference)]


def test_each_seed_and_epoch_has_its_own_permutation(sync):
    loaders = [sync.loader(range(50), 7, shuffle=True, seed=seed) for seed in range(3)]
    orders = [tuple(flat(sync.take(loader))) for loader in loaders for _ in range(3)]
    assert len(set(orders)) == 9
    assert all(sorted(order) == list(range(50)) for order in orders)


def test_shuffling_comes_before_drop_last(sync):
    loader = sync.loader(range(10), 4, shuffle=True, drop_last=True)
    assert {i for _ in range(10) for i in flat(sync.take(loader))} == set(range(10))


def test_the_first_batch_of_ten_billion_samples_comes_at_once(sync):
    [batch] = sync.take(sync.loader(range(10**10), 64, shuffle=True), 1)
    assert len(set(batch)) == 64
    assert 2**32 < max(batch) < 10**10


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 0}, {"num_workers": 4}, {"num_workers": 2, "prefetch": 1}, {"prefetch": 9}],
    ids=str,
)
def test_workers_and_timing_change_neither_batches_nor_draws(front, sync, options):
    def epochs(driver, read, **options):
        options |= {"transform": with_draw, "batch_transform": lambda batch: (batch, draw())}
        loader = driver.loader(kinds.Indexed(15, read), 2, shuffle=True, **options)
        return [driver.take(loader), driver.take(loader)]

    assert epochs(front, jitter, **options) == epochs(sync, kinds.same)


def test_draws_differ_by_seed_epoch_stage_and_sample(sync):
    def more(draws):
        return np.append(draws, draw())

    draws = []
    for seed in (0, 1):
        dataset = kinds.Indexed(6, draw)
        loader = sync.loader(dataset, 2, seed=seed, transform=[more, more], batch_transform=more)
        draws += flat(sync.take(loader) + sync.take(loader))
    assert len(set(draws)) == len(draws) == 2 * 2 * (6 * 3 + 3)


@pytest.mark.parametrize("kind", [*kinds.PER_SAMPLE, *kinds.STREAMS])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_a_samples_draws_depend_only_on_its_position(front, sync, kind, batch_size):
    ours = front.loader(kind(12, draw), batch_size, transform=with_draw)
    reference = sync.loader(kinds.Indexed(12, draw), 3, transform=with_draw)
    assert flat(front.take(ours)) == flat(sync.take(reference))


@pytest.mark.parametrize("kind", [k for k in kinds.INDEXED if k not in kinds.PER_SAMPLE])
def test_a_batched_read_draws_as_its_first_sample(sync, kind):
    alone = flat(sync.take(sync.loader(kinds.Indexed(9, draw), 1)))
    assert [batch[0] for batch in sync.take(sync.loader(kind(9, draw), 3))] == alone[::3]


def test_draws_continue_across_an_await(front, sync):
    async def read(_):
        first = draw()
        await asyncio.sleep(0)
        return [first, draw()]

    expected = sync.take(sync.loader(kinds.Indexed(8, lambda _: [draw(), draw()]), 4))
    assert front.take(front.loader(kinds.Awaiting(8, read), 4)) == expected
    assert all(first != second for first, second in flat(expected))


@pytest.mark.parametrize("num_workers", [0, None])
def test_rng_is_unseeded_outside_the_loader(sync, num_workers):
    def consumers_draws():
        loader = sync.loader(kinds.Indexed(4, draw), 2, num_workers=num_workers)
        return {draw() for _ in loader}

    assert not consumers_draws() & consumers_draws()


def test_out_of_order_a_slow_batch_is_overtaken(front):
    with Gate(0) as gate:
        loader = front.loader(kinds.Indexed(12, gate), 2, num_workers=2, in_order=False)
        batches = front.iter(loader)
        early = [next(batches).tolist() for _ in range(5)]
    assert sorted(early) == chunks(range(2, 12), 2)
    assert [batch.tolist() for batch in batches] == [[0, 1]]


@pytest.mark.parametrize("kind", kinds.ALL)
def test_in_order_false_changes_only_the_order_of_batches(front, kind):
    def batches(**options):
        loader = front.loader(kind(21), 2, transform=lambda x: with_draw(jitter(x)), **options)
        return sorted(front.take(loader))

    assert batches(in_order=False, num_workers=3) == batches()


@pytest.mark.parametrize(
    "sampler", [[3, 3, 0, 9, 1], (3, 3, 0, 9, 1), np.array([3, 3, 0, 9, 1], np.uint8)], ids=type
)
def test_any_sequence_of_indices_is_a_sampler(front, sampler):
    loader = front.loader(range(10), 2, sampler=sampler)
    assert len(loader) == 3
    assert front.take(loader) == front.take(loader) == [[3, 3], [0, 9], [1]]


def test_an_endless_sampler_is_read_lazily(front):
    class Cycle:
        def __iter__(self):
            while True:
                yield from range(3)

    loader = front.loader(range(3), 2, sampler=Cycle())
    assert front.take(loader, 3) == [[0, 1], [2, 0], [1, 2]]
    with pytest.raises(TypeError):
        len(loader)


def test_a_sampler_is_told_each_epoch(front):
    class Rotating:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(np.roll(range(3), -self.epoch))

    loader = front.loader(range(3), 3, sampler=Rotating())
    assert front.take(loader) + front.take(loader) == [[0, 1, 2], [1, 2, 0]]
    loader.set_epoch(5)
    assert front.take(loader) == [[2, 0, 1]]


async def test_a_slow_sampler_does_not_block_the_loop():
    loop_ran = threading.Event()

    class Slow:
        def __iter__(self):
            loop.call_soon_threadsafe(loop_ran.set)
            yield int(loop_ran.wait(PATIENCE))

    loop = asyncio.get_running_loop()
    async with al.DataLoader(range(2), sampler=Slow()) as loader:
        assert [batch.tolist() async for batch in loader] == [[1]]


@pytest.mark.parametrize("kind", kinds.INDEXED)
def test_a_batch_sampler_sets_each_batch(sync, kind):
    batches = [[4], [0, 1, 2], [5, 5]]
    loader = sync.loader(kind(6), batch_sampler=batches)
    assert len(loader) == 3
    assert sync.take(loader) == batches


def test_a_batch_sampler_may_reuse_its_list(sync):
    class Frugal:
        def __iter__(self):
            batch = [0, 0]
            for index in range(6):
                batch[:] = index, index
                yield batch

    assert sync.take(sync.loader(range(6), batch_sampler=Frugal())) == [[i, i] for i in range(6)]


def test_our_samplers_give_the_loader_their_own_order(sync):
    sampler = al.samplers.Random(20, seed=3)
    loader = sync.loader(range(20), 6, sampler=al.samplers.Random(20, seed=3))
    assert [flat(sync.take(loader)) for _ in range(2)] == [list(sampler), list(sampler)]
