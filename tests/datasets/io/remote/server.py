"""A web server on loopback that misbehaves on request."""

import hashlib
import re
import socket
import threading
from collections import namedtuple
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

Request = namedtuple("Request", "method path query range target authorization")


class Server(ThreadingHTTPServer):
    """Serves `files`, by path without the first slash.

    `fault(request)` may block. It returns None to behave, a status, a body, "cut" to close the
    connection after 40% of the body, or "short" to send a consistent answer for too small a range.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = []
        self.fault = lambda request: None
        self.ranges = self.lengths = True
        self.tls = None
        self.etag = '"{}"'
        self.modified = "Mon, 01 Jan 2024 00:00:00 GMT"
        self.active = self.most_active = self.connections = self.accepted = 0
        self.changed = threading.Condition()

    def get_request(self):
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_side=True)
        return connection, address

    def gets(self):
        return [request for request in self.requests if request.method == "GET"]

    def fail_next(self, *faults):
        left = list(faults)
        self.fault = lambda request: left.pop(0) if left else None

    def wait_for(self, predicate):
        with self.changed:
            assert self.changed.wait_for(predicate, 30)

    def count(self, name, step):
        with self.changed:
            setattr(self, name, getattr(self, name) + step)
            self.most_active = max(self.most_active, self.active)
            self.changed.notify_all()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def handle(self):
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server.count("connections", 1)
        self.server.count("accepted", 1)
        with suppress(OSError):
            super().handle()
        self.server.count("connections", -1)

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        span = (int(wanted[1]), int(wanted[2]) + 1) if wanted else None
        key = self.headers.get("Authorization")
        request = Request(self.command, unquote(url.path)[1:], url.query, span, self.path, key)
        server.requests.append(request)
        server.count("active", 1)
        fault = server.fault(request)
        server.count("active", -1)
        data = fault if isinstance(fault, bytes) else server.files.get(request.path)
        if isinstance(fault, int) or data is None:
            # Real stores quote the request, keys included, in their complaints.
            echo = f"{self.path} {key}"
            return self._send(fault or 404, {}, echo.encode())
        headers = {"Last-Modified": server.modified} if server.modified else {}
        if server.etag:
            headers["ETag"] = server.etag.format(hashlib.md5(data).hexdigest())
        if not (span and server.ranges):
            return self._send(200, headers, data, fault == "cut")
        start, end = span[0], min(span[1], len(data)) - (fault == "short")
        if start >= len(data):
            return self._send(416, {}, b"")
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return self._send(206, headers, data[start:end], fault == "cut")

    do_HEAD = do_PUT = do_GET

    def _send(self, status, headers, body, cut=False):
        self.send_response(status)
        if self.server.lengths:
            headers["Content-Length"] = len(body)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) * 2 // 5] if cut else body)
        self.close_connection = cut or not self.server.lengths
