"""Starting each worker as a `multiprocessing.Process`, by "spawn" or "forkserver".

multiprocessing hands over its locks, queues and shared values only as it starts a process, and
these methods promise that no code of the user's ran before a fork. So no supervisor can fork the
workers. A thread of the loader's process does its job, and a thread in each worker ends that worker
if the loader's process is killed.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection, wait
from typing import Any

from asyncloader._workers.pool import DEPTH
from asyncloader._workers.process.supervisor import POLL, Supervisor, blocking, hang_up


class _Descriptor(int):
    """Arrives in the new process as that process's number for the same open file."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (reduction.DupFd(int(self)),)


def _detach(duplicate: Any) -> int:
    descriptor: int = duplicate.detach()
    os.set_inheritable(descriptor, False)
    return descriptor


def start(context: Any, supervisor: Supervisor, descriptors: list[int]) -> Callable[[], None]:
    """With a multiprocessing context bound, a `Start`."""
    shared, own = descriptors[:3], descriptors[3:]
    count = len(own) // DEPTH
    exits, _ = supervisor.map_table(shared[0], count)
    processes = []
    try:
        for number in range(count):
            passed = [*map(_Descriptor, shared + own[number * DEPTH : (number + 1) * DEPTH])]
            arguments = supervisor, number, count, passed
            process = context.Process(target=_work, args=arguments, daemon=True)
            process.start()
            processes.append(process)
            exits[number][0] = process.pid
        sockets = [blocking(os.dup(descriptor)) for descriptor in descriptors[2:]]
    except BaseException:
        _kill(processes)
        raise
    watcher = threading.Thread(
        target=_watch, args=(processes, exits, *sockets), name="asyncloader.supervisor", daemon=True
    )
    watcher.start()
    return watcher.join


def _watch(
    processes: list[Any], exits: list[Any], control: socket.socket, *ends: socket.socket
) -> None:
    living = dict(enumerate(processes))
    # A worker's own children may keep its sentinel open, so look now and then.
    while control not in wait([control, *(each.sentinel for each in living.values())], POLL):
        for number, process in list(living.items()):
            if (code := process.exitcode) is not None:
                exits[number][2], exits[number][1] = code, 1
                hang_up(list(ends[number * DEPTH : (number + 1) * DEPTH]))
                del living[number]
    _kill(list(living.values()))
    hang_up([*ends, control])
    for end in (*ends, control):
        end.close()


def _kill(processes: Sequence[Any]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def _work(supervisor: Supervisor, number: int, count: int, descriptors: list[int]) -> None:
    table_file, batches, control, *ends = descriptors
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent alone
    threading.Thread(
        target=_follow, args=(control,), name="asyncloader.parent", daemon=True
    ).start()
    statuses = supervisor.map_table(table_file, count)[1][number * DEPTH : (number + 1) * DEPTH]
    with contextlib.suppress(EOFError, ConnectionError):  # the loader has gone
        supervisor.work(list(map(Connection, ends)), statuses, batches)


def _follow(control: int) -> None:
    """End this process when the loader's end of the socket is closed."""
    wait([control])
    os._exit(1)
