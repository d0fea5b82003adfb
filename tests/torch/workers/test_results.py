import multiprocessing

import pytest
import torch
from torch.utils.data import get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from asyncloader.torch import DataLoader
from tests.torch.workers.support import (
    Calling,
    Counted,
    Noisy,
    Stream,
    assert_like_torch,
    outcomes,
)


@pytest.mark.parametrize("persistent", [False, True])
def test_batches_draws_and_errors_are_torchs_also_after_a_break(persistent):
    found = assert_like_torch(
        Noisy(bad={1, 20}),
        (1000, 1, 1000),
        batch_size=3,
        shuffle=True,
        persistent_workers=persistent,
    )
    assert len(found) == 8 and KeyError in found


@pytest.mark.parametrize(("size", "drop_last"), [(None, False), (2, False), (3, True)])
def test_each_worker_batches_its_own_stream(size, drop_last):
    assert_like_torch(Stream(), batch_size=size, drop_last=drop_last, persistent_workers=drop_last)


def test_a_data_pipe_is_shuffled_and_sharded():
    pipe = IterableWrapper(range(20)).shuffle().sharding_filter()
    found = assert_like_torch(pipe, batch_size=None, persistent_workers=True)
    assert sorted(found) == list(range(20)) != found


def test_worker_init_fn_sees_the_workers_copy():
    def initialize(worker):
        get_worker_info().dataset.function = lambda _: (worker, torch.get_num_threads())

    assert_like_torch(Calling(None), (1000,), worker_init_fn=initialize)


def test_the_sampler_runs_ahead_by_prefetch_factor():
    drawn = []
    sampler = (drawn.append(key) or key for key in range(20))
    batches = iter(DataLoader(range(20), sampler=sampler, num_workers=2, prefetch_factor=3))
    assert len(drawn) == 6
    next(batches)
    assert len(drawn) == 7


def test_large_keys_do_not_wait_for_a_busy_worker():
    gate = multiprocessing.Event()
    keys = [bytes([n]) * 2_000_000 for n in range(4)]
    dataset = Calling(lambda key: gate.wait(60) and key[0])
    batches = iter(DataLoader(dataset, None, sampler=keys, num_workers=1))
    gate.set()
    assert list(batches) == [0, 1, 2, 3]


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch has no in_order")
def test_out_of_order_batches_pass_a_slow_one():
    gate = multiprocessing.Event()
    dataset = Calling(lambda key: key if key or gate.wait(60) else None)
    batches = iter(DataLoader(dataset, None, num_workers=2, in_order=False))
    first = [next(batches) for _ in range(6)]
    gate.set()
    assert (first, list(batches)) == ([1, 3, 4, 5, 6, 7], [0, 2])


def test_iterators_of_one_loader_are_independent():
    loader = DataLoader(range(6), None, num_workers=2)
    assert list(zip(loader, loader, strict=True)) == [(n, n) for n in range(6)]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessings_objects_reach_the_workers(method):
    dataset = Counted(multiprocessing.get_context(method))
    torch.manual_seed(0)
    found = outcomes(DataLoader(dataset, 2, num_workers=2, multiprocessing_context=method))
    torch.manual_seed(0)
    assert found == outcomes(torch.utils.data.DataLoader(Noisy(6), 2, num_workers=2))
    assert dataset.count.value == dataset.seen.sum() == 6
    assert sorted(dataset.keys.get(timeout=60) for _ in range(6)) == list(range(6))


async def test_async_for_gives_the_same_batches():
    assert [n async for n in DataLoader(range(9), None, num_workers=2)] == list(range(9))
