"""Blocking calls made from async readers."""

import contextvars
from collections.abc import Callable
from threading import Thread
from typing import Any

import aiofiles.os

from asyncloader._util.threads import ThreadPool


def _call(context: contextvars.Context, function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return context.run(function, argument)
    except StopIteration as error:  # a future cannot carry it, and its waiter would hang
        raise RuntimeError("User code raised StopIteration.") from error


# `aiofiles.open` takes three trips to a thread for one file, the last on the loop's default
# executor whatever it is given. A wrapped function takes one, on ours.
_call_in_thread = aiofiles.os.wrap(_call)


class Offload:
    """Runs plain functions on threads of its own, where `al.rng()` still works."""

    def __init__(self, name: str, size: int) -> None:
        self._threads = ThreadPool(name, size)

    def wrap(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """The async form of a function of one argument."""

        async def call(argument: Any) -> Any:
            context = contextvars.copy_context()
            return await _call_in_thread(context, function, argument, executor=self._threads)

        return call

    def release(self) -> list[Thread]:
        return self._threads.dismiss()
