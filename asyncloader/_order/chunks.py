"""The order of a `ChunkDataset`: chunks are read ahead, joined into windows and shuffled.

The two permutations and the saved window position are part of the state format.
"""

import asyncio
import contextlib
import inspect
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Set
from concurrent.futures import Future
from itertools import islice
from typing import Any

from asyncloader._order.base import BatchItems, OrderIterator, Position
from asyncloader._order.state_packing import damaged
from asyncloader._order.stream import StreamIterator, StreamOrder
from asyncloader._util import trees
from asyncloader._util.buffers import unshared
from asyncloader._util.exceptions import raisable
from asyncloader._util.offload import Offload
from asyncloader._util.permutation import Permutation
from asyncloader._util.rng import READ, RngScope, current_scope
from asyncloader._util.threads import ThreadPool
from asyncloader.datasets._chunks import ChunkDataset
from asyncloader.datasets._readers import is_async
from asyncloader.errors import DataError, StateError
from asyncloader.samplers._shard import ShardSplitter

_CACHED = 4096  # chunk numbers that are computed at once
# The saved window, how many of its samples were delivered, and its size (0 if none was delivered).
_STATE_KEYS = ("window", "offset", "size")


class ChunkOrder(StreamOrder):
    source: ChunkDataset
    per_rank = False  # every rank reads the one global order
    needs_source_state = True

    def __init__(
        self,
        dataset: ChunkDataset,
        splitter: ShardSplitter,
        seed: int,
        *,
        shuffle: bool,
        preload: bool,
    ) -> None:
        """Without `preload`, a plain reader is called by whichever thread needs the chunk."""
        super().__init__(dataset, splitter, seed, is_async=is_async(dataset.reader.read_chunk))
        self.shuffle = shuffle
        self.preload = preload
        self.read_lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self.threads = ThreadPool("preload", dataset.preloaders)
        self.offload = Offload("preprocess", 1)

    def identity(self) -> dict[str, Any]:
        chunks, window = len(self.source.reader), self.source.window
        return {"kind": "chunks", "chunks": chunks, "window": window, "shuffle": self.shuffle}

    def iterator(self, start: Position) -> OrderIterator:
        return _ChunkIterator(self, start)

    def check_resumable(self, start: Position) -> None:
        if not (start.position or start.source_state):
            return
        saved = start.source_state or {}
        window, offset, size = values = [saved.get(key, -1) for key in _STATE_KEYS]
        windows = -(-len(self.source.reader) // self.source.window)
        if set(map(type, values)) != {int} or not (
            0 <= window <= windows and 0 <= offset < max(size, 1)
        ):
            raise damaged("mark", start.source_state)

    def release(self) -> list[threading.Thread]:
        return [*self.threads.dismiss(), *self.offload.release()]


class _ChunkIterator(StreamIterator):
    order: ChunkOrder

    def __init__(self, order: ChunkOrder, start: Position) -> None:
        super().__init__(order, start)
        self.looks_ahead = True
        self._dataset = order.source
        saved = start.source_state or {}
        self._window, self._offset, self._size = (saved.get(key, 0) for key in _STATE_KEYS)

    def units(self) -> Any:
        return self._samples_async() if self.order.runs_on == "async" else self._samples()

    def cut(self, chunk: list[Any], share: tuple[int, int]) -> BatchItems:
        state = dict(zip(_STATE_KEYS, (self._window, self._offset, self._size), strict=True))
        return super().cut(chunk, share)._replace(source_state=state)

    def _samples(self) -> Iterator[Any]:
        order, count = self.order, len(self._dataset.reader)
        numbers = self._chunk_numbers(count)
        reads = ((i, order.threads.submit(self._read, i)) for i in numbers)
        cache = deque[tuple[int, Future[list[Any]]]]()

        def take() -> tuple[int, list[Any]]:
            if not order.preload:
                number = self._waiting_for(next(numbers))
                return number, self._read(number)
            cache.extend(islice(reads, self._dataset.cache_chunks - len(cache)))
            self._waiting_for(cache[0][0])
            samples = cache[0][1].result()
            number = cache.popleft()[0]
            cache.extend(islice(reads, 1))
            return number, samples

        try:
            while wanted := self._chunks_in_window(count):
                yield from self._remaining(self._arrange([take() for _ in range(wanted)]))
        finally:
            for _, read in cache:
                read.cancel()

    async def _samples_async(self) -> AsyncIterator[Any]:
        count, limit = len(self._dataset.reader), asyncio.Semaphore(self._dataset.preloaders)
        reads = (
            (i, asyncio.create_task(self._read_async(i, limit), name="asyncloader.preload"))
            for i in self._chunk_numbers(count)
        )
        cache = deque(islice(reads, self._dataset.cache_chunks))
        arrange = self.order.offload.wrap(self._arrange)

        async def take() -> tuple[int, list[Any]]:
            self._waiting_for(cache[0][0])
            if isinstance(samples := await cache[0][1], BaseException):
                raise raisable(samples)
            number = cache.popleft()[0]
            cache.extend(islice(reads, 1))
            return number, samples

        try:
            while wanted := self._chunks_in_window(count):
                chunks = [await take() for _ in range(wanted)]
                rest = self._remaining(
                    await arrange(chunks) if self.order.preload else self._arrange(chunks)
                )
                del chunks
                for sample in rest:
                    yield sample
        finally:
            for _, read in cache:
                read.cancel()
            await asyncio.gather(*(read for _, read in cache), return_exceptions=True)

    def _chunk_numbers(self, count: int) -> Iterator[int]:
        """The chunks that are still to come, in the epoch's order."""
        first = self._window * self._dataset.window
        if not self.order.shuffle or first >= count:
            yield from range(first, count)
            return
        permutation = Permutation(count, self.order.seed, self.start.epoch)
        for begin in range(first, count, _CACHED):
            yield from permutation.take(begin, begin + _CACHED).tolist()

    def _chunks_in_window(self, count: int) -> int:
        width = self._dataset.window
        return max(0, min(width, count - self._window * width))

    def _waiting_for(self, number: int) -> int:
        self.activity = f"reading chunk {number}"
        return number

    def _read(self, number: int) -> list[Any]:
        def read(number: int) -> Any:
            return unshared([self._dataset.reader.read_chunk(number)])

        with self.order.read_lock:
            return self._call(read, number, "read_chunk", 0, number)

    async def _read_async(self, number: int, limit: asyncio.Semaphore) -> list[Any] | BaseException:
        """It returns its error, since a task that raises `SystemExit` ends the event loop."""
        current_scope.set(self._scope(0, number))
        async with limit:
            try:
                chunk = unshared([await self._dataset.reader.read_chunk(number)])
                return _as_list(chunk, "read_chunk")
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                return error

    def _arrange(self, chunks: list[tuple[int, list[Any]]]) -> list[Any]:
        """Shuffle and preprocess the samples of the current window."""
        numbers = ", ".join(str(number) for number, _ in chunks)
        self.activity = f"preparing the window of chunk{'s' * (len(chunks) > 1)} {numbers}"
        samples = [sample for _, chunk in chunks for sample in chunk]
        if self.order.shuffle and samples:
            size, seed, epoch = len(samples), self.order.seed, self.start.epoch
            permutation = Permutation(size, seed, epoch, lap=self._window + 1)
            samples = [samples[i] for i in permutation.take(0, size).tolist()]
        if self._dataset.preprocess is not None and samples:
            samples = self._call(self._dataset.preprocess, samples, "preprocess", 1, self._window)
        if self._offset and len(samples) != self._size:
            raise StateError(
                f"The state was saved within a window of {self._size} samples, which now has "
                f"{len(samples)}, so resuming would repeat some samples or miss others."
            )
        return samples

    def _remaining(self, samples: list[Any]) -> Iterator[Any]:
        """Yield the rest of the window. The position passes each sample before it is yielded."""
        self._size = len(samples)
        for sample in samples[self._offset : -1]:
            self._offset += 1
            yield sample
        self._window, self._offset, self._size = self._window + 1, 0, 0
        yield from samples[-1:]

    def _scope(self, stream: int, position: int) -> RngScope:
        return RngScope(self.order.seed, self.start.epoch, (READ, stream), position)

    def _call(
        self, function: Callable[[Any], Any], argument: Any, name: str, stream: int, position: int
    ) -> list[Any]:
        token = current_scope.set(self._scope(stream, position))
        try:
            return _as_list(function(argument), name)
        finally:
            current_scope.reset(token)


def _as_list(result: Any, function: str) -> list[Any]:
    """Refuse columns and data frames, since iterating over them does not give samples."""
    if inspect.iscoroutine(result):
        result.close()
        raise DataError(f"{function} returned a coroutine, but is not `async def` itself.")
    kind: type = type(result)
    columns = trees.is_container(kind) or hasattr(kind, "columns")
    iterable = isinstance(result, Iterable) or hasattr(kind, "__getitem__")
    if columns or not iterable or isinstance(result, str | bytes | Set):
        got = "None" if result is None else f"a {kind.__name__}"
        hint = " Wrap columns in al.datasets.ArrayDataset." if columns else ""
        raise DataError(f"{function} must return a list of samples, but returned {got}.{hint}")
    return list(result)
