"""When workers start and end, and what they see of the loader's process."""

import asyncio
import gc
import os
import random
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import asyncloader as al
from asyncloader._workers.process import forkserver
from tests.loader import kinds
from tests.loader.support import eventually, flat, our_threads, plain
from tests.workers.process.support import WORKERS, FileGate, both, children, is_gone, processes


def footprint():
    gc.collect()
    maps = psutil.Process().memory_maps(grouped=False) if sys.platform == "linux" else []
    shared = [entry.addr for entry in maps if "memfd:asyncloader" in entry.path]
    lines = sum(server.retire.alive for server in forkserver._servers)
    return children(), psutil.Process().num_fds() - lines, our_threads(), shared


def test_the_constructor_starts_nothing(executor):
    before = footprint()
    loader = processes(range(9))
    assert footprint() == before
    assert (loader.options.executor, loader.options.num_workers) == (executor, 2)
    assert "(2 processes)" in loader.stats().plan


def test_no_workers_means_this_process():
    with processes(range(1), transform=lambda _: os.getpid(), num_workers=0) as loader:
        assert plain(list(loader)) == [[os.getpid()]]


@pytest.mark.parametrize("end", ["close", "aclose", "drop"])
@both
def test_nothing_is_left(end):
    before = footprint()
    loader = processes(range(99), transform=lambda i: np.full(1 << 16, i))
    assert len(list(loader)) == 99
    next(batches := iter(loader))
    eventually(lambda: len(children() - before[0]) == 3)
    family = children() - before[0]
    if end == "drop":
        del loader, batches
    else:
        loader.close() if end == "close" else asyncio.run(loader.aclose())
        assert len(children() - before[0]) <= 1  # the supervisor may still be on its way out
    eventually(lambda: footprint() == before and all(map(is_gone, family)))


@both
def test_a_loader_can_be_closed_as_its_workers_start_and_used_again():
    before = children()
    with processes(range(4), 2) as loader:

        async def begin():
            waiting = asyncio.ensure_future(anext(aiter(loader)))
            while children() == before:
                await asyncio.sleep(0)
            waiting.cancel()
            await loader.aclose()

        asyncio.run(begin())
        eventually(lambda: children() == before)
        assert plain(list(loader)) == [[0, 1], [2, 3]]


@both
def test_what_a_worker_started_ends_with_it():
    def start(_):
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid

    with processes(range(2), None, transform=start, prefetch=1) as loader:
        helper = psutil.Process(next(batches := iter(loader)))
        assert len(list(batches)) == 1
    eventually(lambda: is_gone(helper))


def test_workers_and_their_copies_last_until_the_dataset_changes(sync):
    class Counting:
        def __init__(self):
            self.reads, self.shift, self.table = 0, 0, np.zeros(1 << 16, np.int64)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            self.reads += 1
            return os.getpid(), self.reads, self.shift + self.table[-1]

    dataset = Counting()
    loader = sync.loader(dataset, 2, executor="process", num_workers=1)
    [(pids, reads, _)] = sync.take(loader)
    assert reads == [1, 2] and os.getpid() not in pids
    assert sync.take(loader) == [(pids, [3, 4], [0, 0])]
    dataset.shift = 5
    assert sync.take(loader) == [(pids, [1, 2], [5, 5])]
    dataset.table[-1] = 10
    assert sync.take(loader) == [(pids, [1, 2], [15, 15])]


@both
def test_a_dataset_may_grow_and_a_closure_change_between_epochs(sync, warm):
    samples, scale = [1, 2], 1
    loader = sync.loader(samples, 2, transform=lambda sample: sample * scale, **WORKERS)
    assert sync.take(loader) == [[1, 2]]
    samples.append(3)
    scale = 10
    assert sync.take(loader) == [[10, 20], [30]]


@both
def test_workers_load_at_the_same_time(tmp_path, warm):
    def meet(_):
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.005)
        return os.getpid()

    with processes(range(4), None, transform=meet) as loader:
        assert len(set(loader)) == 2
        stats = loader.stats()
    assert stats.stages["fetch"].items == 4 and stats.stages["fetch"].busy > 0


def test_a_worker_leaves_a_batch_that_is_no_longer_wanted(tmp_path):
    gate, indices = FileGate(tmp_path, 3), list(range(6))
    hook = gate.hook()

    def read(index):
        (tmp_path / f"read{index}").touch()
        return hook(index)

    dataset, options = kinds.Indexed(6, read), {"num_workers": 1, "prefetch": 1}
    with processes(dataset, 3, sampler=indices, **options) as loader:
        batches = iter(loader)
        next(batches)
        gate.held_worker()
        del batches, indices[1:]
        gate.open()
        assert plain(list(loader)) == [[0]]
    assert sorted(path.name for path in tmp_path.glob("read*")) == [f"read{i}" for i in range(4)]


LOCK = threading.Lock()


def locking(index):
    with LOCK:
        return index


def test_a_lock_held_here_is_free_in_a_worker():
    with LOCK, processes(range(4), 4, transform=locking) as loader:
        assert plain(list(loader)) == [[0, 1, 2, 3]]


@both
def test_a_streams_reader_stays_here(warm):
    stream = (os.getpid() for _ in range(1))
    with processes(stream, None, transform=lambda reader: (reader, os.getpid())) as loader:
        [(reader, worker)] = loader
    assert reader == os.getpid() != worker


def test_a_worker_has_the_arguments_folder_and_environment_of_the_start(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["train.py", "--size", "é"])
    monkeypatch.setenv("DATA_ROOT", "here")
    monkeypatch.chdir(tmp_path)

    def look(_):
        return sys.argv, os.environ["DATA_ROOT"], os.getcwd()

    with processes(range(1), None, transform=look) as loader:
        assert list(loader) == [look(0)]


@both
def test_a_default_timeout_for_sockets_does_not_reach_the_workers_channels():
    class Impatient(kinds.Indexed):
        def __getitem__(self, index):
            socket.setdefaulttimeout(1e-6)
            return self.read

    socket.setdefaulttimeout(1e-6)
    try:
        with processes(dataset := Impatient(4), 4, num_workers=1) as loader:
            for dataset.read in range(3):
                assert plain(list(loader)) == [[dataset.read] * 4]
    finally:
        socket.setdefaulttimeout(None)


def test_global_generators_follow_the_batch_and_not_the_worker(sync):
    def draws(_):
        time.sleep(int.from_bytes(os.urandom(1)) / 200_000)
        return [random.random(), np.random.random(), al.rng().random()]

    def loader(count, **options):
        options |= {"executor": "process", "num_workers": count}
        return sync.loader(range(40), 4, transform=draws, **options)

    one, four = loader(1), loader(4)
    epochs = [sync.take(one), sync.take(one)]
    assert [sync.take(four), sync.take(four)] == epochs
    four.set_epoch(1)
    sync.take(four, 3)
    one.load_state_dict(four.state_dict())
    assert sync.take(one) == epochs[1][3:]
    other_seed = sync.take(loader(1, seed=1))
    assert len(set(flat(flat(flat([*epochs, other_seed]))))) == 3 * 40 * 3
