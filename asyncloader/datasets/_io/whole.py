"""Reading a whole local file as it is at that moment. It may be empty, unlike a `File`."""

import functools
import os
import stat
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import aiofiles

from asyncloader._util import filenames


def open_regular(path: str) -> tuple[int, os.stat_result]:
    """Open a regular file, and return its descriptor and status."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe would wait for ever.
    except BlockingIOError:  # Another process, such as a file server, must first give up a lease.
        fd = os.open(path, os.O_RDONLY)
    except OSError as error:
        if error.errno not in filenames.NO_FILE:
            raise
        raise filenames.missing(path, error) from None
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        os.close(fd)
        raise filenames.not_a_file(path)
    return fd, status


def read(path: str) -> bytes:
    fd, status = open_regular(path)
    size = status.st_size
    try:
        data = os.read(fd, size + 1)
        if len(data) != size:  # The file is changing, or is larger than one call returns.
            data += b"".join(iter(functools.partial(os.read, fd, 1 << 24), b""))
        return data
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)


async def read_async(path: str, threads: Executor) -> bytes:
    """Open, read and close the file with aiofiles, each in a call on `threads`.

    `async with` is avoided, because it would close the file on the loop's default executor.
    """
    calls = _RecordedCalls(threads)
    try:
        file = await aiofiles.open(
            path, "rb", buffering=0, opener=lambda *_: open_regular(path)[0], executor=calls
        )
        data = await file.read()
        await file.close()
        return data
    except BaseException as error:
        calls.close_file()
        if isinstance(error, OSError) and error.errno is not None:
            error.filename = path
        raise


class _RecordedCalls(Executor):
    """The calls that aiofiles makes for one file. The first of them opens it."""

    def __init__(self, threads: Executor) -> None:
        self._threads = threads
        self._calls: list[Future[Any]] = []

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self._calls.append(self._threads.submit(fn, *args, **kwargs))
        return self._calls[-1]

    def close_file(self) -> None:
        """Close the file once no thread uses it, since a cancelled call may still be running."""

        def close(last: Future[Any]) -> None:
            opening = self._calls[0]
            if not opening.cancelled() and opening.exception() is None:
                opening.result().close()

        if self._calls:
            self._calls[-1].add_done_callback(close)
