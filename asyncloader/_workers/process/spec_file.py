"""A pickled `WorkerSpec` in an anonymous file, which the workers map copy-on-write.

The file lasts as long as any process maps it. Reusing memory instead would be unsafe, because a
cache in a worker may still hold a view of the old dataset's arrays.
"""

import contextlib
import itertools
import mmap
import os
import socket
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from asyncloader._util.layout import ALIGNMENT
from asyncloader._workers import pickling
from asyncloader.errors import OutOfMemory
from asyncloader.memory._shared_file import open_anonymous

_numbers = itertools.count(1)


class SpecFile:
    def __init__(self, source: pickling.Packed) -> None:
        self.number = next(_numbers)
        self._file = open_anonymous()
        weakref.finalize(self, os.close, self._file).atexit = False  # threads may outlast it
        self._spans: list[tuple[int, int]] = []  # the start and size of the pickle and each buffer
        parts, start = [source.data, *(buffer.data for buffer in source.buffers)], 0
        try:
            with open(self._file, "wb", closefd=False) as file:
                for part in parts:
                    file.seek(start)
                    self._spans.append((start, file.write(part)))
                    start += -(-len(part) // ALIGNMENT) * ALIGNMENT
        except OSError as error:
            raise OutOfMemory(
                f"Cannot put the workers' copy of the dataset, {sum(map(len, parts)):,} bytes, in "
                f"shared memory ({error.strerror}). Keep large arrays in files and map them, or "
                'pass executor="thread".'
            ) from error
        self.packed = _mapped(self._file, self._spans, mmap.ACCESS_READ)

    def send(self, connection: "Connection[Any, Any]") -> None:
        pickling.send(connection, self._spans)
        with as_socket(connection) as channel:
            socket.send_fds(channel, [b"f"], [self._file])


def receive(connection: "Connection[Any, Any]") -> pickling.Packed:
    """In a worker, map the file that `SpecFile.send` sent."""
    spans = connection.recv()
    with as_socket(connection) as channel:
        (file,) = socket.recv_fds(channel, 1, 1)[1]
    try:
        return _mapped(file, spans, mmap.ACCESS_COPY)
    finally:
        os.close(file)


def _mapped(file: int, spans: list[tuple[int, int]], access: int) -> pickling.Packed:
    whole = np.frombuffer(mmap.mmap(file, 0, access=access), np.uint8)
    data, *buffers = (whole[start : start + size] for start, size in spans)
    return pickling.Packed(data, buffers)


@contextlib.contextmanager
def as_socket(connection: "Connection[Any, Any]") -> Iterator[socket.socket]:
    with socket.socket(fileno=os.dup(connection.fileno())) as channel:
        channel.setblocking(True)  # whatever socket.setdefaulttimeout says
        yield channel
