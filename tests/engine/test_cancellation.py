"""Cancellation at random moments loses no batch and leaks nothing."""

import asyncio
import random

import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import FRONTS, Front, chunks, other_tasks, our_threads, saved

psutil = pytest.importorskip("psutil")


async def attempt(batches, moment):
    """The next batch, or None if the cancellation came first."""

    async def wait():
        return await anext(batches)

    task = asyncio.create_task(wait())
    for _ in range(moment.choice([0, 1, 2, 3, 5, 20])):
        await asyncio.sleep(moment.choice([0] * 20 + [0.0001]))
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result().tolist()


def random_options(moment):
    return {
        "num_workers": moment.choice([None, 0, 3]),
        "prefetch": moment.choice([None, 1, 5]),
        "transform": moment.choice([None, kinds.same]),
    }


@pytest.mark.parametrize("name", [name for name in FRONTS if name != "plain"])
@pytest.mark.parametrize("kind", kinds.ALL)
def test_cancelled_waits_lose_no_batch(name, kind):
    async def run(moment):
        loader = front.loader(kind(31), 2, **random_options(moment))
        batches, seen = aiter(loader), []
        while loader.position != (1, 0):
            assert loader.position == (0, len(seen))
            if (batch := await attempt(batches, moment)) is not None:
                seen.append(batch)
        assert seen == chunks(range(31), 2)
        assert await anext(batches, None) is None

    with Front(name) as front:
        for seed in range(3):
            front.run(run(random.Random(f"{name} {kind.__name__} {seed}")))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("kind", [*kinds.INDEXED, *kinds.RESUMABLE_STREAMS])
async def test_a_cancelled_run_leaks_nothing_and_resumes_exactly(kind, background):
    async def train(loader):
        async with loader:
            async for batch in loader:
                seen.append(batch.tolist())

    moment = random.Random(f"{kind.__name__} {background}")
    before = our_threads(), psutil.Process().num_fds()
    seen, state = [], al.DataLoader(kind(61), 2).state_dict()
    while True:
        loader = al.DataLoader(kind(61), 2, background=background, **random_options(moment))
        loader.load_state_dict(state)
        task = asyncio.create_task(train(loader))
        for _ in range(moment.randrange(25)):
            await asyncio.sleep(moment.choice([0] * 10 + [0.0001]))
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None
        assert (our_threads(), psutil.Process().num_fds()) == before
        assert not other_tasks()
        state = saved(loader)
        if loader.position == (1, 0):
            break
    assert seen == chunks(range(61), 2)
