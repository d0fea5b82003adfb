"""Whole programs: without a `__main__` guard, interrupted, killed, forked and short of memory."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests import ROOT
from tests.loader.support import PATIENCE, eventually
from tests.workers.process.support import is_gone


@contextlib.contextmanager
def started(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-W", "error", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def output(*arguments, given=""):
    with started(*arguments) as process:
        printed, errors = process.communicate(given, timeout=6 * PATIENCE)
    assert (errors, process.returncode) == ("", 0)
    return printed


UNGUARDED = """
import dataclasses, sys
import asyncloader as al

print("top")
SCALE = 10

@dataclasses.dataclass
class Sample:
    value: int

class Odd(Exception):
    pass

class Numbers:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        if SCALE < 0:
            raise Odd
        return Sample(index * SCALE)

loader = al.DataLoader(Numbers(), 3, executor=sys.argv[1], num_workers=2)
for SCALE in (10, 100, -1):
    try:
        print([(type(batch) is Sample, batch.value.tolist()) for batch in loader])
    except Odd:
        print("odd")
"""


@pytest.mark.parametrize("source", ["file", "stdin"])
def test_a_script_runs_once_without_a_guard_and_its_classes_travel(tmp_path, source, executor):
    (tmp_path / "train.py").write_text(UNGUARDED)
    printed = output(tmp_path / "train.py" if source == "file" else "-", executor, given=UNGUARDED)
    assert printed == "top\n[(True, [0, 10, 20])]\n[(True, [0, 100, 200])]\nodd\n"


ENDLESS = """
import asyncio, signal, sys, threading, time
import anyio, numpy
import asyncloader as al

anyio.run(anyio.sleep, 0)  # an import that is under way at exit would change the status
signal.signal(signal.SIGINT, signal.default_int_handler)
front, queues, executor = sys.argv[1:]

def read(index):
    if queues == "empty" and index == 5:
        print("ready", flush=True)
        threading.Event().wait()
    return numpy.full(1 << 16, index)

def step():
    if queues == "full" and loader.position == (0, 5):
        print("ready", flush=True)
    time.sleep(0.005)

async def awaited():
    async for _ in loader:
        step()

loader = al.DataLoader(range(10**9), transform=read, executor=executor, num_workers=2)
if front == "async":
    asyncio.run(awaited())
for _ in loader:
    step()
"""


@contextlib.contextmanager
def mid_epoch(front, queues, executor):
    """Afterwards none of the script's descendants may be left."""
    with started("-c", ENDLESS, front, queues, executor) as process:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        program, size = psutil.Process(process.pid), 3 + (executor == "process")
        eventually(lambda: len(program.children(recursive=True)) == size)
        family = program.children(recursive=True)
        try:
            yield process, family
            eventually(lambda: all(map(is_gone, family)))
        finally:
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


@pytest.mark.parametrize(("front", "queues"), [("plain", "empty"), ("async", "full")])
def test_ctrl_c_gives_one_keyboard_interrupt_and_an_exit(front, queues, executor):
    with mid_epoch(front, queues, executor) as (process, _):
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        _, errors = process.communicate(timeout=PATIENCE)
    assert errors.splitlines().count("KeyboardInterrupt") == 1, errors
    assert errors.startswith("Traceback") and errors.endswith("KeyboardInterrupt\n"), errors
    assert process.returncode == -signal.SIGINT


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("number", "queues"), [(signal.SIGKILL, "empty"), (signal.SIGTERM, "full")]
)
def test_a_killed_parent_leaves_no_process_and_no_segment(number, queues, executor):
    with mid_epoch("plain", queues, executor) as (process, family):
        # A nameless file goes with the last process that has it.
        members = [psutil.Process(process.pid), *family]
        paths = {entry.path for member in members for entry in member.memory_maps()}
        assert any("memfd:asyncloader" in path for path in paths)
        assert not any(path.startswith("/dev/shm") for path in paths)
        process.send_signal(number)
        assert process.communicate(timeout=PATIENCE) == ("", "")


FORKING = """
import os, signal, sys, warnings
import numpy, psutil
import asyncloader as al

def read(index):
    ancestors = [process.pid for process in psutil.Process().parents()]
    return numpy.full(1 << 16, index if child in (None, *ancestors) else -1)

warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
child = None
loader = al.DataLoader(range(4), 2, transform=read, executor=sys.argv[1], num_workers=1)
list(loader)
if (pid := os.fork()) == 0:
    signal.alarm(50)
    child = os.getpid()
    with loader:
        print([batch[:, -1].tolist() for batch in loader], flush=True)
    os._exit(0)
os.waitpid(pid, 0)
print([batch[:, -1].tolist() for batch in loader])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_gets_workers_and_a_server_of_its_own(executor):
    assert output("-c", FORKING, executor) == "[[0, 1], [2, 3]]\n" * 2


PRINTING = """
import asyncloader as al

print("before")
list(al.DataLoader(range(2), 2, transform=print, executor="fork", num_workers=2))
"""


def test_what_a_forked_worker_and_its_parent_print_comes_once(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    assert output("-c", PRINTING) == "before\n0\n1\n"


CRAMPED = """
import resource, numpy
import asyncloader as al

resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, 64 << 20))
large = lambda _: numpy.ones(50_000_000, "u1")
for dataset in (range(9), numpy.ones(70 << 20, "u1")):
    with al.DataLoader(dataset, transform=large, executor="process", num_workers=2) as loader:
        try:
            list(loader)
        except al.OutOfMemory as error:
            print(error)
"""


def test_too_little_shared_memory_is_a_message_and_not_a_bus_error():
    for_batches, for_dataset = output("-c", CRAMPED).splitlines()
    assert "bytes of shared memory" in for_batches and "copy of the dataset" in for_dataset
