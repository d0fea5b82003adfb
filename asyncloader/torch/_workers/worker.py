"""A worker process of the drop-in. It does what torch's does, in the same order.

Its first connection brings a stream of pickled messages. The second brings its number, and carries
the replies and the requests for slabs.
"""

import contextlib
import functools
import multiprocessing.util
import os
import pickle
import signal
import socket
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data._utils import worker as torch_worker

from asyncloader._workers.core import CANCELLED
from asyncloader._workers.pickling import send
from asyncloader._workers.process import fork
from asyncloader._workers.process.slabs import Offer, OfferedMemory, Place
from asyncloader._workers.process.spec_file import as_socket
from asyncloader.torch._workers import draws, pickling
from asyncloader.torch._workers.reader import Reader, Resume, Snapshot
from asyncloader.torch._workers.stacking import Collator

BEGUN = -1  # the serial number of the reply to `Begin`


class WorkerSpec(NamedTuple):
    dataset: Any
    is_stream: bool
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], object] | None
    count: int  # type: ignore[assignment]
    base_seed: int
    world_size: int
    rank: int


class Begin(NamedTuple):
    """Start an epoch."""

    shared_seed: int | None  # for DataPipes
    resume: Resume | None  # None for a worker that persists, which then replies


class Task(NamedTuple):
    serial: int
    keys: bytes
    offers: list[Offer]


class Reply(NamedTuple):
    """With neither a batch nor an error, a reply to a task says that the stream has ended."""

    serial: int
    snapshot: Snapshot | None = None
    error: bytes | None = None  # a pickled `ExceptionWrapper`
    batch: bytes | None = None
    places: Sequence[Place] = ()
    sizes: Sequence[int] = ()  # of the slabs that the batch took
    samples: int = 0
    times: tuple[float, float, float] = (0, 0, 0)  # before fetching, before collating, and after


class ForkedWork:
    """Made just before the fork. It leaves a worker as multiprocessing's own fork would."""

    def __init__(self, spec: WorkerSpec, context: Any) -> None:
        self._spec = spec
        self._processes = [context.Process(daemon=True) for _ in range(spec.count)]
        self._files = fork.open_files()
        numbers = set(range(1, signal.NSIG)) - {signal.SIGINT, signal.SIGTERM, signal.SIGCHLD}
        self._handlers = {number: signal.getsignal(number) for number in numbers}

    def __call__(
        self, connections: "list[Connection[Any, Any]]", statuses: list[Any], batches: int
    ) -> NoReturn:
        fork.reopen(self._files)
        for signal_number, handler in self._handlers.items():
            if callable(handler):
                signal.signal(signal_number, handler)
        replies = connections[1]
        process = self._processes[number := replies.recv()]
        process.run = functools.partial(serve, self._spec, connections, statuses, batches, number)
        code = process._bootstrap(parent_sentinel=replies.fileno())
        util: Any = multiprocessing.util
        util._exit_function()  # It empties the user's queues. Newer Pythons leave it to atexit.
        if statuses[0][CANCELLED]:  # sooner than the supervisor would
            with contextlib.suppress(OSError), as_socket(replies) as end:
                end.shutdown(socket.SHUT_RDWR)
        os._exit(code)


def serve(
    spec: WorkerSpec,
    connections: "list[Connection[Any, Any]]",
    statuses: list[Any],
    batches: int,
    number: int | None = None,
) -> None:
    tasks, replies = connections
    worker = _Worker(spec, replies.recv() if number is None else number, batches, replies)
    try:
        with open(tasks.fileno(), "rb", closefd=False) as stream:
            while (message := _next_message(stream)) and not statuses[0][CANCELLED]:
                if isinstance(message, Task):
                    send(replies, worker.answer(message))
                else:
                    worker.begin(message)
        worker.close()
        send(replies, None)  # no slab will be written any more
    except ConnectionError:  # the loader has gone
        pass


def _next_message(stream: Any) -> Any:
    try:
        return pickle.load(stream)
    except (EOFError, pickle.UnpicklingError):  # the loader has closed its end
        return None


class _Worker:
    def __init__(
        self, spec: WorkerSpec, number: int, batches: int, replies: "Connection[Any, Any]"
    ) -> None:
        self._spec, self._number, self._replies = spec, number, replies
        self._memory = OfferedMemory(batches)
        self._collate = Collator(spec.collate_fn, self._memory)
        self._shared_rng = torch.Generator()
        self._reader: Reader | None = None
        self._failure: bytes | None = None  # of the epoch's start
        torch.set_num_threads(1)
        draws.seed(spec.base_seed, number)

    def begin(self, message: Begin) -> None:
        spec, self._failure = self._spec, None
        if message.resume is None:
            if self._reader:
                self._reader.finish()
            send(self._replies, Reply(BEGUN, self._new_reader().snapshot()))
        try:
            if isinstance(spec.dataset, IterDataPipe):
                assert message.shared_seed is not None
                self._shared_rng.manual_seed(message.shared_seed)
                graph_settings.apply_random_seed(spec.dataset, self._shared_rng)
            if message.resume:
                self._initialize()
            reader = self._new_reader()
            after_load = self._reader is not None and self._reader.has_loaded
            reader.start(message.resume or Resume(), self._replay, after_load=after_load)
            self._reader = reader
        except Exception:
            self._failure = self._wrapped_error()

    def answer(self, task: Task) -> Reply:
        if self._failure or (reader := self._reader) is None:
            return Reply(task.serial, error=self._failure)
        memory, began = self._memory, perf_counter()
        memory.begin(self._replies, task.offers)
        try:
            samples = reader.read(pickle.loads(task.keys))
            fetched, count = perf_counter(), reader.count
            batch = self._collate(samples)
            del samples
            data, places = pickling.dumps_to_slabs(batch, memory)
        except Exception as error:
            has_ended = self._spec.is_stream and isinstance(error, StopIteration)
            failure = None if has_ended else self._wrapped_error()
            reader.has_ended |= has_ended  # `collate_fn` may raise it too
            return Reply(task.serial, reader.snapshot(), failure)
        sizes = [slab.nbytes for slab in memory.taken.values()]
        snapshot, times = reader.snapshot(), (began, fetched, perf_counter())
        return Reply(task.serial, snapshot, None, data, places, sizes, count, times)

    def close(self) -> None:
        """A stream's `finally` runs now."""
        self._reader = None

    def _new_reader(self) -> Reader:
        spec = self._spec
        return Reader(spec.dataset, spec.is_stream, spec.batch_size, spec.drop_last)

    def _initialize(self) -> None:
        spec, number = self._spec, self._number
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=spec.count, seed=spec.base_seed + number, dataset=spec.dataset
        )
        if isinstance(spec.dataset, IterDataPipe | MapDataPipe):
            shard = number * spec.world_size + spec.rank
            graph_settings.apply_sharding(spec.dataset, spec.count * spec.world_size, shard)
        if spec.worker_init_fn is not None:
            spec.worker_init_fn(number)

    def _replay(self, samples: Any) -> None:
        """Collate a batch that was delivered before a resume, since that may draw."""
        if self._spec.collate_fn is not torch.utils.data.default_collate:
            self._collate(samples)

    def _wrapped_error(self) -> bytes:
        wrapper = ExceptionWrapper(where=f"in DataLoader worker process {self._number}")  # type: ignore[no-untyped-call]
        try:
            return pickle.dumps(wrapper)
        except Exception:  # such as a class that was defined in a function
            kinds = wrapper.exc_type.__mro__
            wrapper.exc_type = next(kind for kind in kinds if kind.__module__ == "builtins")
            return pickle.dumps(wrapper)
