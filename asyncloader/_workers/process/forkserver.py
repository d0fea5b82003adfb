"""The process that forks the workers and ends them, even if the loader's process is killed.

It is a fresh interpreter without threads, so forking it is safe, and the workers share the pages of
what it has imported. It never loads the dataset, because they would share its open files too.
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

from asyncloader._workers.core import STATUS_SIZE
from asyncloader._workers.pool import DEPTH
from asyncloader._workers.process.worker import serve

PRELOADED = ("torch", "torchvision")  # if the loader's process has them

_EXIT_FIELDS = 3  # integers for each worker: its pid, whether it has ended, and its exit code
_POLL = 0.1  # seconds between checks on the parent and the workers


def table_size(count: int) -> int:
    """How many integers the loader and the workers share."""
    return count * (_EXIT_FIELDS + DEPTH * STATUS_SIZE)


def split_table(table: Any, count: int) -> tuple[list[Any], list[Any]]:
    """Cut the shared table into each worker's exit record and each channel's task status."""
    split = count * _EXIT_FIELDS
    exits = [table[at : at + _EXIT_FIELDS] for at in range(0, split, _EXIT_FIELDS)]
    return exits, [table[at : at + STATUS_SIZE] for at in range(split, len(table), STATUS_SIZE)]


def main(parent: int, sockets: list[int], files: list[int], table: int, modules: list[str]) -> None:
    for descriptor in (*sockets, *files):
        os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there are no exit codes
    control_socket, *ends = (socket.socket(fileno=descriptor) for descriptor in sockets)
    count = len(ends) // DEPTH
    shared = mmap.mmap(files[0], 8 * table_size(count), offset=table)
    exits, statuses = split_table(memoryview(shared).cast("q"), count)
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # a collection would write to every object, and so copy every page
    gc.enable()
    workers: dict[int, int] = {}
    for number in range(count):
        own = slice(number * DEPTH, (number + 1) * DEPTH)
        if (pid := os.fork()) == 0:
            _work(ends[own], [control_socket, *ends], statuses[own], files[1])
        workers[pid], exits[number][0] = number, pid
    poller = select.poll()
    poller.register(control_socket, select.POLLIN)
    while not poller.poll(1000 * _POLL) and os.getppid() == parent:
        while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if (dead := workers.pop(ended[0], None)) is not None:
                exits[dead][2], exits[dead][1] = os.waitstatus_to_exitcode(ended[1]), 1
                # Hang up last, so that the loader finds the exit code already written.
                _hang_up(ends[dead * DEPTH : (dead + 1) * DEPTH])
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    _hang_up(ends)
    for pid in workers:
        os.waitpid(pid, 0)
    os.killpg(0, signal.SIGKILL)


def _hang_up(ends: list[socket.socket]) -> None:
    """Shut the sockets down. Closing is not enough, since a worker's children may have them."""
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _work(
    own: list[socket.socket], inherited: list[socket.socket], statuses: list[Any], batches: int
) -> NoReturn:
    code = 1
    try:
        connections = [Connection(end.detach()) for end in own]
        for end in inherited:
            end.close()
        serve(connections, statuses, batches)
    except (EOFError, ConnectionError):
        code = 0  # the loader has gone
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
