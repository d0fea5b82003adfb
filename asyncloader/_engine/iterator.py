"""The iterator that a consumer holds, for either kind of loop."""

import asyncio
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, Self


class Looping(Protocol):
    """One loop's state. It must not refer to its handle or to the handle's owner."""

    async def next(self, token: object) -> Any:
        """The next item. Holds `token` while it waits, and not in a traceback."""

    def next_blocking(self) -> Any: ...

    def close(self) -> None:
        """Stop the work, from any thread or finalizer."""

    async def wind_down(self) -> None:
        """Wait for the tasks of work that was stopped."""


class _Token:
    """Lives as long as the iterator or a wait on it, and keeps its owner alive that long."""

    __slots__ = ("__weakref__", "owner")

    def __init__(self, owner: object) -> None:
        self.owner = owner


class BatchIterator:
    """The iterator of one loop, plain or async. No task refers to it: dropping it stops work."""

    __slots__ = ("_state", "_token")

    def __init__(self, owner: object, state: Looping) -> None:
        self._state = state
        self._token = _Token(owner)
        weakref.finalize(self._token, self._state.close)

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, Any]:
        # Not `async def`: a saved traceback would hold this frame, and through it the handle.
        return self._state.next(self._token)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        state, token = self._state, self._token
        del self
        try:
            return state.next_blocking()
        finally:
            del token

    def close(self) -> None:
        """Stop this loop's background work now."""
        self._state.close()

    async def aclose(self) -> None:
        """Stop this loop's background work now."""
        self._state.close()
        await self._state.wind_down()


def no_interrupt() -> None:
    pass


def cancellation_check() -> Callable[[], None]:
    """Under `asyncio.run`, Ctrl-C cancels the main task, which a plain loop would never notice."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is None:
        return no_interrupt
    reference, before = weakref.ref(task), task.cancelling()

    def check() -> None:
        if (task := reference()) and not task.done() and task.cancelling() > before:
            raise asyncio.CancelledError

    return check
