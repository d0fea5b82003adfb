"""Refusing requests cheaply in overload."""

import time
from collections import Counter

from fastapi.responses import JSONResponse

BUSY = JSONResponse({"detail": "The queue is full. Try again later."}, 503, {"Retry-After": "1"})


class Gate:
    """For a moment after a route's batcher refuses a request, refuses more without reading them.

    Routing, parsing and tokenizing what cannot be served would take cores from the model.
    """

    def __init__(self, app):
        self._app = app
        self._opens = {}
        self.rejected = Counter()

    def shut(self, path):
        self._opens[path] = time.monotonic() + 0.05

    async def __call__(self, scope, receive, send):
        path = scope.get("path")
        if time.monotonic() < self._opens.get(path, 0):
            self.rejected[path] += 1
            await BUSY(scope, receive, send)
        else:
            await self._app(scope, receive, send)
