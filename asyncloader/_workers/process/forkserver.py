"""The process that forks the workers and ends them, also when the loader's process is killed.

It is a fresh interpreter without threads, so forking it is safe, and the workers share the pages
of what it has imported. It never loads the dataset: they would share its open files too.
"""

import contextlib
import gc
import importlib
import mmap
import os
import select
import signal
import socket
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from asyncloader._workers.core import GAUGE
from asyncloader._workers.pool import DEPTH
from asyncloader._workers.process.worker import serve

PRELOADED = ("torch", "torchvision")  # if the loader's process has them

_FATE = 3  # integers for each worker: its pid, whether it has ended, and its exit code
_LOOK = 0.1  # seconds between looks at the parent and the workers


def board_size(count: int) -> int:
    """How many integers the loader and the workers share."""
    return count * (_FATE + DEPTH * GAUGE)


def divide(board: Any, count: int) -> tuple[list[Any], list[Any]]:
    """The fate of each worker, and the gauge of each channel."""
    split = count * _FATE
    fates = [board[at : at + _FATE] for at in range(0, split, _FATE)]
    return fates, [board[at : at + GAUGE] for at in range(split, len(board), GAUGE)]


def main(parent: int, sockets: list[int], files: list[int], board: int, modules: list[str]) -> None:
    for descriptor in (*sockets, *files):
        os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there are no exit codes
    lifeline, *ends = (socket.socket(fileno=descriptor) for descriptor in sockets)
    count = len(ends) // DEPTH
    shared = mmap.mmap(files[0], 8 * board_size(count), offset=board)
    fates, gauges = divide(memoryview(shared).cast("q"), count)
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # a collection would write to every object, and so copy every page
    gc.enable()
    workers: dict[int, int] = {}
    for number in range(count):
        own = slice(number * DEPTH, (number + 1) * DEPTH)
        if (pid := os.fork()) == 0:
            _work(ends[own], [lifeline, *ends], gauges[own], files[1])
        workers[pid], fates[number][0] = number, pid
    watch = select.poll()
    watch.register(lifeline, select.POLLIN)
    while not watch.poll(1000 * _LOOK) and os.getppid() == parent:
        while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if (dead := workers.pop(ended[0], None)) is not None:
                fates[dead][2], fates[dead][1] = os.waitstatus_to_exitcode(ended[1]), 1
                # Only now does the loader hear of it, so it finds the exit code there.
                _hang_up(ends[dead * DEPTH : (dead + 1) * DEPTH])
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    _hang_up(ends)
    for pid in workers:
        os.waitpid(pid, 0)
    os.killpg(0, signal.SIGKILL)


def _hang_up(ends: list[socket.socket]) -> None:
    """Closing would not do, since a worker's own children may have them too."""
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _work(
    own: list[socket.socket], inherited: list[socket.socket], gauges: list[Any], batches: int
) -> NoReturn:
    code = 1
    try:
        connections = [Connection(end.detach()) for end in own]
        for end in inherited:
            end.close()
        serve(connections, gauges, batches)
    except (EOFError, ConnectionError):
        code = 0  # the loader has gone
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
