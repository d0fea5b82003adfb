"""Worker processes on this machine, as the loader sees them."""

import itertools
import os
import pickle
import signal
import threading
import weakref
from collections.abc import Sequence
from types import SimpleNamespace

from asyncloader._dtypes import Array
from asyncloader._engine.flow import Flow
from asyncloader._engine.job import Job, Stage
from asyncloader._errors import WorkerError
from asyncloader._workers import wire
from asyncloader._workers.crew import Channel, Crew
from asyncloader._workers.edition import Edition
from asyncloader._workers.host import CANCELLED, Recipe
from asyncloader._workers.pool import Answer, Exchange, Pool, packed
from asyncloader._workers.worker import Message, Reply
from asyncloader.memory._lease import lease

_SLACK = 4096  # after a pinned field, for the constants of the kernel that converts it
_serials = itertools.count(1)


class Processes(Pool):
    """With `gpu`, batches arrive in memory that is pinned for it."""

    def __init__(self, count: int, gpu: int | None) -> None:
        self.count = count
        self._gpu = gpu
        self._lock = threading.Lock()
        self._crew: Crew | None = None
        self._latest: _Shipment | None = None

    def __str__(self) -> str:
        return f"{self.count} process{'es' * (self.count != 1)}"

    def open(self, recipe: Recipe) -> Exchange:
        with self._lock:
            crew, latest = self._crew, self._latest
            if crew is None or not crew.is_sound():
                self.dismiss()
                crew = Crew(self.count, self._gpu)  # it starts up while we pickle
                self._dismiss = weakref.finalize(self, crew.dismiss)
                self._crew, self._latest = crew, latest
            new = packed(recipe, has_earlier=latest is not None)
            if latest is None or (new and not wire.same(new, latest.edition.packed)):
                assert new is not None
                latest = _Shipment(crew, Edition(new))
            elif latest.crew is not crew:
                latest = _Shipment(crew, latest.edition)
            if self._crew is crew:  # unless the loader was closed meanwhile
                self._latest = latest
            return latest.exchange

    def close(self) -> list[threading.Thread]:
        if crew := self._crew:
            crew.dismiss(warn=True)
        return self.dismiss()

    def dismiss(self) -> list[threading.Thread]:
        crew, self._crew, self._latest = self._crew, None, None
        if crew is None:
            return []
        self._dismiss()
        return [crew.keeper] if crew.parent == os.getpid() else []


class _Shipment:
    """An edition of the recipe, and the workers that load with it."""

    def __init__(self, crew: Crew, edition: Edition) -> None:
        self.crew = crew
        self.edition = edition
        self._sizes: Sequence[int] = ()  # of the slabs that the next batch will probably need

    def exchange(self, task: bytes, job: Job, flow: Flow) -> Answer:
        crew, serial = self.crew, next(_serials)
        slabs = [self._slab(size) for size in self._sizes]
        job.progress = progress = _Progress(crew)
        try:
            channel = progress.channel = crew.take(job, flow, slabs)
        except WorkerError:
            job.progress = None
            raise

        def cancel() -> None:
            channel.gauge[CANCELLED] = serial

        reply, refusals = None, list[Exception]()
        try:
            with flow.on_stop(cancel):
                message = Message(serial, self.edition.number, list(map(self._offer, slabs)), task)
                reply = self._converse(channel, message, refusals)
            job.progress = None
        except (EOFError, OSError):
            raise self._death(channel, job) from None
        finally:
            crew.give_back(channel, answered=reply is not None)
        if refusals:
            raise refusals.pop()
        usual = itertools.chain(self._sizes, itertools.repeat(0))
        self._sizes = [
            max(size, old - old // 64) for size, old in zip(reply.sizes, usual, strict=False)
        ]
        buffers = [slabs[number][start : start + size].data for number, start, size in reply.places]
        pinned = {slab.ctypes.data: slab for slab in slabs} if crew.pinned else {}
        return Answer(pickle.loads(reply.result, buffers=buffers), channel.worker, pinned)

    def _converse(self, channel: Channel, message: Message, refusals: list[Exception]) -> Reply:
        """A slab that cannot be had goes into `refusals`: the worker must still get an answer."""
        wire.send(channel.connection, message)
        while not isinstance(reply := channel.connection.recv(), Reply):
            if reply is None:  # the worker lacks this edition
                self.edition.send(channel.connection)
                continue
            try:
                channel.slabs.append(self._slab(reply))  # no offer was that large
            except Exception as error:
                refusals.append(error)
                wire.send(channel.connection, str(error))
            else:
                wire.send(channel.connection, self._offer(channel.slabs[-1]))
        return reply

    def _slab(self, size: int) -> Array:
        return lease(self.crew.batches, size + _SLACK * self.crew.pinned)

    def _offer(self, slab: Array) -> tuple[int, int]:
        offset = self.crew.arena._offset(slab.ctypes.data)
        assert offset is not None
        return offset, len(slab) - _SLACK * self.crew.pinned

    def _death(self, channel: Channel, job: Job) -> WorkerError:
        job.progress = SimpleNamespace(stage=channel.stage, offset=channel.offset)
        pid, code = self.crew.fate(channel.worker)
        if not pid:
            return WorkerError("The worker processes could not start. They printed the cause.")
        how = "ended" if code is None else f"exited with code {code}"
        if code is not None and code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if elsewhere := self.crew.delay(channel):
            how += f" before it came to this batch, {elsewhere}"
        advice = " The system does that when memory runs out." * (code == -signal.SIGKILL)
        return WorkerError(
            f"Worker process {pid} {how}.{advice} The next loop starts new workers, and "
            "loader.load_state_dict(loader.state_dict()) makes it go on from here."
        )


class _Progress:
    """Where a job is while it waits for a worker, or is with one."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self.channel: Channel | None = None

    @property
    def stage(self) -> Stage:
        return self.channel.stage if self.channel else "fetch"

    @property
    def offset(self) -> int | None:
        return self.channel.offset if self.channel else None

    @property
    def delay(self) -> str:
        """What it waits behind, which is then the place to name."""
        return self._crew.delay(self.channel) if self.channel else self._crew.stragglers()
