"""What workers that are forked from this process inherit, and what they must not."""

import asyncio
import dataclasses
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading

import numpy as np
import psutil
import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import eventually, flat, plain
from tests.workers.process.support import FileGate, children, is_gone


def forked(*arguments, **options):
    return al.DataLoader(*arguments, **{"executor": "fork", "num_workers": 2} | options)


def test_nothing_is_pickled_and_each_loop_has_the_present_state(front, monkeypatch):
    lock = threading.Lock()

    def read(index):
        with lock:
            return index + kinds.shift

    loader = front.loader(kinds.Indexed(4, read), 2, executor="fork", num_workers=2)
    for shift in (0, 10):
        monkeypatch.setattr(kinds, "shift", shift, raising=False)
        assert flat(front.take(loader)) == [shift + index for index in range(4)]


def test_the_workers_end_with_their_loop():
    before = children()
    with forked(range(9)) as loader:
        assert len(list(loader)) == 9
        eventually(lambda: children() == before)


def test_a_call_may_finish_after_its_loop_was_left(tmp_path):
    gate = FileGate(tmp_path, 1)
    hook = gate.hook()

    def read(index):
        (tmp_path / str(hook(index))).touch()

    with forked(range(2), None, transform=read) as loader:
        next(batches := iter(loader))
        worker = gate.held_worker()
        del batches
        gate.open()
        eventually(lambda: is_gone(worker))
    assert (tmp_path / "1").exists()


def test_a_lock_that_a_streams_reader_holds_is_free_in_a_worker():
    lock = threading.Lock()

    def stream():
        with lock:
            yield from range(40)

    with forked(stream(), 4, transform=lambda _: lock.locked()) as loader:
        assert not any(flat(plain(list(loader))))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_worker_has_its_own_position_in_an_open_file(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(9)))
    both_have_sought = multiprocessing.get_context("fork").Barrier(2)

    def read(index):
        began = file.tell()
        file.seek(index)
        both_have_sought.wait()
        return began, file.read(1)[0]

    with open(tmp_path / "rows", "rb", buffering=0) as file:
        file.seek(7)
        with forked([2, 4], None, transform=read) as loader:
            assert list(loader) == [(7, 2), (7, 4)]
        assert file.tell() == 7


@pytest.mark.filterwarnings("ignore:.* is multi-threaded:DeprecationWarning")
def test_each_worker_has_its_own_connection_to_a_manager():
    with multiprocessing.get_context("fork").Manager() as manager:
        squares = manager.list([index**2 for index in range(400)])
        with forked(range(len(squares)), 50, transform=squares.__getitem__) as loader:
            assert flat(plain(list(loader))) == list(squares[:])


def test_classes_keep_their_identity_both_ways():
    @dataclasses.dataclass
    class Record:
        value: object

    class Odd(Exception):
        pass

    def stream():
        yield Record(0)
        yield dataclasses.make_dataclass("Later", ["value"])(1)
        yield Record(2)

    def read(sample):
        if sample.value == 2:
            raise Odd
        made = dataclasses.make_dataclass("Made", ["value"])
        return sample, type(sample) is Record, made(5)

    seen = []
    with forked(stream(), None, transform=read) as loader, pytest.raises(Odd):
        seen.extend((type(a) is Record, a.value, b, c.value) for a, b, c in loader)
    assert seen == [(True, 0, True, 5), (False, 1, False, 5)]


async def test_a_worker_has_none_of_the_programs_signal_handlers_and_a_loop_of_its_own():
    async def look(_):
        await asyncio.sleep(0)
        return signal.getsignal(signal.SIGUSR1), signal.set_wakeup_fd(-1), os.read(0, 1)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, print)
    try:
        async with forked([0], None, transform=look) as loader:
            assert [sample async for sample in loader] == [(signal.SIG_DFL, -1, b"")]
    finally:
        loop.remove_signal_handler(signal.SIGUSR1)
    assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == set()


def test_a_worker_does_not_finalize_the_programs_garbage(no_collector):
    garbage = [tempfile.TemporaryDirectory()]
    garbage.append(garbage)
    folder = garbage[0].name
    del garbage
    with forked([0], transform=lambda _: gc.collect()) as loader:
        list(loader)
    assert os.path.isdir(folder) and not gc.isenabled()
    with pytest.warns(ResourceWarning):
        gc.collect()


def test_torch_computes_in_a_worker_after_its_threads_ran_here():
    torch = pytest.importorskip("torch")
    threads, large = torch.get_num_threads(), torch.ones(1 << 20)
    torch.set_num_threads(2)
    try:
        assert (large + 1).sum() == 2 << 20
        with forked([1], None, transform=lambda n: (large + n).sum().item()) as loader:
            assert list(loader) == [2 << 20]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_a_batch_from_each_loop_can_be_kept_without_a_descriptor_for_each():
    def open_files():
        eventually(lambda: children() == before)
        for thread in threading.enumerate():
            if thread.name == "asyncloader.workers":
                thread.join(0.1)
        return psutil.Process().num_fds()

    before = children()
    with forked([3], transform=lambda n: np.full(1 << 16, n)) as loader:
        kept, first = list(loader), open_files()
        kept += [batch for _ in range(5) for batch in loader]
        eventually(lambda: open_files() <= first)
    assert all((batch == 3).all() for batch in kept)
