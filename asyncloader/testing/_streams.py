"""The rules of a stream, which a real loader reads and resumes."""

import asyncio
import itertools
import warnings
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any, NamedTuple

from anyio.from_thread import BlockingPortal

from asyncloader._engine import closing
from asyncloader._loader.loader import DataLoader
from asyncloader._order.state_packing import unpack
from asyncloader._util.rng import READ, RngScope, current_scope
from asyncloader.samplers._shard import Shard
from asyncloader.testing import _fixes, _rules
from asyncloader.testing._rules import Violation, in_threads, reporting, require, rule, timed_out
from asyncloader.testing._snapshot import Snapshot

_END = object()


class _Pass(NamedTuple):
    samples: list[Snapshot]
    states: list[dict[str, Any]]  # the loader's, after each sample


def check_stream(first: Any, make: Callable[[], Any], portal: BlockingPortal, samples: int) -> None:
    name = type(first).__name__
    held = []
    if isinstance(first, Iterable | AsyncIterable):  # a ChunkDataset is neither
        with rule(name, "reading", _fixes.READING):
            held = _read_directly(first, portal, samples)
        for number, (sample, snapshot) in enumerate(held):
            if change := snapshot.change_to(Snapshot(sample)):
                finding = f"{name} reuses a buffer. Reading on changed item {number}: {change}."
                warnings.warn(f"{finding} {_fixes.REUSED_ITEM}", RuntimeWarning, stacklevel=3)
                break
    stream = make()
    with rule(name, "reading"):
        expected = portal.call(_load, stream, samples)
        require(bool(held or expected.samples), "it has no samples")
    stream = make()
    with rule(name, "determinism", _fixes.STREAM_DETERMINISM):
        require(bool(expected.samples), "a second pass gave no samples")
        again = portal.call(_load, stream, samples)
        _compare(expected.samples, again.samples, 0, "in another pass")
    count = len(expected.samples)
    with rule(name, "resume", _fixes.RESUME):
        saves, loads = hasattr(first, "state_dict"), hasattr(first, "load_state_dict")
        require(saves == loads, "it has only one of state_dict and load_state_dict")
        for cut in sorted({1, 2, 3, count // 2, count - 1} & set(range(1, count))):
            if mark := (state := unpack(expected.states[cut - 1]))["mark"]:
                mark.pop("began", None)  # or else the loader warns, and says less than this check
                rest = portal.call(_load, make(), samples - cut, state)
                how = f"restored to {mark!r:.200}, saved after sample {cut - 1}"
                _compare(expected.samples, rest.samples, cut, how)


def _compare(expected: list[Snapshot], found: list[Snapshot], start: int, how: str) -> None:
    for number, (wanted, got) in enumerate(itertools.zip_longest(expected[start:], found), start):
        require(got is not None, f"{how}, it ended where sample {number} was due")
        require(wanted is not None, f"{how}, it went on after its last sample, {number - 1}")
        if change := wanted.change_to(got):
            matches = [n for n, sample in enumerate(expected) if not sample.change_to(got)]
            if len(matches) == 1:
                raise Violation(f"{how}, it gave sample {matches[0]} where sample {number} was due")
            raise Violation(f"{how}, sample {number} differs: {change}")


async def _load(stream: Any, count: int, state: dict[str, Any] | None = None) -> _Pass:
    found = _Pass([], [])
    async with DataLoader(
        stream,
        None,
        shard=Shard(0, 1),
        collate_fn=lambda sample: Snapshot(sample),
        prefetch=1,
        timeout=_rules.TIMEOUT,
    ) as loader:
        if state is not None:
            loader.load_state_dict(state)
        async for snapshot in loader:
            found.samples.append(snapshot)
            found.states.append(loader.state_dict())
            if len(found.samples) == count:
                break
    return found


def _read_directly(stream: Any, portal: BlockingPortal, count: int) -> list[tuple[Any, Snapshot]]:
    """Read the first samples, and snapshot each as it is yielded. A loader would read ahead."""
    held: list[tuple[Any, Snapshot]] = []

    def begin() -> str:
        current_scope.set(RngScope(0, 0, (READ, 0), len(held)))
        return f"reading sample {len(held)}"

    def keep(sample: Any) -> bool:
        if sample is not _END:
            held.append((sample, Snapshot(sample)))
        return sample is not _END and len(held) < count

    def read() -> None:
        with reporting(begin()):
            iterator = iter(stream)
        try:
            while True:
                with reporting(begin()):
                    if not keep(next(iterator, _END)):
                        break
        finally:
            closing.close(iterator, stream)

    async def read_async() -> None:
        with reporting(begin()):
            iterator = aiter(stream)
        try:
            async with asyncio.timeout(_rules.TIMEOUT):
                while True:
                    with reporting(begin()):
                        if not keep(await anext(iterator, _END)):
                            break
        except TimeoutError:
            raise timed_out(what) from None
        finally:
            await closing.aclose(iterator, stream)

    what = f"reading the first {count} samples"
    if isinstance(stream, Iterable):
        in_threads(read, what=what)
    else:
        portal.call(read_async)
    return held
