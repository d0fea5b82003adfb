"""The rules of an indexed or batched dataset, for each of its readers."""

import asyncio
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from anyio.from_thread import BlockingPortal

from asyncloader._util import trees
from asyncloader._util.rng import READ, RngScope, current_scope
from asyncloader._util.threads import join
from asyncloader.datasets._readers import readers_of
from asyncloader.testing import _fixes, _rules
from asyncloader.testing._rules import THREADS, Violation, in_threads, reporting, require, rule
from asyncloader.testing._snapshot import Snapshot

_METHODS = {
    "read_into": "read_into",
    "get_batch": "get_batch",
    "get_items": "__getitems__",
    "get_item": "__getitem__",
}
_SWITCHES = 200  # forced in one call; a long one then goes on at full speed


def check_indexed(
    first: Any, make: Callable[[], Any], portal: BlockingPortal, samples: int, *, concurrent: bool
) -> None:
    name = type(first).__name__
    with rule(name, "reading"):
        require((length := len(first)) > 0, "it has no samples")
    count = min(samples, length)
    indices = [i * (length - 1) // max(1, count - 1) for i in range(count)]
    readers = readers_of(first)
    kinds = [kind for kind in _METHODS if getattr(readers, kind)]
    if readers.get_items and readers.get_item:  # a loader that makes batches never calls the second
        kinds.remove("get_item")
    for kind in kinds:
        with contextlib.closing(_Reader(first, kind, portal)) as reader:
            expected = _first_pass(name, reader, indices)
        second = make()
        with rule(name, "determinism", _fixes.DETERMINISM):
            require(len(second) == length, f"its length was {length}, then {len(second)}")
            with contextlib.closing(_Reader(second, kind, portal)) as reader:
                for index in reversed(indices):
                    reader.compare([index], expected, "when it was read again")
        if concurrent:
            with contextlib.closing(_Reader(make(), kind, portal)) as reader:
                fix = _fixes.COROUTINES if reader.readers.is_async else _fixes.THREADS
                with rule(name, "concurrent use", fix):
                    for i in range(count):
                        group = [indices[(i + step) % count] for step in range(THREADS)]
                        reader.compare(group, expected, f"with {THREADS} calls at once")


def _first_pass(name: str, reader: "_Reader", indices: list[int]) -> dict[int, Snapshot]:
    held, expected = {}, {}
    with rule(name, "reading", _fixes.READING):
        for index in indices:
            (held[index],) = reader.read([index])
            expected[index] = Snapshot(held[index])
    if reader.kind in ("get_item", "get_items"):  # a loader copies a whole batch before it reads on
        with rule(name, "own samples", _fixes.OWN_SAMPLES):
            for index, sample in held.items():
                if change := expected[index].change_to(Snapshot(sample)):
                    raise Violation(f"reading others changed {reader.name(index)}: {change}")
    return expected


class _Reader:
    """One method of a dataset, called for one sample at a time, under that sample's `al.rng()`."""

    def __init__(self, dataset: Any, kind: str, portal: BlockingPortal) -> None:
        self.readers, self.kind, self._portal = readers_of(dataset), kind, portal

    def name(self, *indices: int) -> str:
        file = self.readers.locate(indices[0]) if len(indices) == 1 else None
        where = f" ({file!r})" if file else ""
        return f"sample {' or '.join(map(str, indices))}{where} from {_METHODS[self.kind]}"

    def compare(self, indices: list[int], expected: dict[int, Snapshot], how: str) -> None:
        for index, sample in zip(indices, self.read(indices), strict=True):
            if change := expected[index].change_to(Snapshot(sample)):
                raise Violation(f"{self.name(index)} differs {how}: {change}")

    def read(self, indices: list[int]) -> list[Any]:
        """The results of calls that are all in flight at once."""
        what = f"reading {self.name(*indices)}"
        if self.readers.is_async:
            return self._portal.call(self._gather, indices, what)
        results: list[Any] = [None] * len(indices)
        start = threading.Barrier(len(indices))

        def work(number: int) -> None:
            start.wait()
            with self._reading(indices[number]), _switching(_SWITCHES if len(indices) > 1 else 0):
                results[number] = self._unwrap(self._call(indices[number]))

        in_threads(*(functools.partial(work, number) for number in range(len(indices))), what=what)
        return results

    def close(self) -> None:
        join(self.readers.release(), _rules.PATIENCE)

    async def _gather(self, indices: list[int], what: str) -> list[Any]:
        async def work(index: int) -> Any:
            with self._reading(index):
                return self._unwrap(await self._call(index))

        try:
            return await asyncio.wait_for(asyncio.gather(*map(work, indices)), _rules.PATIENCE)
        except TimeoutError:
            raise _rules.timed_out(what) from None

    def _reading(self, index: int) -> contextlib.AbstractContextManager[None]:
        # The scope needs no reset, since the thread or the task ends with the call.
        current_scope.set(RngScope(0, 0, (READ, 0), index))
        return reporting(f"reading {self.name(index)}")

    def _unwrap(self, result: Any) -> Any:
        if self.kind == "get_items":
            (result,) = result
        return result

    def _call(self, index: int) -> Any:
        method = getattr(self.readers, self.kind)
        if self.kind == "get_item":
            return method(index)
        if self.kind == "get_items":
            return method([index])
        indices = np.array([index], np.int64)
        if self.kind == "get_batch":
            return method(indices)
        out = trees.map_leaves(lambda f: np.zeros((1, *f.shape), f.dtype), self.readers.schema)
        method(indices, out)
        return out


@contextlib.contextmanager
def _switching(times: int) -> Iterator[None]:
    """Yield to other threads at each line and each call, so that a rare race becomes likely."""

    def switch(*_: object) -> Any:
        nonlocal times
        times -= 1
        if times <= 0:
            stop()
            return None
        time.sleep(0)
        return switch

    def stop() -> None:
        sys.settrace(tracer)
        sys.setprofile(profiler)

    tracer, profiler = sys.gettrace(), sys.getprofile()
    if times:
        sys.settrace(switch)
        sys.setprofile(switch)
    try:
        yield
    finally:
        stop()
