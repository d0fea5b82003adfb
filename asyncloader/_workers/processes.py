"""Worker processes on this machine, as the loader sees them."""

import itertools
import os
import pickle
import signal
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncloader._dtypes import Array
from asyncloader._engine.flow import Flow
from asyncloader._engine.job import STAGES, Job, Stage, Step
from asyncloader._errors import OutOfMemory, WorkerError
from asyncloader._layout import ALIGNMENT
from asyncloader._workers import wire
from asyncloader._workers.crew import Channel, Crew
from asyncloader._workers.host import CANCELLED, OFFSET, STAGE, Recipe
from asyncloader._workers.pool import Answer, Exchange, Pool, packed
from asyncloader._workers.worker import Edition, Message, Reply
from asyncloader.memory._lease import lease

_SLACK = 4096  # after a pinned field, for the constants of the kernel that converts it
_FETCH = Step("fetch", id, "remote")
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
                crew = self._crew = Crew(self.count, self._gpu)  # it starts up while we pickle
                self._dismiss = weakref.finalize(self, crew.dismiss)
            new = packed(recipe, has_earlier=latest is not None)
            if (
                latest is None
                or latest.crew is not crew
                or (new and not wire.same(new, latest.packed))
            ):
                source = new or (latest and latest.packed)
                assert source is not None
                latest = self._latest = _Shipment(crew, source)
            return latest.exchange

    def dismiss(self) -> list[threading.Thread]:
        crew, self._crew, self._latest = self._crew, None, None
        if crew is None:
            return []
        self._dismiss()
        return [crew.keeper] if crew.parent == os.getpid() else []


class _Shipment:
    """One edition of the recipe, in memory that the workers map copy-on-write."""

    def __init__(self, crew: Crew, source: wire.Packed) -> None:
        self.crew = crew
        parts = [np.frombuffer(source.data, np.uint8), *source.buffers]
        starts = [0, *itertools.accumulate(-(-len(p) // ALIGNMENT) * ALIGNMENT for p in parts)]
        slab = lease(crew.control, starts[-1])
        places = [(start, len(part)) for start, part in zip(starts, parts, strict=False)]
        copies = [slab[start : start + size] for start, size in places]
        for copy, part in zip(copies, parts, strict=True):
            np.copyto(copy, part)
        self.packed = wire.Packed(copies[0], copies[1:])
        self._edition = Edition(next(_serials), crew.control._offset(slab.ctypes.data), places)
        self._sizes: Sequence[int] = ()  # of the slabs that the next batch will probably need

    def exchange(self, task: bytes, job: Job, flow: Flow) -> Answer:
        crew, serial = self.crew, next(_serials)
        slabs = [self._slab(size) for size in self._sizes]
        channel = crew.take(job, slabs)
        job.progress = _Progress(channel.gauge)

        def cancel() -> None:
            channel.gauge[CANCELLED] = serial

        reply = None
        try:
            with flow.on_stop(cancel):
                offers = [self._offer(slab) for slab in slabs]
                reply = self._converse(channel, Message(serial, self._edition, offers, task), slabs)
        except (EOFError, OSError):
            raise self._death(channel, flow) from None
        finally:
            crew.give_back(channel, answered=reply is not None)
        job.progress = None
        usual = itertools.chain(self._sizes, itertools.repeat(0))
        self._sizes = [
            max(size, old - old // 64) for size, old in zip(reply.sizes, usual, strict=False)
        ]
        buffers = [slabs[number][start : start + size].data for number, start, size in reply.places]
        pinned = {slab.ctypes.data: slab for slab in slabs} if crew.pinned else {}
        return Answer(pickle.loads(reply.result, buffers=buffers), channel.worker, pinned)

    def _converse(self, channel: Channel, message: Message, slabs: list[Array]) -> Reply:
        channel.connection.send(message)
        while type(reply := channel.connection.recv()) is int:  # no offer was that large
            try:
                slabs.append(self._slab(reply))
            except OutOfMemory as error:
                channel.connection.send(str(error))
            else:
                channel.connection.send(self._offer(slabs[-1]))
        assert isinstance(reply, Reply)
        return reply

    def _slab(self, size: int) -> Array:
        return lease(self.crew.batches, size + _SLACK * self.crew.pinned)

    def _offer(self, slab: Array) -> tuple[int, int]:
        offset = self.crew.arena._offset(slab.ctypes.data)
        assert offset is not None
        return offset, len(slab) - _SLACK * self.crew.pinned

    def _death(self, channel: Channel, flow: Flow) -> WorkerError:
        pid, code = self.crew.fate(channel.worker)
        if not pid:
            return WorkerError("The worker processes could not start. They printed the cause.")
        how = "ended" if code is None else f"exited with code {code}"
        if code is not None and code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        for other in self.crew.channels:
            if other.worker == channel.worker and other is not channel and other.gauge[STAGE] >= 0:
                assert other.job is not None
                place = flow.explain(other.job, _FETCH, _Progress(other.gauge).offset)
                how += f" while it loaded another batch, {place}"
        advice = " The system does that when memory runs out." * (code == -signal.SIGKILL)
        return WorkerError(
            f"Worker process {pid} {how}.{advice} The next loop starts new workers, and "
            "loader.load_state_dict(loader.state_dict()) makes it go on from here."
        )


class _Progress:
    """Where a worker is in a job."""

    def __init__(self, gauge: Any) -> None:
        self._gauge = gauge

    @property
    def stage(self) -> Stage:
        return STAGES[stage] if (stage := self._gauge[STAGE]) >= 0 else "fetch"

    @property
    def offset(self) -> int | None:
        offset: int = self._gauge[OFFSET]
        return offset if offset >= 0 and self._gauge[STAGE] >= 0 else None
