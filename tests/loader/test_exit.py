"""Ctrl-C and the end of the interpreter, in child processes of our own."""

import contextlib
import signal
import subprocess
import sys

import pytest

from tests import ROOT
from tests.loader.support import PATIENCE

SCRIPT = """
import asyncio, signal, sys, threading, time
import anyio
import asyncloader as al

# Load anyio's backend now. If a thread is still importing it at exit, Python forgets the signal
# and exits with status 1.
anyio.run(anyio.sleep, 0)
front, queues = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)

def read(index):
    if queues == "empty" or (queues == "left" and index == 1):
        print("ready", flush=True)
        stuck.set()
        threading.Event().wait()
    return index

def step():
    if queues == "left":
        stuck.wait()
        sys.exit()
    if loader.position == (0, 5):
        print("ready", flush=True)
    time.sleep(0.005)

def plain():
    for _ in loader:
        step()

async def plain_in_loop():
    plain()

async def awaited():
    async for _ in loader:
        step()

stuck = threading.Event()
loader = al.DataLoader(range(10**9), transform=read, background=front == "background")
if front == "plain":
    plain()
else:
    asyncio.run(plain_in_loop() if front == "plain_in_loop" else awaited())
"""


@contextlib.contextmanager
def children(fronts, queues):
    """One child for each front, side by side because they mostly wait."""
    with contextlib.ExitStack() as stack:
        processes = []
        for front in fronts:
            command = [sys.executable, "-W", "error", "-c", SCRIPT, front, queues]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes)))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
        yield processes


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
@pytest.mark.parametrize("queues", ["full", "empty"])
def test_ctrl_c_gives_one_keyboard_interrupt_and_an_exit(queues):
    with children(["plain", "plain_in_loop", "async", "background"], queues) as processes:
        for process in processes:
            process.send_signal(signal.SIGINT)
        for process in processes:
            _, errors = process.communicate(timeout=PATIENCE)
            assert errors.splitlines().count("KeyboardInterrupt") == 1, errors
            assert errors.startswith("Traceback"), errors
            assert errors.endswith("KeyboardInterrupt\n"), errors
            assert process.returncode == -signal.SIGINT


def test_a_script_ends_quietly_with_a_read_stuck_and_the_loader_open():
    with children(["plain", "background"], "left") as processes:
        for process in processes:
            assert process.communicate(timeout=PATIENCE) == ("", "")
            assert process.returncode == 0


FORKING = """
import os, signal, warnings
import asyncloader as al

warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
loader = al.DataLoader(range(6), 3, background=True)
list(loader)
if os.fork() == 0:
    signal.alarm(10)
    print([batch.tolist() for batch in loader], flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_loader_that_was_used_before_a_fork_works_in_the_child():
    result = subprocess.run(
        [sys.executable, "-c", FORKING], cwd=ROOT, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("[[0, 1, 2], [3, 4, 5]]\n", "")
