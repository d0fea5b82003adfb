"""Errors that come from a worker, things that cannot be pickled, and workers that die or stick."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import threading
import traceback

import numpy as np
import psutil
import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import chunks, eventually, flat, notes, plain
from tests.workers.process.support import WORKERS, FileGate, both, is_gone, processes


def raising(make, at=5):
    def read(index):
        if index == at:
            make()
        return index

    return read


def throw(error, cause=None):
    raise error from cause


class Picky(OSError):
    def __init__(self, *, path):
        super().__init__(2, "gone", path)
        self.tries = 3


class Wordy(Exception):
    def __init__(self, path):
        super().__init__(f"cannot read {path}")


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


FAULTS = {
    "index": lambda: [][0],
    "unicode": lambda: b"\xff".decode(),
    "json": lambda: json.loads("{"),
    "file": lambda: os.stat("/nowhere/a.jpg"),
    "axis": lambda: np.zeros(2).sum(3),
    "syntax": lambda: compile("1 +", "f", "eval"),
    "import": lambda: __import__("not_a_module"),
    "picky": lambda: throw(Picky(path="a.jpg")),
    "wordy": lambda: throw(Wordy("a.jpg")),
    "frozen": lambda: throw(Frozen(4)),
    "group": lambda: throw(ExceptionGroup("two", [Wordy("a"), KeyError(1)])),
    "exit": lambda: sys.exit(3),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_arrives_as_itself_after_the_earlier_batches(sync, warm, fault):
    with pytest.raises(BaseException) as here:
        FAULTS[fault]()
    loader = sync.loader(kinds.Indexed(20, raising(FAULTS[fault])), 2, **WORKERS)
    for _ in range(2):
        seen, error = sync.until_error(loader, here.type)
        assert seen == [[0, 1], [2, 3]]
        assert (type(error), str(error)) == (here.type, str(here.value))
        assert notes(error) == "asyncloader: raised in the fetch stage, at sample 5"
        assert vars(error).keys() - {"__notes__"} == vars(here.value).keys()


@pytest.mark.parametrize("kind", kinds.ALL)
@pytest.mark.parametrize("option", ["transform", "collate_fn", "batch_transform"])
def test_an_error_has_the_note_that_it_has_on_threads(sync, warm, kind, option):
    function = {option: lambda value: [][0] if 5 in np.ravel(value) else value}
    (seen, error), (before, expected) = (
        sync.until_error(sync.loader(kind(20), 2, **function, **more), IndexError)
        for more in (WORKERS, {})
    )
    assert (seen, notes(error)) == (before, notes(expected))


@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration])
def test_an_error_never_looks_like_the_end(front, warm, kind):
    loader = front.loader(range(9), transform=raising(lambda: throw(kind())), **WORKERS)
    _, error = front.until_error(loader, RuntimeError)
    assert type(error.__cause__) is kind and "sample 5" in notes(error)


@both
def test_the_traceback_and_the_cause_read_as_they_would_here(sync, warm):
    def read(index):
        try:
            return 1 + {}["label"]
        except KeyError as error:
            raise ValueError(
                "two lines",
            ) from error

    with pytest.raises(ValueError) as here:
        read(0)
    _, error = sync.until_error(sync.loader(range(1), transform=read, **WORKERS), ValueError)
    for got, expected in ((error, here.value), (error.__cause__, here.value.__cause__)):
        last_frames = [traceback.format_tb(e.__traceback__)[-1] for e in (got, expected)]
        assert last_frames[0] == last_frames[1]
        assert __file__ in last_frames[0]


@both
def test_a_recursion_error_arrives_with_its_long_traceback(sync, warm):
    def read(index):
        return read(index)

    _, error = sync.until_error(sync.loader(range(1), transform=read, **WORKERS), RecursionError)
    assert len(traceback.extract_tb(error.__traceback__)) > 500


def test_an_error_that_cannot_be_pickled_has_a_stand_in(sync, warm):
    read = raising(lambda: throw(ValueError("bad", threading.Lock())))
    _, error = sync.until_error(sync.loader(range(9), transform=read, **WORKERS), al.LoaderError)
    assert "ValueError: ('bad'" in str(error) and "cannot leave the worker" in str(error)
    assert "in throw" in notes(error) and "at sample 5" in notes(error)


def test_a_cause_that_cannot_be_pickled_becomes_a_note(sync, warm):
    read = raising(lambda: throw(KeyError("label"), ValueError("root", threading.Lock())))
    _, error = sync.until_error(sync.loader(range(9), transform=read, **WORKERS), KeyError)
    assert "ValueError: ('root'" in notes(error)


@both
def test_a_batch_that_cannot_be_pickled_is_named(sync, warm):
    loader = sync.loader(range(9), transform=lambda i: threading.Lock() if i == 2 else i, **WORKERS)
    seen, error = sync.until_error(loader, al.LoaderError)
    assert seen == [[0], [1]]
    assert "batch cannot be pickled" in str(error) and "sample 2" in notes(error)


@both
def test_a_streams_sample_that_cannot_be_pickled_is_named(sync, warm):
    loader = sync.loader(iter([0, threading.Lock()]), **WORKERS)
    seen, error = sync.until_error(loader, al.LoaderError)
    assert seen == [[0]]
    assert "samples cannot be pickled" in str(error) and "sample 1" in notes(error)


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_a_dataset_with_an_open_file_is_refused_with_the_remedy(mode):
    with (
        open(__file__, mode) as file,
        processes(kinds.Indexed(3, lambda _: file.readline())) as loader,
        pytest.raises(TypeError, match=r"cannot be pickled.*on first use"),
    ):
        list(loader)


def test_a_dataset_that_opened_its_file_here_later_is_kept_with_a_warning(warm):
    dataset = kinds.Indexed(3)
    with processes(dataset, 3) as loader:
        list(loader)
        dataset.handle = threading.Lock()
        with pytest.warns(RuntimeWarning, match="do not see changes"):
            assert plain(list(loader)) == [[0, 1, 2]]


def test_a_dataset_that_a_worker_cannot_unpickle(sync, warm):
    class Homesick(kinds.Indexed):
        def __setstate__(self, state):
            raise ImportError("no such module")

    _, error = sync.until_error(sync.loader(Homesick(3), **WORKERS), ImportError)
    assert "while a worker unpickled" in notes(error)


@pytest.mark.parametrize(
    ("die", "how"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9.*memory runs out"),
        (lambda: os._exit(7), "exited with code 7"),
    ],
    ids=["killed", "exited"],
)
@both
def test_a_dead_worker_is_named_and_the_epoch_can_go_on(sync, tmp_path, die, how):
    def read(index):
        if index == 13 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()
        return index

    loader = sync.loader(range(40), 4, transform=read, **WORKERS)
    seen, error = sync.until_error(loader, al.LoaderError)
    with pytest.raises(RuntimeError, match=f"Worker process [0-9]+ .*{how}"):
        raise error
    assert "in the fetch stage, at sample 13" in f"{error} {notes(error)}"
    loader.load_state_dict(loader.state_dict())
    assert flat(seen + sync.take(loader)) == list(range(40))


def test_a_worker_that_died_between_epochs_is_replaced(sync):
    loader = sync.loader(range(1), transform=lambda _: os.getpid(), **WORKERS)
    [[pid]] = sync.take(loader)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not loader._core.builder._pool._group.is_healthy())
    assert sync.take(loader) != [[pid]]


@both
def test_workers_end_with_the_loader_though_their_leader_was_killed(tmp_path):
    gate = FileGate(tmp_path, 1)
    with processes(range(9), transform=gate.hook(), prefetch=1) as loader:
        batches = iter(loader)
        next(batches)
        worker = gate.held_worker()
        family = worker.parent().children()
        worker.parent().kill()
        with contextlib.suppress(psutil.NoSuchProcess):  # a fork server sees to that
            worker.kill()
        with pytest.raises(al.LoaderError, match=f"Worker process {worker.pid}"):
            next(batches)
    eventually(lambda: all(map(is_gone, family)))


def test_workers_that_cannot_start(monkeypatch, capfd):
    monkeypatch.setenv("PYTHONHASHSEED", "nonsense")
    with processes(range(9)) as loader:
        with pytest.raises(al.LoaderError, match="could not start"):
            list(loader)
        assert "PYTHONHASHSEED" in capfd.readouterr().err
        monkeypatch.delenv("PYTHONHASHSEED")
        assert len(list(loader)) == 9


def patiently(batches, until):
    """The batches before a timeout that comes once `until()` holds, and that error."""
    seen = []
    while True:
        held = until()
        try:
            seen.append(plain(next(batches)))
        except TimeoutError as error:
            if held:
                return seen, error


@pytest.mark.parametrize("count", [1, 2])
@both
def test_a_timeout_names_the_stuck_sample_and_consumes_nothing(tmp_path, count):
    gate = FileGate(tmp_path, 6)
    with processes(range(20), 4, transform=gate.hook(), timeout=0.1, num_workers=count) as loader:
        batches, seen = iter(loader), []

        def names_it():
            before, error = patiently(batches, gate.reached.exists)
            seen.extend(before)
            return "stuck in the fetch stage, at sample 6." in str(error)

        eventually(names_it)
        gate.open()
        seen += rest(batches)
    assert seen == chunks(range(20), 4)


def rest(batches):
    seen = []
    while True:
        try:
            seen.extend(map(plain, batches))
        except TimeoutError:
            continue
        return seen


def test_a_timeout_says_when_the_workers_are_not_ready(tmp_path):
    gate = FileGate(tmp_path, 0)
    hook = gate.hook()

    class Slow(kinds.Indexed):
        def __setstate__(self, state):
            hook(0)

    with processes(Slow(3), timeout=0.1, num_workers=1) as loader:
        _, error = patiently(iter(loader), gate.reached.exists)
    assert "stuck in the unpickling of the dataset" in str(error)


def test_a_timeout_names_the_sample_of_an_earlier_loop_that_holds_the_only_worker(tmp_path):
    gate, indices = FileGate(tmp_path, 9), [9]
    options = {"transform": gate.hook(), "timeout": 0.1, "num_workers": 1, "prefetch": 1}
    with processes(range(10), sampler=indices, **options) as loader:
        patiently(iter(loader), gate.reached.exists)
        indices[:] = [0]
        batches = iter(loader)
        eventually(lambda: "at sample 9" in str(patiently(batches, lambda: True)[1]))
        gate.open()
        assert rest(batches) == [[0]]


@both
def test_a_worker_stuck_in_a_loop_that_was_left_holds_up_no_other_and_is_killed(sync, tmp_path):
    gate, indices = FileGate(tmp_path, 99), [0, 1, 2, 3, 99]
    loader = sync.loader(range(100), sampler=indices, transform=gate.hook(), prefetch=4, **WORKERS)
    batches = iter(loader)
    next(batches)
    worker = gate.held_worker()
    indices[:] = range(30)
    assert flat(sync.take(loader)) == indices
    with pytest.warns(RuntimeWarning, match="killed a worker.*at sample 99"):
        loader.close()
    eventually(lambda: is_gone(worker))
