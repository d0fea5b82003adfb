"""Requests to the example server."""

import contextlib
import json
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families


def connect(port):
    return contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=60))


def post(port, body, route="/embed"):
    with connect(port) as connection:
        connection.request("POST", route, body if isinstance(body, bytes) else json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)


def get(port, route):
    with connect(port) as connection:
        connection.request("GET", route)
        return connection.getresponse().read().decode()


def stats(port):
    return json.loads(get(port, "/stats"))


def metric(port, name, **labels):
    """The sum of the samples that have these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(get(port, "/metrics"))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


@contextlib.contextmanager
def sent(port, route, bodies):
    """Yield a connection for each body, once all have been sent."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(port)) for _ in bodies]
        for connection in connections:
            connection.request("GET", "/stats")  # so that all have been accepted
            connection.getresponse().read()
        for connection, body in zip(connections, bodies, strict=True):
            connection.request("POST", route, json.dumps(body))
        yield connections


def together(port, route, bodies):
    """Send every body before reading any answer."""
    with sent(port, route, bodies) as connections:
        responses = [connection.getresponse() for connection in connections]
        return [(response.status, response.read()) for response in responses]


def lines(body):
    return [json.loads(line) for line in body.splitlines()]
