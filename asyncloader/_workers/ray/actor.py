"""A Ray actor: it answers tasks, and gives large fields to Ray's object store as they are."""

import functools
import pickle
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._workers import pickling
from asyncloader._workers.core import WorkerCore, WorkerSpec
from asyncloader._workers.ray import cluster

_APART_FROM = 32 << 10  # a smaller field is cheaper to send inside the pickle


class Reply(NamedTuple):
    result: bytes
    buffers: list[Array]  # read-only on arrival
    began: float  # by the actor's `perf_counter`
    ended: float


class WorkerActor:
    """Each task says where the recipe is, so a new actor needs no setting up."""

    def __init__(self) -> None:
        self._host = WorkerCore()

    def greet(self) -> None:
        """Returns once the cluster has found room for the actor."""

    def answer(self, edition: int, spec: list[Any], task: bytes) -> Reply:
        """`recipe` holds one reference. In a list, Ray does not fetch it for every task."""
        began, buffers = perf_counter(), []

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if outside := raw.nbytes >= _APART_FROM:
                buffers.append(np.frombuffer(raw, np.uint8))
            return not outside

        fetch = functools.partial(_fetch, *spec)
        result = self._host.answer(edition, fetch, task, keep_inside=keep_inside)
        return Reply(result, buffers, began, perf_counter())


def _fetch(reference: Any) -> WorkerSpec:
    data, buffers = cluster.ray().get(reference)
    # The object store's arrays are read-only, which a dataset does not expect of its own.
    spec: WorkerSpec = pickling.unpack(data, [buffer.copy() for buffer in buffers])
    return spec
