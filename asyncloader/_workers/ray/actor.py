"""A Ray actor: it answers tasks, and gives large fields to Ray's object store as they are."""

import functools
from time import perf_counter
from typing import Any, NamedTuple

from asyncloader._util.dtypes import Array
from asyncloader._workers import pickling
from asyncloader._workers.core import WorkerCore, WorkerSpec
from asyncloader._workers.ray import cluster

_SHARE_FROM = 32 << 10  # a smaller field is cheaper to send inside the pickle


class Reply(NamedTuple):
    result: bytes
    buffers: list[Array]  # read-only on arrival
    began: float  # by the actor's `perf_counter`
    ended: float


class WorkerActor:
    """Each task refers to the `WorkerSpec`, so a new actor needs no setting up."""

    def __init__(self) -> None:
        self._core = WorkerCore()

    def ping(self) -> None:
        """Returns once the cluster has found room for the actor."""

    def answer(self, spec_version: int, spec: list[Any], task: bytes) -> Reply:
        """`spec` is a list of one object reference, since Ray would fetch a bare one every time."""
        began, buffers = perf_counter(), list[Array]()
        keep_inside = pickling.collector(buffers, _SHARE_FROM)
        fetch = functools.partial(_fetch, *spec)
        result = self._core.answer(spec_version, fetch, task, keep_inside=keep_inside)
        return Reply(result, buffers, began, perf_counter())


def _fetch(reference: Any) -> WorkerSpec:
    data, buffers = cluster.ray().get(reference)
    # The object store's arrays are read-only, which a dataset does not expect of its own.
    packed = pickling.Packed(data, [buffer.copy() for buffer in buffers])
    spec: WorkerSpec = pickling.unpack_apart(packed)
    return spec
