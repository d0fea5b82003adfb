"""A packed recipe in a nameless file of its own, which the workers map copy-on-write.

The file lasts as long as anybody maps it. Memory that the loader took back would change under a
view of the old dataset's arrays that some cache in a worker still has.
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
from asyncloader.memory._shared_file import open_nameless

_numbers = itertools.count(1)


class SpecFile:
    def __init__(self, source: pickling.Packed) -> None:
        self.number = next(_numbers)
        self._file = open_nameless()
        weakref.finalize(self, os.close, self._file).atexit = False  # threads may outlast it
        self._places: list[tuple[int, int]] = []  # of the pickle and each buffer: start and size
        parts, start = [source.data, *(buffer.data for buffer in source.buffers)], 0
        try:
            with open(self._file, "wb", closefd=False) as file:
                for part in parts:
                    file.seek(start)
                    self._places.append((start, file.write(part)))
                    start += -(-len(part) // ALIGNMENT) * ALIGNMENT
        except OSError as error:
            raise OutOfMemory(
                f"Cannot put the workers' copy of the dataset, {sum(map(len, parts)):,} bytes, in "
                f"shared memory ({error.strerror}). Keep large arrays in files and map them, or "
                'pass executor="thread".'
            ) from error
        self.packed = _mapped(self._file, self._places, mmap.ACCESS_READ)

    def send(self, connection: "Connection[Any, Any]") -> None:
        pickling.send(connection, self._places)
        with _as_socket(connection) as channel:
            socket.send_fds(channel, [b"f"], [self._file])


def receive(connection: "Connection[Any, Any]") -> pickling.Packed:
    """In a worker, what `SpecFile.send` sent."""
    places = connection.recv()
    with _as_socket(connection) as channel:
        (file,) = socket.recv_fds(channel, 1, 1)[1]
    try:
        return _mapped(file, places, mmap.ACCESS_COPY)
    finally:
        os.close(file)


def _mapped(file: int, places: list[tuple[int, int]], access: int) -> pickling.Packed:
    whole = np.frombuffer(mmap.mmap(file, 0, access=access), np.uint8)
    data, *buffers = (whole[start : start + size] for start, size in places)
    return pickling.Packed(data, buffers)


@contextlib.contextmanager
def _as_socket(connection: "Connection[Any, Any]") -> Iterator[socket.socket]:
    with socket.socket(fileno=os.dup(connection.fileno())) as channel:
        channel.setblocking(True)  # whatever socket.setdefaulttimeout says
        yield channel
