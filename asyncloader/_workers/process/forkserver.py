"""Starting a process from the fork server, of which a program has one.

The server is a fresh interpreter without threads, so forking it is safe, and its children share the
pages of what it has imported. It never loads a dataset, or they would share its open files too.
"""

import contextlib
import gc
import importlib
import os
import pickle
import resource
import select
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import weakref
from array import array
from typing import NamedTuple

from asyncloader._util import forks
from asyncloader._workers.process.supervisor import POLL, Main, exit_after, kill_group
from asyncloader.memory._shared_file import open_anonymous

PRELOADED = ("torch", "torchvision")  # if the program has them
IDLE_SECONDS = 300.0  # after which a server without children ends
# Libraries get one thread each, since the workers fill the cores and threads make forking unsafe.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

_ALWAYS_LOADED = ("asyncloader._workers.process.worker", "numpy.random")
_BOOTSTRAP = (
    "import sys; _, line, parent, idle, *sys.path[:] = sys.argv; "
    "from asyncloader._workers.process import forkserver as s; "
    "s.exit_after(s.serve, int(line), int(parent), float(idle))"
)
# A request is descriptors: its file, the working folder, the output streams and the child's own.
# Linux passes at most 253 in a message, and each message's one byte says whether more follow.
_AT_ONCE = 200
_MORE, _LAST = b"+", b"."


class _Request(NamedTuple):
    main: bytes  # pickled, since only the child may import what it needs
    path: list[str]
    argv: list[str]
    environment: dict[str, str]
    modules: list[str]
    streams: list[int]  # those of standard output and error that are open


class _Server(subprocess.Popen[bytes]):
    """The program's end of a server, which ends once `line` is closed and it has no children."""

    def __init__(self, request: _Request) -> None:
        self.settings = _settings()
        self.line, far = socket.socketpair()
        self.line.setblocking(True)  # whatever socket.setdefaulttimeout says
        self.retire = weakref.finalize(self, self.line.close)
        arguments = map(str, [far.fileno(), os.getpid(), IDLE_SECONDS, *request.path])
        with far:
            super().__init__(
                [sys.executable, "-u", "-P", "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                env=request.environment,
                start_new_session=True,  # Ctrl-C is for the program alone
            )

    def __del__(self) -> None:
        """It is meant to be running when the program ends, so there is nothing to warn of."""

    def take(self, descriptors: list[int]) -> bool:
        """Send a request. False if the server takes no more."""
        flags = getattr(socket, "MSG_NOSIGNAL", 0)
        try:
            for at in range(0, len(descriptors), _AT_ONCE):
                part = array("i", descriptors[at : at + _AT_ONCE])
                mark = _MORE if at + _AT_ONCE < len(descriptors) else _LAST
                self.line.sendmsg([mark], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, part)], flags)
        except BaseException as error:
            self.retire()  # half a request must not run into the next
            if not isinstance(error, ConnectionError):
                raise
        return self.retire.alive


_lock = forks.lock()
_servers: list[_Server] = []  # Only the last takes requests. The others have yet to be reaped.


def start(main: Main, descriptors: list[int]) -> None:
    """Have the server fork a child that runs `main` in a new session. This does not wait.

    If that fails, the cause is printed and the server's copies of the descriptors are closed.
    """
    request = _Request(
        pickle.dumps(main),
        [entry for entry in sys.path if isinstance(entry, str)],
        [str(word) for word in sys.argv],  # a module may parse them on import
        {"PYTHONHASHSEED": "0", **os.environ, **ONE_THREAD},
        [name for name in PRELOADED if name in sys.modules],
        [number for number in (1, 2) if _is_inherited(number)],
    )
    with contextlib.ExitStack() as stack, _lock:
        file = stack.enter_context(open(open_anonymous(), "wb"))
        pickle.dump(request, file)
        file.seek(0)
        folder = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        stack.callback(os.close, folder)
        sent = [file.fileno(), folder, *request.streams, *descriptors]
        last = _servers[-1] if _servers else None
        if not (last and last.retire.alive and last.settings == _settings() and last.take(sent)):
            for server in _servers:
                server.retire()
            _servers[:] = [*(s for s in _servers if s.poll() is None), _Server(request)]
            _servers[-1].take(sent)


def _is_inherited(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False


def _settings() -> object:
    """Whose server it is, and what a running one cannot take over from the program."""
    limits = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
    return (
        (os.getpid(), sys.executable),
        {name: value for name, value in os.environ.items() if name.startswith("PYTHON")},
        (os.getuid(), os.geteuid(), os.getgid(), os.getegid(), os.getgroups()),
        (list(map(resource.getrlimit, limits)), os.getpriority(os.PRIO_PROCESS, 0)),
        getattr(os, "sched_getaffinity", bool)(0),
    )


def serve(descriptor: int, program: int, idle_seconds: float) -> None:
    """The server's own loop."""
    line, poller = socket.socket(fileno=descriptor), select.poll()
    line.setblocking(True)
    poller.register(line, select.POLLIN)
    children, received, is_open, used = set[int](), list[int](), True, time.monotonic()
    while (is_open or children) and os.getppid() == program:
        if poller.poll(1000 * POLL):
            mark, descriptors, _, _ = socket.recv_fds(line, 1, _AT_ONCE)
            received += descriptors
            if not (is_open := bool(mark)):
                poller.unregister(line)
            if mark == _LAST:
                try:
                    children.add(_fork(line, *received))
                except Exception:  # the children of other loaders go on
                    traceback.print_exc()
            while mark != _MORE and received:
                os.close(received.pop())
        if children:
            used = time.monotonic()
        elif time.monotonic() - used > idle_seconds:
            # A request that is under way is still read. For a later one, `take` gives False.
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RD)
        for pid in [pid for pid in children if _has_ended(pid)]:
            children.remove(pid)
            kill_group(pid)


def _has_ended(child: int) -> bool:
    try:
        return os.waitpid(child, os.WNOHANG)[0] != 0
    except ChildProcessError:  # the program ignores SIGCHLD, and so we do
        return True


def _fork(line: socket.socket, file: int, folder: int, *rest: int) -> int:
    """Take over the program's present state, import what it has, and fork."""
    with open(file, "rb", closefd=False) as stream:
        request: _Request = pickle.load(stream)
    streams, descriptors = rest[: len(request.streams)], list(rest[len(request.streams) :])
    for source, number in zip(streams, request.streams, strict=True):
        os.dup2(source, number)
    os.fchdir(folder)
    sys.path[:], sys.argv[:] = request.path, request.argv
    os.environ.clear()
    os.environ.update(request.environment)
    time.tzset()
    tempfile.tempdir = None
    importlib.invalidate_caches()
    gc.disable()
    for name in (*_ALWAYS_LOADED, *request.modules):
        importlib.import_module(name)
    gc.freeze()  # a collection would write to every object, and so copy every page
    server = os.getpid()

    def child() -> None:
        os.setsid()
        gc.enable()
        line.close()
        for descriptor in (file, folder, *streams):
            os.close(descriptor)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        pickle.loads(request.main)(server, descriptors)

    if (pid := os.fork()) == 0:
        exit_after(child)
    return pid
