"""What the server tells Prometheus."""

import functools
import time

from prometheus_client import Gauge, Histogram

LATENCY = Histogram(
    "request_duration_seconds",
    "From a request's headers to the end of its response.",
    ["route", "status"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
BATCH_SIZE = Histogram(
    "batch_size",
    "Texts or prompts in a call of the model.",
    ["route"],
    buckets=(1, 2, 4, 8, 16, 32),
)
QUEUE_DEPTH = Gauge("queue_depth", "Texts or prompts that wait for the model.", ["route"])


def timed(app, routes):
    """Wrap an ASGI app. Only `routes` are timed, or clients could make up labels without end."""
    histogram = functools.cache(LATENCY.labels)

    async def timed_app(scope, receive, send):
        if scope.get("path") not in routes:
            await app(scope, receive, send)
            return
        start, status = time.perf_counter(), 500

        def send_and_note(message):
            nonlocal status
            status = message.get("status", status)
            return send(message)

        try:
            await app(scope, receive, send_and_note)
        finally:
            histogram(scope["path"], status).observe(time.perf_counter() - start)

    return timed_app
