import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from asyncloader.torch import DataLoader
from tests.torch.workers.support import Calling, outcomes, pid


def assert_gone(pids):
    processes = [psutil.Process(each) for each in pids if psutil.pid_exists(each)]
    for _ in range(300):
        processes = psutil.wait_procs(processes, 0.1)[1]
        if not any(is_running(process) for process in processes):
            return
    raise AssertionError(f"{processes} still run")


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_error_holds_the_workers_traceback():
    with pytest.raises(ZeroDivisionError, match=r"(?s)in DataLoader worker process 0.*1 / key"):
        next(iter(DataLoader(Calling(lambda key: 1 / key), num_workers=1)))


def test_what_cannot_be_pickled_is_an_error_in_its_place():
    class LocalError(LookupError):
        pass

    def load(key):
        if key == 1:
            raise LocalError
        return key or threading.Lock()

    loader = DataLoader(Calling(load), None, sampler=[0, 1, threading.Lock(), 3], num_workers=2)
    assert outcomes(loader) == [TypeError, LookupError, TypeError, 3]


def test_a_worker_that_could_not_start_raises_the_cause_for_each_of_its_batches():
    loader = DataLoader(range(4), None, num_workers=2, worker_init_fn=lambda worker: 1 / worker)
    assert outcomes(loader) == [ZeroDivisionError, 1, ZeroDivisionError, 3]


def test_a_dead_worker_is_an_error_until_the_next_loop():
    loader = DataLoader(Calling(pid, 40), None, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    os.kill(worker := next(batches), signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"{worker}\) exited unexpectedly.*signal 9"):
            [next(batches) for _ in range(39)]
    assert len(list(loader)) == 40


def test_workers_need_a_prefetch_factor():
    with pytest.raises(AssertionError, match="prefetch_factor"):
        iter(DataLoader(range(4), num_workers=1, prefetch_factor=0))


def test_a_timeout_loses_no_batch():
    gate = multiprocessing.Event()
    dataset = Calling(lambda key: gate.wait(60) and key, 3)
    batches, found = iter(DataLoader(dataset, None, num_workers=1, timeout=0.05)), []
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.05 seconds"):
        next(batches)
    gate.set()
    while len(found) < 3:
        found += [entry for entry in outcomes(batches, 1) if entry is not RuntimeError]
    assert found == [0, 1, 2]


@pytest.mark.parametrize("persistent", [False, True])
def test_dropping_the_loop_ends_the_workers(persistent):
    batches = iter(DataLoader(Calling(pid, 40), None, num_workers=2, persistent_workers=persistent))
    pids = [next(batches), next(batches)]
    del batches
    assert_gone(pids)


def test_a_loop_that_ended_in_an_error_leaves_no_workers(no_collector):
    def read(key):
        return os.getpid() // (key != 2)

    pids = []
    with pytest.raises(ZeroDivisionError):
        pids.extend(DataLoader(Calling(read, 40), None, num_workers=2))
    assert len(set(pids)) == 2
    assert_gone(pids)


def test_shutdown_workers_ends_persistent_workers_and_the_next_loop_has_new_ones():
    loader = DataLoader(Calling(pid, 40), None, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    pids = [next(batches), next(batches)]
    batches._shutdown_workers()
    assert_gone(pids)
    assert list(batches) == []
    assert len(again := list(loader)) == 40 and not set(again) & set(pids)


SCRIPT = """
import os, time
from asyncloader.torch import DataLoader

class Stuck:
    def __getitem__(self, key):
        time.sleep(key)
        return os.getpid()

if __name__ == "__main__":
    options = dict(batch_size=None, sampler=[0, 600], num_workers=1)
    loaders = [DataLoader(Stuck(), multiprocessing_context=m, **options) for m in ("fork", "spawn")]
    loops = list(map(iter, loaders))
    print(*map(next, loops), flush=True)
    time.sleep(600)
"""


def test_stuck_workers_end_with_a_parent_that_is_killed(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        parent.kill()
    assert len(pids) == 2
    assert_gone(pids)
