"""This process's connection to Ray, which the user may end or replace at any time."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from asyncloader._util.exceptions import printable, require
from asyncloader.errors import UsageError


def ray() -> Any:
    return require("ray", purpose="RayExecutor", install="ray")


def reason(error: BaseException) -> str:
    """Join the lines of Ray's message into one."""
    return printable(" ".join(str(error).split()))


class Connection:
    """Lasts from one `ray.init()` to its `ray.shutdown()`."""

    def __init__(self) -> None:
        self._ray = ray()
        # Held by `ray.shutdown()`. It is private to Ray, so its absence must not be an error.
        internals = sys.modules.get("ray._private.worker")
        self._lock = getattr(internals, "_connect_or_shutdown_lock", contextlib.nullcontext())
        self._identity = self._current_identity()
        if self._identity is None:
            raise UsageError("RayExecutor starts no cluster. Call ray.init() before the loop.")

    def is_open(self) -> bool:
        return self._current_identity() == self._identity

    def check(self) -> None:
        if not self.is_open():
            raise UsageError("ray.shutdown() was called while this loop needed its actors.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[Any]:
        """Hold off a shutdown during a short call, which would otherwise start a new cluster."""
        with self._lock:
            self.check()
            yield self._ray

    def _current_identity(self) -> tuple[str, str] | None:
        with self._lock:
            if not self._ray.is_initialized():
                return None
            context = self._ray.get_runtime_context()
            return context.get_node_id(), context.get_job_id()
