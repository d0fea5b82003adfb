"""Starting a process as a fork of this one, and parting the copy from the original."""

import contextlib
import fcntl
import functools
import gc
import multiprocessing.util
import os
import signal
import stat
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from asyncloader._workers.process.forkserver import ONE_THREAD
from asyncloader._workers.process.supervisor import Main, exit_after, kill_group

_DESCRIPTORS = "/proc/self/fd"


class OpenFile(NamedTuple):
    descriptor: int
    status: os.stat_result
    flags: int
    position: int


def start(main: Main, descriptors: list[int]) -> Callable[[], None]:
    """Fork a child that runs `main` in a new session. Return what kills and reaps it."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # or the child might print it again
    # Python 3.12 warns of any thread, even of our idle ones. The manual gives the real hazards.
    warnings.filterwarnings("ignore", ".* is multi-threaded", DeprecationWarning, __name__)
    parent, collects = os.getpid(), gc.isenabled()
    # Until the child has been parted from this program, no handler or finalizer may run in it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
        gc.disable()
        if (pid := os.fork()) == 0:
            exit_after(_child, mask, main, parent, descriptors)
    finally:
        if collects:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return functools.partial(_end, pid)


def _child(mask: Iterable[int], main: Main, parent: int, descriptors: list[int]) -> None:
    os.setsid()  # Ctrl-C is for the parent alone
    gc.freeze()  # the parent's garbage may own a temporary folder, or memory on a GPU
    gc.enable()
    signal.set_wakeup_fd(-1)
    for number in range(1, signal.NSIG):
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if sys.__stdin__ is not None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for name, number in (("stdout", 1), ("stderr", 2)):
        # Another thread may have held the stream's lock, and nothing flushes it at the end.
        if (stream := getattr(sys, name)) is not None and stream is getattr(sys, f"__{name}__"):
            with contextlib.suppress(OSError):
                new = open(number, "w", 1, stream.encoding, stream.errors, closefd=False)  # noqa: SIM115
                setattr(sys, name, new)
    os.environ.update(ONE_THREAD)
    main(parent, descriptors)


def _end(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)  # it may not lead a group yet
    kill_group(pid)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


def open_files() -> list[OpenFile]:
    """The files that this process has open for reading only. Only Linux can open them again."""
    found = []
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir(_DESCRIPTORS)):
            with contextlib.suppress(OSError):
                status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
                if stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
                    position = os.lseek(descriptor, 0, os.SEEK_CUR)
                    found.append(OpenFile(descriptor, status, flags, position))
    return found


def reopen(files: list[OpenFile]) -> None:
    """Give a forked worker its own position in each file. `files` dates from before the fork.

    With one position in a file, a worker's `seek` would make another's `read` give the wrong row.
    """
    for descriptor, status, flags, position in files:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), status):
                own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags & ~os.O_NOFOLLOW)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


def prepare_worker(files: list[OpenFile]) -> None:
    """Give a forked worker its own of what it must not share."""
    reopen(files)
    # As in a `multiprocessing.Process`, queues and a manager's proxies get their own connections.
    util: Any = multiprocessing.util
    util._run_after_forkers()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP would wait for ever for the parent's threads
