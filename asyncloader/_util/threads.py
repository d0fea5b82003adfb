"""A pool of daemon threads.

`ThreadPoolExecutor` joins its threads at exit, so one stuck read would block Ctrl-C, and the loop's
default executor is shared with the user's web server.
"""

import atexit
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from asyncloader._util import forks

_P = ParamSpec("_P")
_T = TypeVar("_T")
_EXIT_GRACE = 0.5

_pools: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()
_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
exiting = threading.Event()


class _ThreadGroup:
    """What the threads of a pool share. They must not keep the pool itself alive."""

    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.unfinished: list[None] = []  # a token for each call; a list needs no lock
        self.threads: list[threading.Thread] = []

    def work(self) -> None:
        while (call := self.calls.get()) is not None:
            call()
            del call
            self.unfinished.pop()
        self.calls.put(None)

    def dismiss(self) -> None:
        self.calls.put(None)


class ThreadPool(Executor):
    """Up to `size` daemon threads, started when needed. They end when the pool is dropped.

    The pool can be used again after `shutdown`, and then starts new threads.
    """

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self._start()
        forks.renew_in_child(self, ThreadPool._start)
        _pools.add(self)

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._new_group()

    def _new_group(self) -> None:
        self._group = _ThreadGroup()
        self._dismiss = weakref.finalize(self, self._group.dismiss)

    def post(self, call: Callable[[], object]) -> None:
        """Run `call`, which must not raise, on one of the threads."""
        with self._lock:
            group = self._group
            if len(group.threads) <= len(group.unfinished) and len(group.threads) < self.size:
                name = f"asyncloader.{self.name}.{len(group.threads)}"
                thread = threading.Thread(target=group.work, name=name, daemon=True)
                thread.start()
                group.threads.append(thread)
                _threads.add(thread)
            group.unfinished.append(None)
            group.calls.put(call)

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        future: Future[_T] = Future()
        self.post(functools.partial(_run_into, future, functools.partial(fn, *args, **kwargs)))
        return future

    def dismiss(self) -> list[threading.Thread]:
        """Let the threads end after the calls already posted, and return them for joining."""
        with self._lock:
            threads = self._group.threads
            self._dismiss()
            self._new_group()
        return threads

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        threads = self.dismiss()
        if wait:
            for thread in threads:
                thread.join()


def _run_into(future: Future[Any], call: Callable[[], object]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


def join(threads: Iterable[threading.Thread], grace: float) -> None:
    """Wait for the threads, for at most `grace` seconds in all."""
    deadline = time.monotonic() + grace
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))


@atexit.register
def _stop_threads() -> None:
    # A daemon thread that is inside a C++ extension when the interpreter ends aborts the process.
    exiting.set()
    for pool in list(_pools):
        pool.dismiss()
    join(list(_threads), _EXIT_GRACE)
