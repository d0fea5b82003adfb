"""A worker process: it answers tasks, and writes large fields into the loader's shared memory."""

import functools
import select
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from asyncloader._workers import pickling
from asyncloader._workers.core import WorkerCore, WorkerSpec
from asyncloader._workers.process.slabs import Offer, OfferedMemory, Place
from asyncloader._workers.process.spec_file import receive


class Message(NamedTuple):
    serial: int
    spec_version: int
    offers: list[Offer]
    task: bytes


class Reply(NamedTuple):
    result: bytes
    places: list[Place]  # for each buffer of the result
    sizes: list[int]  # of the slabs that the batch took


def serve(
    connections: "list[Connection[Any, Any]]",
    statuses: list[Any],
    batches: int,
    spec: WorkerSpec | None = None,
) -> NoReturn:
    """Answer tasks, oldest first, until the loader closes a connection.

    A worker that has not inherited its `spec` asks the loader for each version.
    """
    offers = OfferedMemory(batches)
    core, poller = WorkerCore(offers), select.poll()
    numbers = {connection.fileno(): number for number, connection in enumerate(connections)}
    for descriptor in numbers:
        poller.register(descriptor, select.POLLIN)
    waiting: dict[int, Message] = {}
    while True:
        for descriptor, _ in poller.poll(0 if waiting else None):
            waiting[numbers[descriptor]] = connections[numbers[descriptor]].recv()
        number = min(waiting, key=lambda number: waiting[number].serial)
        serial, spec_version, offered, task = waiting.pop(number)
        offers.begin(connections[number], offered)
        result = core.answer(
            spec_version,
            functools.partial(_spec, spec, connections[number]),
            task,
            status=statuses[number],
            serial=serial,
            keep_inside=offers.keep_inside,
        )
        sizes = [buffer.nbytes for buffer in offers.taken.values()]
        pickling.send(connections[number], Reply(result, offers.places, sizes))


def _spec(spec: WorkerSpec | None, connection: "Connection[Any, Any]") -> WorkerSpec:
    if spec is None:
        pickling.send(connection, None)
        spec = pickling.unpack_apart(receive(connection))
    assert spec is not None
    return spec
