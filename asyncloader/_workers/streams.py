"""Where a stream of partitions reads its files and calls its `map` and `filter` functions."""

import functools
import math
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.job import Job
from asyncloader._order.base import BatchItems
from asyncloader._order.partitions import PartitionOrder
from asyncloader._steps import skip
from asyncloader._steps.options import Options
from asyncloader._util.cores import own_cores
from asyncloader._util.threads import ThreadPool
from asyncloader._workers.core import Task, WorkerSpec
from asyncloader._workers.pool import DEPTH
from asyncloader._workers.steps import worker_options, worker_pool
from asyncloader.datasets._readers import unsafe_of
from asyncloader.datasets._streams.base import Workers, walk
from asyncloader.datasets._streams.lines import LineStream
from asyncloader.datasets._streams.mapped import MappedStream
from asyncloader.datasets._streams.operations import (
    BadRow,
    Chunk,
    Operations,
    apply,
    user_functions,
)

_T = TypeVar("_T")
_MAX_THREADS = 8


class StreamExecutor:
    """A loader's threads and processes for one stream. They start when they are first needed."""

    def __init__(self, order: PartitionOrder, options: Options) -> None:
        mapped = [s._operations for s in walk(order.source) if isinstance(s, MappedStream)]
        self.operations = [operations for operations in mapped if user_functions(operations)]
        self.options = options
        self.pool = None
        threads = min(max(2, own_cores()), _MAX_THREADS)
        functions = [f for operations in self.operations for f in user_functions(operations)]
        if options.num_workers == 0 or not functions:
            self.count = 0
        elif options.executor in (None, "thread"):
            safe = not any(map(unsafe_of, functions))
            self.count = options.num_workers or (threads if safe else 1)
        else:
            self.pool = worker_pool(options.executor, options.num_workers, gpu=None)
            self.count = self.pool.count
        self.ahead = math.ceil(2 * DEPTH * self.count / len(order.own_partitions))
        self.callers = ThreadPool("map", self.count * (DEPTH if self.pool else 1))
        lines = [stream for stream in walk(order.source) if isinstance(stream, LineStream)]
        remote = any(file.remote for stream in lines for file in stream.files)
        self.readers = ThreadPool("read", 2 * _MAX_THREADS if remote else threads)

    def batch_options(self) -> Options:
        """For the steps after the stream. Rows go to a process again only for the user's code."""
        options = self.options
        own_code = options.transform or options._own_collate or options.batch_transform
        if self.pool and not own_code:
            return replace(options, executor=None, num_workers=None)
        return options

    def begin(self, skipped: int) -> Workers:
        """The workers of one pass, which may leave out `skipped` fewer bad rows."""
        return _PassWorkers(self, skipped)

    def release(self) -> list[threading.Thread]:
        workers = self.pool.close() if self.pool else []
        return [*workers, *self.callers.dismiss(), *self.readers.dismiss()]

    def abandon(self) -> None:
        if self.pool:
            self.pool.dismiss()

    def __str__(self) -> str:
        return f"map ({self.pool or f'{self.count} thread' + 's' * (self.count != 1)})"


class _PassWorkers(Workers):
    def __init__(self, executor: StreamExecutor, skipped: int) -> None:
        self.ahead = executor.ahead
        self.skips = executor.options.on_error is not None
        self._executor = executor
        self._context = RunContext(Counters(), lambda *_: "in the stream's map or filter")
        self._errors: list[BadRow] = []
        self._skipped = skipped
        if executor.pool:
            bare = replace(executor.options, transform=(), collate_fn=None)
            spec = WorkerSpec(None, worker_options(bare, ()), None, executor.operations)
            self._opened = executor.pool.opener(spec, self._context)

    def stop(self) -> None:
        super().stop()
        self._context.stop()

    def read(self, function: Callable[[], _T]) -> Callable[[], _T]:
        if self._executor.options.num_workers == 0:
            return function
        return self._executor.readers.submit(self._unless_stopped, function).result

    def apply(self, operations: Operations, chunk: Chunk) -> Callable[[], list[Any]]:
        executor = self._executor
        if not (executor.count and user_functions(operations)):
            return super().apply(operations, chunk)
        call = functools.partial(apply, operations, chunk, self)
        if executor.pool:
            number = [id(known) for known in executor.operations].index(id(operations))
            call = functools.partial(self._send, number, chunk)
        return executor.callers.submit(self._unless_stopped, call).result

    def skip(self, error: BaseException, line: tuple[str, int] | None = None) -> None:
        self._skipped += 1
        skip.check_skippable(self._executor.options.on_error, error, self._skipped)
        self._errors.append(BadRow(error, line))

    def skip_line(self, error: BaseException, path: str, line: int) -> None:
        self.skip(error, (path, line))

    def skipped(self) -> list[BadRow]:
        errors, self._errors = self._errors, []
        return errors

    def _unless_stopped(self, function: Callable[[], _T]) -> _T:
        self.check_running()
        return function()

    def _send(self, number: int, chunk: Chunk) -> list[Any]:
        task = Task(chunk.epoch, BatchItems(chunk, chunk.first, 1, 0), number)
        exchange = self._opened()
        self.check_running()
        assert exchange is not None
        result = exchange(task, Job(0, None, size=len(chunk.rows)), self._context).result
        if result.error is not None:
            raise result.error
        self.check_running()
        return result.value  # type: ignore[no-any-return]
