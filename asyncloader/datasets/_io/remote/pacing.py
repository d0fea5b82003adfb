"""How many requests run at once, and how long a failed one waits."""

import contextvars
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from asyncloader._util import checks
from asyncloader._util.threads import ThreadPool, exiting
from asyncloader.errors import OptionError, OptionTypeError

MOST_REQUESTS = 16

_T = TypeVar("_T")
_R = TypeVar("_R")
_jitter = random.SystemRandom()  # The global generator is the user's, and equal in every rank.
_scopes: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar(
    "asyncloader.remote", default=()
)


class Retries:
    """The schedule that obstore's `retry_config` describes, kept by us so that it covers bodies."""

    def __init__(self, config: Any) -> None:
        config = _settings("retry_config", config, "max_retries", "retry_timeout", "backoff")
        backoff = config.get("backoff", {})
        backoff = _settings("backoff", backoff, "init_backoff", "max_backoff", "base")
        self.most = checks.integer("max_retries", config.get("max_retries", 10))
        self.timeout = _seconds(config, "retry_timeout", 180)
        self._first = _seconds(backoff, "init_backoff", 0.1)
        self._cap = _seconds(backoff, "max_backoff", 5)
        self._base = backoff.get("base", 2)
        if not isinstance(self._base, int | float) or not self._base >= 1:
            raise OptionError(f"base must be a number of at least 1, not {self._base!r}.")

    def delays(self) -> Iterator[float]:
        """The seconds to wait before each retry."""
        ceiling = min(self._first, self._cap)
        for _ in range(self.most):
            yield _jitter.uniform(ceiling / 2, ceiling)
            ceiling = min(ceiling * self._base, self._cap)

    def for_obstore(self) -> dict[str, Any]:
        """The same schedule as a `retry_config`. obstore needs a range to draw each wait from."""
        first = max(min(self._first, self._cap), 0.001)
        backoff = {
            "init_backoff": timedelta(seconds=first),
            "max_backoff": timedelta(seconds=max(first, self._cap)),
            "base": max(self._base, 1.001),
        }
        timeout = timedelta(seconds=self.timeout)
        return {"max_retries": self.most, "retry_timeout": timeout, "backoff": backoff}


def _settings(name: str, given: Any, *known: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or not set(given) <= set(known):
        raise OptionError(f"{name} must be a dict with any of {', '.join(known)}, not {given!r}.")
    return given


def _seconds(config: Mapping[str, Any], name: str, default: float) -> float:
    value = config.get(name, timedelta(seconds=default))
    if not isinstance(value, timedelta):
        raise OptionTypeError(f"{name} must be a datetime.timedelta, not {value!r}.")
    return value.total_seconds()


class RequestLimiter:
    """Bounds the requests in flight. Throttling halves the bound, and success slowly widens it."""

    def __init__(self) -> None:
        self.size = float(MOST_REQUESTS)
        self._in_flight = 0
        self._cuts = 0
        self._room = threading.Condition()

    def enter(self) -> int:
        """Wait for room. The result is for `leave`."""
        with self._room:
            self._room.wait_for(lambda: self._in_flight < int(self.size))
            self._in_flight += 1
            return self._cuts

    def leave(self, entered: int, *, throttled: bool) -> None:
        with self._room:
            self._in_flight -= 1
            if not throttled:
                self.size = min(self.size + 0.25 / self.size, MOST_REQUESTS)
            elif entered == self._cuts:  # Requests that were sent together count once.
                self._cuts += 1
                self.size = max(self.size / 2, 1)
            self._room.notify_all()


@contextmanager
def wanted() -> Iterator[None]:
    """Requests made from this context, on any thread, stop retrying when the block is left."""
    left = threading.Event()
    token = _scopes.set((*_scopes.get(), left))
    try:
        yield
    finally:
        left.set()
        _scopes.reset(token)


def is_unwanted(after: float = 0) -> bool:
    """Whether the caller has given up on this request. Wait up to `after` seconds for that."""
    events = (exiting, *_scopes.get())
    return events[-1].wait(after) or any(event.is_set() for event in events)


def concurrently(
    threads: ThreadPool, function: Callable[[_T], _R], items: Sequence[_T]
) -> list[_R]:
    """The result for each item. The first failure is raised at once, and ends the other calls."""
    # obstore does not see Ctrl-C while it waits, so the main thread never makes a call itself.
    on_main = threading.current_thread() is threading.main_thread()
    if len(items) < (1 if on_main else 2):
        return [function(item) for item in items]
    with wanted():
        calls = [threads.submit(contextvars.copy_context().run, function, item) for item in items]
        try:
            done = wait(calls, return_when=FIRST_EXCEPTION).done
            return [call.result() for call in calls if call in done]
        finally:
            for call in calls:
                call.cancel()
