"""A load generator cheap enough to share its cores with the server."""

import asyncio
import json
import re
from collections import deque
from dataclasses import dataclass
from pydoc_data.topics import topics
from time import perf_counter

import numpy as np

from . import DEADLINE

MAX_CONNECTIONS = 800  # under the usual limit of 1,024 open files
GRACE = 2.0  # seconds to wait for the last answers
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def texts(count):
    """Runs of words from Python's manual: mostly the length of a query, a few of a paragraph."""
    words = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values()))
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(9), 0.7, count).round().clip(1, 120).astype(int)
    starts = rng.integers(len(words) - 120, size=count)
    return [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


def request(text):
    body = json.dumps({"text": text, "timeout": DEADLINE}).encode()
    head = "POST /embed HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def arrivals(rate, seconds, seed):
    """Independent arrivals: exactly `rate * seconds` of them, at uniformly random times."""
    return np.sort(np.random.default_rng(seed).uniform(0, seconds, round(rate * seconds))).tolist()


@dataclass(slots=True)
class Call:
    number: int
    due: float  # seconds from the start
    latency: float = float("inf")  # from `due`, however late it was sent
    status: int = 0  # no answer
    body: bytes = b""


class Client:
    """One run against 127.0.0.1, on keep-alive connections that carry one request at a time."""

    def __init__(self, port, requests, *, keep_bodies=False):
        self._port = port
        self._requests = requests
        self._keep_bodies = keep_bodies
        self._calls = []
        self._waiting = deque()  # for a connection
        self._idle = []
        self._open = set()
        self._opening = set()
        self._unsettled = 0
        self._settled = asyncio.Event()
        self._repeat_until = 0.0
        self._start = 0.0

    async def run(self, schedule, *, repeat_until=0.0):
        """Send at the scheduled times. Up to `repeat_until`, each answer brings a new request."""
        self._repeat_until = repeat_until
        try:
            for _ in range(32):
                await self._connect()
            self._start = perf_counter()
            for due in schedule:
                while (wait := due - self._now()) > 0:
                    await asyncio.sleep(max(wait, 0.001))  # the loop's timers are no finer
                self._issue(due)
            self._settled.clear()
            if self._unsettled:
                limit = max(repeat_until - self._now(), 0) + GRACE
                timer = asyncio.get_running_loop().call_later(limit, self._settled.set)
                await self._settled.wait()
                timer.cancel()
        finally:
            self._waiting.clear()
            await asyncio.gather(*self._opening, return_exceptions=True)
            for connection in list(self._open):
                connection.transport.abort()
            await asyncio.sleep(0)
        return self._calls

    def _now(self):
        return perf_counter() - self._start

    def _issue(self, due):
        call = Call(len(self._calls), due)
        self._calls.append(call)
        self._unsettled += 1
        self._waiting.append(call)
        if self._idle:
            self.free(self._idle.pop())
        elif len(self._open) + len(self._opening) < MAX_CONNECTIONS:
            task = asyncio.create_task(self._connect())
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _connect(self):
        loop = asyncio.get_running_loop()
        await loop.create_connection(lambda: _Connection(self), "127.0.0.1", self._port)

    def _settle(self):
        self._unsettled -= 1
        if not self._unsettled:
            self._settled.set()

    def free(self, connection):
        self._open.add(connection)
        while self._waiting:
            call = self._waiting.popleft()
            if self._now() - call.due < DEADLINE:
                connection.call = call
                connection.transport.write(self._requests[call.number % len(self._requests)])
                return
            self._settle()  # too late to send
        connection.call = None
        self._idle.append(connection)

    def answered(self, connection, status, body):
        call, now = connection.call, self._now()
        call.status, call.latency = status, now - call.due
        if self._keep_bodies:
            call.body = body
        self.free(connection)
        if now < self._repeat_until:
            self._issue(now)
        self._settle()

    def lost(self, connection):
        self._open.remove(connection)
        if connection.call:
            self._settle()
        else:
            self._idle.remove(connection)


class _Connection(asyncio.Protocol):
    def __init__(self, client):
        self._client = client
        self._received = b""
        self.call = self.transport = None

    def connection_made(self, transport):
        self.transport = transport
        self._client.free(self)

    def data_received(self, data):
        self._received += data
        head, complete, body = self._received.partition(b"\r\n\r\n")
        if complete and len(body) >= int(_LENGTH.search(head)[1]):
            self._received = b""
            self._client.answered(self, int(head[9:12]), body)

    def connection_lost(self, error):
        self._client.lost(self)
