"""Blocking calls made from async readers."""

import asyncio
import contextvars
from collections.abc import Callable
from threading import Thread
from typing import Any

from asyncloader._util.threads import ThreadPool


def _call(context: contextvars.Context, function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return context.run(function, argument)
    except StopIteration as error:  # A future cannot carry it, and its waiter would hang.
        raise RuntimeError("User code raised StopIteration.") from error


class Offload:
    """Runs plain functions on threads of its own, where `al.rng()` still works."""

    def __init__(self, name: str, size: int) -> None:
        self.threads = ThreadPool(name, size)

    def wrap(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """The async form of a function of one argument."""

        async def call(argument: Any) -> Any:
            context = contextvars.copy_context()
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self.threads, _call, context, function, argument)

        return call

    def release(self) -> list[Thread]:
        return self.threads.dismiss()
