"""The datasets of the soak. A sample shows whether it is intact, and who loaded it."""

import asyncio
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import asyncloader as al


class BadSample(ValueError):
    """Raised for some indices, every time."""


class Glitch(MemoryError):
    """Raised once, on request. `Skip` lets a `MemoryError` through."""


def payload(indices, width):
    return (np.asarray(indices)[..., None] * 7919 + np.arange(width)).astype(np.int32)


@dataclass(frozen=True)
class Maker:
    """Makes samples. Whoever first finds a file of orders in `folder` removes it and obeys."""

    width: int
    bad: frozenset
    folder: Path | None  # None for a calm run

    def __call__(self, index):
        if pause := self._pause(index):
            time.sleep(pause)
        return self._make(index)

    async def later(self, index):
        await asyncio.sleep(self._pause(index))
        return self._make(index)

    def _pause(self, index):
        return 0.002 if self.folder and index % 11 == 0 else 0

    def _make(self, index):
        if self._claim("glitch"):
            raise Glitch
        if self._claim("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if index in self.bad:
            raise BadSample(index)
        return {
            "index": index,
            "draw": al.rng().integers(2**62),
            "payload": payload(index, self.width),
            "pid": os.getpid(),
        }

    def _claim(self, order):
        if self.folder is None:
            return False
        try:
            os.unlink(os.path.join(self.folder, order))
        except FileNotFoundError:
            return False
        return True


@dataclass
class _Sized:
    length: int
    maker: Maker

    def __len__(self):
        return self.length


class Indexed(_Sized):
    def __getitem__(self, index):
        return self.maker(index)


class AsyncIndexed(_Sized):
    async def __getitem__(self, index):
        return await self.maker.later(index)


class Batched(_Sized):
    def get_batch(self, indices):
        return _stack([self.maker(index) for index in indices.tolist()])


class AsyncBatched(_Sized):
    async def get_batch(self, indices):
        return _stack([await self.maker.later(index) for index in indices.tolist()])


class _Counting:
    """A stream of indices that can be resumed."""

    def __init__(self, length):
        self.length = length
        self._next = self._start = 0

    def state_dict(self):
        return {"next": self._next}

    def load_state_dict(self, state):
        self._next = self._start = state["next"] % self.length

    def _count(self):
        start, self._start = self._start, 0
        for index in range(start, self.length):
            self._next = index + 1
            yield index


class Stream(_Counting):
    def __iter__(self):
        return self._count()


class AsyncStream(_Counting):
    async def __aiter__(self):
        for index in self._count():
            await asyncio.sleep(0)
            yield index


def build(kind, length, maker, *, awaited):
    """A dataset and its transform."""
    if kind == "stream":
        return (AsyncStream(length), maker.later) if awaited else (Stream(length), maker)
    if kind == "arrays":  # no code of ours runs, so there are no draws and no orders
        index = np.arange(length)
        fields = {"draw": -index, "payload": payload(index, maker.width), "pid": 0 * index}
        return al.datasets.ArrayDataset(index=index, **fields), None
    plain, coroutine = {"indexed": (Indexed, AsyncIndexed), "batched": (Batched, AsyncBatched)}[
        kind
    ]
    return (coroutine if awaited else plain)(length, maker), None


def _stack(samples):
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
