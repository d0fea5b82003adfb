"""The process that forks one group's workers and ends them, even if the loader's is killed.

It has one thread and runs none of the user's code, so nothing can keep it from that job.
"""

import contextlib
import mmap
import os
import select
import signal
import socket
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from asyncloader._workers.core import STATUS_SIZE
from asyncloader._workers.pool import DEPTH

# What a worker runs, given its channels, their statuses and the file that holds the batches.
Work = Callable[["list[Connection[Any, Any]]", list[Any], int], object]
# What a new process runs, given its parent's pid and its descriptors.
Main = Callable[[int, list[int]], object]

POLL = 0.1  # seconds between checks on the parent and the children
_EXIT_FIELDS = 3  # integers for each worker: its pid, whether it has ended, and its exit code


def table_size(count: int) -> int:
    """How many integers the loader and the workers share."""
    return count * (_EXIT_FIELDS + DEPTH * STATUS_SIZE)


def split_table(table: Any, count: int) -> tuple[list[Any], list[Any]]:
    """Cut the shared table into each worker's exit record and each channel's task status."""
    split = count * _EXIT_FIELDS
    exits = [table[at : at + _EXIT_FIELDS] for at in range(0, split, _EXIT_FIELDS)]
    return exits, [table[at : at + STATUS_SIZE] for at in range(split, len(table), STATUS_SIZE)]


@dataclass(frozen=True)
class Supervisor:
    """A `Main` for the leader of a new session."""

    work: Work
    table_offset: int

    def __call__(self, parent: int, descriptors: list[int]) -> None:
        _supervise(self, parent, descriptors)

    def map_table(self, file: int, count: int) -> tuple[list[Any], list[Any]]:
        shared = mmap.mmap(file, 8 * table_size(count), offset=self.table_offset)
        return split_table(memoryview(shared).cast("q"), count)


def _supervise(supervisor: Supervisor, parent: int, descriptors: list[int]) -> None:
    table_file, batches, *sockets = descriptors
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there are no exit codes
    control, *ends = map(blocking, sockets)
    count = len(ends) // DEPTH
    exits, statuses = supervisor.map_table(table_file, count)
    poller = select.poll()
    poller.register(control, select.POLLIN)

    def worker(own: slice) -> None:
        connections = [Connection(end.detach()) for end in ends[own]]
        for end in (control, *ends):
            end.close()
        with contextlib.suppress(EOFError, ConnectionError):  # the loader has gone
            supervisor.work(connections, statuses[own], batches)

    workers: dict[int, int] = {}
    for number in range(count):
        if poller.poll(0):
            break
        with warnings.catch_warnings(action="ignore"):  # JAX warns of threads that are not here
            pid = os.fork()
        if pid == 0:
            exit_after(worker, slice(number * DEPTH, (number + 1) * DEPTH))
        workers[pid], exits[number][0] = number, pid
    while not poller.poll(1000 * POLL) and os.getppid() == parent:
        while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if (dead := workers.pop(ended[0], None)) is not None:
                exits[dead][2], exits[dead][1] = os.waitstatus_to_exitcode(ended[1]), 1
                # Hang up last, so that the loader finds the exit code already written.
                hang_up(ends[dead * DEPTH : (dead + 1) * DEPTH])
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    hang_up(ends)
    for pid in workers:
        os.waitpid(pid, 0)
    kill_group(os.getpid())


def exit_after(function: Callable[..., object], *arguments: Any) -> NoReturn:
    """Run all that a forked child does. It must never return into its parent's code."""
    code = 1
    try:
        function(*arguments)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def kill_group(leader: int) -> None:
    """Kill what is left of a supervisor, its workers and the processes that they started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def blocking(descriptor: int) -> socket.socket:
    end = socket.socket(fileno=descriptor)
    end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return end


def hang_up(ends: list[socket.socket]) -> None:
    """Shut the sockets down. Closing is not enough, since a worker's children may have them."""
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
