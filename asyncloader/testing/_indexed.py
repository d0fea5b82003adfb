"""The rules of an indexed or batched dataset, for each of its readers."""

import asyncio
import contextlib
import functools
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from anyio.from_thread import BlockingPortal

from asyncloader._steps.user_calls import check_rows
from asyncloader._util import trees
from asyncloader._util.offload import Offload
from asyncloader._util.rng import READ, RngScope, current_scope
from asyncloader._util.threads import join
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import ContractError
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
            expected, reuse = _first_pass(name, reader, indices)
        if reuse and kind in ("get_item", "get_items"):  # a loader copies only whole batches
            with rule(name, "own samples", _fixes.OWN_SAMPLES):
                raise Violation(reuse)
        second = make()
        with rule(name, "determinism", _fixes.DETERMINISM):
            require(len(second) == length, f"its length was {length}, then {len(second)}")
            with contextlib.closing(_Reader(second, kind, portal)) as reader:
                for index in reversed(indices):
                    reader.compare([index], expected, "when it was read again")
        if kind != "get_item" and count > 1:
            with contextlib.closing(_Reader(second, kind, portal)) as reader:
                _check_batches(name, reader, indices[0], indices[-1])
        if concurrent:
            try:
                with contextlib.closing(_Reader(make(), kind, portal)) as reader:
                    _check_concurrent_use(name, reader, expected)
            except ContractError:
                if not (reuse and readers.unsafe) or readers.is_async:
                    raise
                warnings.warn(f"{name} {_fixes.REUSED_BATCH}", RuntimeWarning, stacklevel=3)


def _first_pass(
    name: str, reader: "_Reader", indices: list[int]
) -> tuple[dict[int, Snapshot], str]:
    """What each sample held when it was read, and how a later read changed one, if any did."""
    with rule(name, "reading", _fixes.READING):
        held = {index: reader.read([index])[0] for index in indices}
    changes = (
        f"reading others changed {reader.name(index)}: {change}"
        for index, (sample, snapshot) in held.items()
        if (change := snapshot.change_to(Snapshot(sample)))
    )
    return {index: snapshot for index, (_, snapshot) in held.items()}, next(changes, "")


def _check_batches(name: str, reader: "_Reader", first: int, last: int) -> None:
    """What reading one sample at a time cannot show. No call here differs by `al.rng()`."""
    method = _METHODS[reader.kind]
    with rule(name, "whole batches", _fixes.WHOLE_BATCHES):
        batch = reader.read_batch([first, last])
        if change := batch.change_to(reader.read_batch([first, last], fill=1)):
            raise Violation(f"{method} depends on what out held before: {change}")
        differ = reader.read_batch([first]).change_to(reader.read_batch([last]))
        if differ and not batch.change_to(reader.read_batch([last, first])):
            warnings.warn(f"{name}'s {method} {_fixes.ORDER}", RuntimeWarning, stacklevel=4)


def _check_concurrent_use(name: str, reader: "_Reader", expected: dict[int, Snapshot]) -> None:
    indices = list(expected)
    fix = _fixes.COROUTINES if reader.readers.is_async else _fixes.THREADS
    with rule(name, "concurrent use", fix):
        for i in range(len(indices)):
            group = [indices[(i + step) % len(indices)] for step in range(THREADS)]
            reader.compare(group, expected, f"with {THREADS} calls at once")


class _Reader:
    """One method of a dataset, called for one sample at a time, under that sample's `al.rng()`."""

    def __init__(self, dataset: Any, kind: str, portal: BlockingPortal) -> None:
        self.readers, self.kind, self._portal = readers_of(dataset), kind, portal
        # Single calls share a thread, as in a loader, so that a thread's own buffer is used again.
        self._thread = Offload("check", 1)

    def name(self, *indices: int) -> str:
        file = self.readers.locate(indices[0]) if len(indices) == 1 else None
        where = f" ({file!r})" if file else ""
        return f"sample {' or '.join(map(str, indices))}{where} from {_METHODS[self.kind]}"

    def compare(self, indices: list[int], expected: dict[int, Snapshot], how: str) -> None:
        for index, (_, snapshot) in zip(indices, self.read(indices), strict=True):
            if change := expected[index].change_to(snapshot):
                raise Violation(f"{self.name(index)} differs {how}: {change}")

    def read(self, indices: list[int]) -> list[tuple[Any, Snapshot]]:
        """The results of calls that are all in flight at once, and what each held on return."""
        what = f"reading {self.name(*indices)}"
        if self.readers.is_async or len(indices) == 1:
            return self._portal.call(self._gather, indices, what)
        results: list[Any] = [None] * len(indices)
        start = threading.Barrier(len(indices))

        def work(number: int) -> None:
            start.wait()
            with self._reading(indices[number]), _switching(_SWITCHES):
                results[number] = self._unwrap(self._call([indices[number]]))

        in_threads(*(functools.partial(work, number) for number in range(len(indices))), what=what)
        return results

    def read_batch(self, indices: list[int], fill: int = 0) -> Snapshot:
        """What one call gives for all of `indices`, if `out` starts with the value `fill`."""

        async def work() -> Snapshot:
            current_scope.set(RngScope(0, 0, (READ, 0), 0))
            batch = await self._caller(fill)(indices)
            if self.kind == "get_batch" and len(indices) > 1:
                check_rows(batch, len(indices))
            return Snapshot(batch)

        with reporting(f"reading the samples {indices} from {_METHODS[self.kind]}"):
            return self._portal.call(asyncio.wait_for, work(), _rules.TIMEOUT)

    def close(self) -> None:
        join(self.readers.release(), _rules.TIMEOUT)
        join(self._thread.release(), 1.0)  # It is idle, unless a read has already timed out.

    def _caller(self, fill: int = 0) -> Callable[[list[int]], Any]:
        call = functools.partial(self._call, fill=fill)
        return call if self.readers.is_async else self._thread.wrap(call)

    async def _gather(self, indices: list[int], what: str) -> list[Any]:
        call = self._caller()

        async def work(index: int) -> Any:
            with self._reading(index):
                return self._unwrap(await call([index]))

        try:
            return await asyncio.wait_for(asyncio.gather(*map(work, indices)), _rules.TIMEOUT)
        except TimeoutError:
            raise _rules.timed_out(what) from None

    def _reading(self, index: int) -> contextlib.AbstractContextManager[None]:
        # The scope needs no reset, since the thread or the task ends with the call.
        current_scope.set(RngScope(0, 0, (READ, 0), index))
        return reporting(f"reading {self.name(index)}")

    def _unwrap(self, result: Any) -> tuple[Any, Snapshot]:
        if self.kind == "get_items":
            (result,) = result
        return result, Snapshot(result)

    def _call(self, indices: list[int], fill: int = 0) -> Any:
        method = getattr(self.readers, self.kind)
        if self.kind == "get_item":
            return method(*indices)
        if self.kind == "get_items":
            return method(list(indices))
        if self.kind == "get_batch":
            return method(np.array(indices, np.int64))

        def allocate(field: Any) -> Any:
            array = np.zeros((len(indices), *field.shape), field.dtype)
            if array.dtype.kind in "biufcO":
                array[:] = fill
            return array

        out = trees.map_leaves(allocate, self.readers.schema)
        method(np.array(indices, np.int64), out)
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
    sys.settrace(switch)
    sys.setprofile(switch)
    try:
        yield
    finally:
        stop()
