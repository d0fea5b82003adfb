"""Actors that die, hang or never start."""

import os
import signal
import threading

import pytest

import asyncloader as al
from asyncloader._workers.ray import group
from asyncloader.errors import OptionError, WorkerError
from tests.loader.support import notes
from tests.workers.ray.cluster.support import KillsItself, ReadLog, Rows, Stuck, eventually
from tests.workers.ray.local import CPUS


def test_killed_actors_lose_and_repeat_nothing(sync, tmp_path):
    log = KillsItself(tmp_path, index=40, times=1)
    loader = sync.loader(Rows(120, log), 4, shuffle=True, executor=al.RayExecutor(2))
    threads = sync.loader(Rows(120), 4, shuffle=True)
    assert sync.take(loader) == sync.take(threads)
    assert log.indices.count(40) == 2

    os.kill(log.column(1)[-1], signal.SIGKILL)  # while it is idle
    assert sync.take(loader) == sync.take(threads)


def test_only_the_batch_that_kills_its_actors_runs_out_of_retries(sync, tmp_path):
    log = KillsItself(tmp_path, index=9, times=99)
    loader = sync.loader(Rows(40, log), 4, executor=al.RayExecutor(1, retries=1))
    expected = sync.take(sync.loader(Rows(40), 4))
    seen, error = sync.until_error(loader, WorkerError)
    assert seen == expected[:2]
    assert "actor died on this batch, and retries=1" in str(error)
    assert "sample 8, sample 9, sample 10, sample 11" in notes(error)
    assert log.indices.count(9) >= 2

    log.times = 0
    loader.load_state_dict(loader.state_dict())
    assert sync.take(loader) == expected[2:]


def test_a_stuck_actor_is_passed_over_by_the_next_loop(sync, tmp_path, no_grace, recwarn):
    log = Stuck(tmp_path, index=0)
    loader = sync.loader(Rows(40, log), 4, executor=al.RayExecutor(2), timeout=0.2)
    batches = iter(loader)
    while 0 not in log.indices:
        with pytest.raises(TimeoutError, match=r"fetch stage.*sample 0"):
            next(batches)
    loader.reset()
    batches, seen = iter(loader), []

    def has_all():
        try:
            seen.extend(next(batches)[0].tolist())
        except TimeoutError:
            return False
        return len(seen) == 40

    eventually(has_all)
    assert seen == list(range(40))
    loader.close()  # it warns if the stuck actor has ever answered


def test_actors_without_room_get_no_work_and_waiting_for_all_is_explained(
    sync, tmp_path, monkeypatch, recwarn
):
    log = ReadLog(tmp_path)
    greedy = al.RayExecutor(3, actor_options={"num_cpus": CPUS})
    first = sync.loader(Rows(40, log), 4, executor=greedy)
    expected = sync.take(first)
    assert len(expected) == 10 and len(log.pids) == 1

    monkeypatch.setattr(group, "_PATIENCE", 0.1)
    second, batches = sync.loader(Rows(40), 4, executor=al.RayExecutor(1)), []
    waiting = threading.Thread(target=batches.extend, args=[second], daemon=True)
    waiting.start()
    eventually(lambda: any("No Ray actor has started" in str(w.message) for w in recwarn))
    assert not batches
    first.close()
    waiting.join()
    assert len(batches) == 10


def test_actors_that_cannot_start_say_why(sync, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['asyncloader'] = None\n")
    elsewhere = {"runtime_env": {"env_vars": {"PYTHONPATH": str(tmp_path)}}}
    loader = sync.loader(range(8), executor=al.RayExecutor(1, retries=0, actor_options=elsewhere))
    with pytest.raises(
        WorkerError, match=r"No Ray actor could start.*No module named 'asyncloader"
    ):
        sync.take(loader)


def test_options_that_ray_refuses_fail_in_the_constructor():
    with pytest.raises(OptionError, match=r"actor_options.*num_cups"):
        al.DataLoader(range(8), executor=al.RayExecutor(actor_options={"num_cups": 1}))


def test_a_dataset_that_cannot_be_pickled_is_explained(sync):
    loader = sync.loader(Rows(8, threading.Lock()), executor=al.RayExecutor(1))
    with pytest.raises(TypeError, match="cannot be pickled"):
        sync.take(loader)
