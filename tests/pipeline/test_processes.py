"""`map` with an `executor`."""

import os
import signal
import threading

import numpy as np
import psutil
import pytest

import asyncloader as al
from asyncloader.errors import WorkerError
from tests.loader.support import saved

pytestmark = pytest.mark.parametrize("executor", ["process", "fork"])


def draws(executor=None, source=range(6), **options):
    pipeline = al.Pipeline(source).flat_map(lambda n: [n, n])
    return pipeline.map(lambda _: al.rng().random(), executor=executor, **options)


def test_draws_are_those_of_threads_and_differ_between_items_and_passes(executor):
    with draws() as threads, draws(executor, concurrency=2) as processes:
        processes.load_state_dict(saved(threads))
        expected = list(threads) + list(threads)
        assert len(set(expected)) == 24
        seen = [*processes, next(iter(processes))]
        processes.load_state_dict(saved(processes))
        assert seen + list(processes) == expected


def test_draws_follow_a_loaders_seed_and_epoch(executor):
    def drawn(executor, seed, epoch):
        loader = al.DataLoader(np.arange(2), 1, seed=seed)
        loader.set_epoch(epoch)
        with draws(executor, loader) as pipeline:
            return list(pipeline)

    assert drawn(executor, 1, 3) == drawn(None, 1, 3) != drawn(None, 2, 3)
    assert drawn(None, 1, 3) != drawn(None, 1, 4)


async def test_results_are_kept_whole_and_the_workers_end(executor):
    buffer = np.zeros(50_000, np.int64)

    def fill(number):
        buffer[:] = number
        return {"array": buffer, "pid": os.getpid(), "rest": [None, "text", number]}

    async with al.Pipeline(range(40)).map(fill, concurrency=2, executor=executor) as pipeline:
        items = [item async for item in pipeline]
        assert pipeline.stats().stages["fill"].busy > 0
    assert [set(item["array"].tolist()) for item in items] == [{n} for n in range(40)]
    assert items[7]["rest"] == [None, "text", 7]
    assert not any(psutil.pid_exists(item["pid"]) for item in items)


def test_an_error_arrives_as_itself_and_can_be_skipped(executor):
    async def invert(number):
        return 12 // (number % 4)

    pipeline = al.Pipeline(range(1, 20)).map(invert, executor=executor, on_error=al.Skip(1))
    seen = []
    with pipeline, pytest.raises(ZeroDivisionError) as caught:
        seen.extend(pipeline)
    assert seen == [12, 6, 4] * 2
    assert "step 1, map(invert), at item 7" in "".join(caught.value.__notes__)
    assert [skipped.index for skipped in pipeline.stats().skipped] == [3]


def test_a_death_is_not_skipped_and_a_resume_goes_on(executor, tmp_path):
    (order := tmp_path / "die").touch()

    def work(number):
        if number == 3 and order.exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    seen = []
    with al.Pipeline(range(8)).map(work, executor=executor, on_error=al.Skip()) as pipeline:
        with pytest.raises(WorkerError, match="killed by signal 9"):
            seen.extend(pipeline)
        assert seen == [0, 1, 2]
        pipeline.load_state_dict(saved(pipeline))
        assert list(pipeline) == [3, 4, 5, 6, 7]


def test_a_result_that_cannot_be_pickled_is_not_skipped(executor):
    pipeline = al.Pipeline([0]).map(
        lambda _: threading.Lock(), executor=executor, on_error=al.Skip()
    )
    with pipeline, pytest.raises(WorkerError, match="cannot be pickled"):
        list(pipeline)


def test_a_misspelt_executor_is_refused(executor):
    with pytest.raises(ValueError, match="executor must be"):
        al.Pipeline([]).map(abs, executor=executor.upper())
