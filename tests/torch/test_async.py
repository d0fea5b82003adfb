"""`async for` over torch's kind of loader."""

import asyncio
import threading

import pytest
import torch

from asyncloader.torch import DataLoader
from tests.torch.programs import Counting, Noisy, plain, seed


async def test_it_gives_the_batches_and_draws_of_a_plain_loop():
    seed()
    expected = [(plain(b), torch.rand(())) for b in torch.utils.data.DataLoader(Noisy(), 4, True)]
    seed()
    assert [(plain(b), torch.rand(())) async for b in DataLoader(Noisy(), 4, True)] == expected


async def test_user_code_runs_off_the_loop_in_the_callers_grad_mode():
    def collate(_):
        return threading.current_thread() is threading.main_thread(), torch.is_grad_enabled()

    iterator = aiter(DataLoader(range(2), collate_fn=collate))
    assert await anext(iterator) == (False, True)
    with torch.no_grad():
        assert await anext(iterator) == (False, False)


async def test_a_cancelled_wait_consumes_nothing():
    entered, gate = threading.Event(), threading.Event()

    def collate(samples):
        if samples == [2, 3]:
            entered.set()
            gate.wait()
        return samples

    loader, resumed = (DataLoader(Counting(6), 2, collate_fn=collate) for _ in range(2))
    iterator = aiter(loader)
    assert await anext(iterator) == [0, 1]
    waiting = asyncio.ensure_future(anext(iterator))
    await asyncio.to_thread(entered.wait)
    waiting.cancel()
    await asyncio.wait([waiting])
    resumed.load_state_dict(loader.state_dict())
    gate.set()
    assert [batch async for batch in iterator] == list(resumed) == [[2, 3], [4, 5]]


async def test_an_error_arrives_as_itself_and_the_loop_goes_on():
    iterator = aiter(DataLoader([7], sampler=[1, 0]))
    with pytest.raises(IndexError):
        await anext(iterator)
    assert [batch.item() async for batch in iterator] == [7]


async def test_tasks_that_share_an_iterator_get_each_batch_once():
    async def drain():
        return [batch.item() async for batch in iterator]

    iterator = aiter(DataLoader(range(20)))
    first, second = await asyncio.gather(drain(), drain())
    assert sorted(first + second) == list(range(20))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
async def test_the_state_follows_the_loop_after_one_that_was_cancelled(options):
    loader, resumed = (DataLoader(range(4), **options) for _ in range(2))
    waiting = asyncio.ensure_future(anext(aiter(loader)))
    await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.wait([waiting])
    iterator = iter(loader)
    assert [next(iterator).item() for _ in range(3)] == [0, 1, 2]
    resumed.load_state_dict(loader.state_dict())
    assert [[batch.item() async for batch in resumed] for _ in range(2)] == [[3], [0, 1, 2, 3]]
