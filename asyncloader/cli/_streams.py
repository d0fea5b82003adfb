"""Reading a `JSONLStream` file by file, to find the lines that cannot be read."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from asyncloader.cli import _output
from asyncloader.cli._faults import Fault
from asyncloader.datasets import File, JSONLStream
from asyncloader.datasets._streams.base import Partition, Workers
from asyncloader.datasets._streams.lines import LineStream
from asyncloader.datasets._streams.mapped import MappedStream
from asyncloader.errors import DataError


class _Collector(Workers):
    def __init__(self) -> None:
        self.errors: list[BaseException] = []

    def skip(self, error: BaseException) -> None:
        self.errors.append(error)


def files_of(stream: JSONLStream) -> list[File]:
    assert isinstance(stream._source, LineStream)
    return stream._source.files


def rows(stream: JSONLStream, file: File) -> Iterator[Any]:
    """Each row of one of its files, or the error in its place. Damage ends the file."""
    collector, alone = _Collector(), MappedStream(LineStream([file], 1, None), stream._operations)
    reader = alone._open(Partition(0, 1, 0, 0, False, None, collector), None)
    try:
        while True:
            try:
                taken = reader.take(1)
            except DataError as error:
                collector.skip(error)
                taken = []
            yield from collector.errors
            collector.errors.clear()
            if not taken:
                return
            yield taken[0]
    finally:
        file.release()


def first_samples(stream: JSONLStream, count: int) -> tuple[list[Any], list[Exception]]:
    """The samples and the errors among its first rows in storage order."""
    every = (row for file in files_of(stream) for row in rows(stream, file))
    with contextlib.closing(every):
        first = list(itertools.islice(every, count))
    errors = [row for row in first if isinstance(row, Exception)]
    return [row for row in first if not isinstance(row, Exception)], errors


def scan(stream: JSONLStream) -> Generator[tuple[int, list[Fault]], None, None]:
    """For each file in turn, how many samples it has and its faults."""
    first = 0
    for file in files_of(stream):
        faults, count = [], 0
        for count, row in enumerate(rows(stream, file), 1):
            if isinstance(row, BaseException):
                faults.append(Fault(first + count - 1, 1, file.path, _output.cause(row)))
        first += count
        yield count, faults
