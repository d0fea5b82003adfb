"""Text embeddings and streamed text over HTTP, with concurrent requests batched by `al.Batcher`.

    make serve
    curl localhost:8000/embed --json '{"text": "How do I reset my password?"}'
    curl -N localhost:8000/generate --json '{"prompt": "Once upon a time"}'

This file starts and stops the server, whose parts are in `serving/`. docs/guides/serving.md
describes the routes and the settings.
"""

import argparse
import asyncio
import contextlib
import math
import sys

import uvicorn
from fastapi.responses import JSONResponse
from serving import encoder
from serving.app import ROUTES, app


async def stoppable_app(scope, receive, send):
    """Answer a request that uvicorn cancels after the drain, such as one whose body has stalled."""
    started = False

    def send_and_note(message):
        nonlocal started
        started = True
        return send(message)

    try:
        await app(scope, receive, send_and_note)
    except asyncio.CancelledError:
        if scope["type"] != "http":
            raise
        if not started:
            await JSONResponse({"detail": "The server is stopping."}, 503)(scope, receive, send)


class Server(uvicorn.Server):
    """When the drain is over, those who still wait get an error that says so.

    uvicorn alone would cancel their tasks, which cuts their streams off without a word.
    """

    def __init__(self, port, drain):
        self._drain = drain
        config = uvicorn.Config(
            stoppable_app,
            host="127.0.0.1",
            port=port,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=drain + 1,  # for clients that neither send nor read
        )
        super().__init__(config)

    async def shutdown(self, sockets=None):
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._drain)
        await asyncio.gather(draining, *(r.batcher.aclose(timeout=0) for r in ROUTES.values()))


def seconds(text):
    if not 0 <= float(text) < math.inf:
        raise ValueError
    return float(text)


def main():
    parser = argparse.ArgumentParser(description="Serve embeddings and text on 127.0.0.1.")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (%(default)s)")
    parser.add_argument(
        "--drain",
        type=seconds,
        default=30,
        help="seconds that open requests get to finish after SIGTERM or Ctrl-C (%(default)s)",
    )
    options = parser.parse_args()
    try:
        encoder.files()
    except Exception as error:
        sys.exit(f"Cannot get the model {encoder.MODEL!r}; EMBED_MODEL may name a folder.\n{error}")
    with contextlib.suppress(KeyboardInterrupt):
        Server(options.port, options.drain).run()


if __name__ == "__main__":
    main()
