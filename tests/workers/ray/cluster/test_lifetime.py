"""When actors come and go, and how much they are given."""

import gc
import json
import time

import psutil
import pytest

import asyncloader as al
from asyncloader.errors import UsageError
from tests.workers.ray import local
from tests.workers.ray.cluster.support import ReadLog, Rows, Stuck, eventually


def are_gone(pids):
    return not any(map(psutil.pid_exists, pids))


def test_actors_stay_between_epochs_and_end_on_close(sync, tmp_path):
    log = ReadLog(tmp_path)
    loader = sync.loader(Rows(40, log), 4, executor=al.RayExecutor(2))
    eventually(lambda: sync.take(loader) and len(log.pids) == 2)
    pids, kept = log.pids, iter(loader)
    next(kept)
    for count in (3, None, None):
        sync.take(loader, count)
    assert log.pids == pids and all(map(psutil.pid_exists, pids))
    loader.close()
    eventually(lambda: are_gone(pids))
    assert len(sync.take(loader)) == 10


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_a_stuck_actor_ends_with_its_loader(tmp_path, ending, no_grace):
    log = Stuck(tmp_path, index=4)
    loader = al.DataLoader(Rows(40, log), 4, executor=al.RayExecutor(1), prefetch=1)
    batches = iter(loader)
    next(batches)
    eventually(lambda: 4 in log.indices)
    if ending == "close":
        with pytest.warns(RuntimeWarning, match=r"killed a Ray actor.*sample 4, sample 5"):
            loader.close()
    else:
        del loader, batches
        gc.collect()
    eventually(lambda: are_gone(log.pids))


def test_prefetch_bounds_the_work_under_a_slow_consumer(sync, tmp_path):
    log = ReadLog(tmp_path)
    loader = sync.loader(Rows(400, log), 4, executor=al.RayExecutor(1), prefetch=5)
    batches = iter(loader)
    for taken in range(1, 4):
        next(batches)
        allowed = 4 * (taken + 5)
        eventually(lambda allowed=allowed: len(log.indices) >= allowed)
        time.sleep(0.2)  # time for a read too many; a slow machine can only miss it
        assert sorted(log.indices) == list(range(allowed))


def test_the_timeline_is_on_our_clock_whatever_the_actor_has(sync, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nreal = time.perf_counter\ntime.perf_counter = lambda: real() + 1e6\n"
    )
    elsewhere = {"runtime_env": {"env_vars": {"PYTHONPATH": f"{tmp_path}:{local.ROOT}"}}}
    executor = al.RayExecutor(1, actor_options=elsewhere)
    loader = sync.loader(range(8), 2, transform=lambda _: time.perf_counter(), executor=executor)
    before = time.perf_counter()
    with loader.trace(tmp_path / "trace.json"):
        readings = sync.take(loader)
    elapsed = time.perf_counter() - before
    assert readings[0][0] > before + 1e5
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    # As the estimate of its clock improves, spans may overlap and so take several rows.
    rows = {e["tid"] for e in events if e["args"].get("name", "").startswith("worker 0")}
    spans = [event for event in events if event["ph"] == "X"]
    assert [span["name"] for span in spans if span["tid"] in rows].count("fetch") == 4
    starts = [span["ts"] for span in spans]
    assert max(starts) - min(starts) <= 1e6 * elapsed


def test_no_cluster_is_started_for_the_user_and_a_new_one_is_used(sync, tmp_path, ray_home):
    import ray

    log = Stuck(tmp_path, index=4)
    loader = sync.loader(Rows(40, log), 4, executor=al.RayExecutor(1), prefetch=1)
    batches = iter(loader)
    next(batches)
    eventually(lambda: 4 in log.indices)
    ray.shutdown()
    try:
        with pytest.raises(UsageError, match=r"ray\.shutdown\(\) was called"):
            next(batches)
        with pytest.raises(UsageError, match=r"Call ray\.init\(\) before"):
            sync.take(sync.loader(range(4), executor=al.RayExecutor(1)))
        assert not ray.is_initialized()
    finally:
        local.start(ray_home)
    loader.load_state_dict(loader.state_dict())
    assert [batch[0] for batch in sync.take(loader)] == [
        list(range(start, start + 4)) for start in range(4, 40, 4)
    ]
