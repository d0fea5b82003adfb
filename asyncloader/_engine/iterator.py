"""The iterator that a consumer holds, for either kind of loop."""

import weakref
from collections.abc import Coroutine
from typing import Any, Self

from asyncloader._engine.iteration import Iteration


class _Token:
    """Lives as long as the iterator or a wait on it, and keeps its owner alive that long."""

    __slots__ = ("__weakref__", "owner")

    def __init__(self, owner: object) -> None:
        self.owner = owner


class BatchIterator:
    """The iterator of one loop, plain or async. Dropping it stops the loop's background work."""

    # No task may refer to this object, or it could never be dropped.
    __slots__ = ("_iteration", "_token")

    def __init__(self, owner: object, iteration: Iteration) -> None:
        self._iteration = iteration
        self._token = _Token(owner)
        weakref.finalize(self._token, self._iteration.close)

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, Any]:
        # Not `async def`: a saved traceback would hold this frame, and through it the iterator.
        return self._iteration.next(self._token)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        iteration, token = self._iteration, self._token
        del self
        try:
            return iteration.next_blocking()
        finally:
            del token

    def close(self) -> None:
        """Stop this loop's background work now."""
        self._iteration.close()

    async def aclose(self) -> None:
        """Stop this loop's background work now."""
        self._iteration.close()
        await self._iteration.wait_closed()
