"""A dataset of each kind. Sample i is the integer `read(i)`, so a test can hook every read."""

import asyncio

import numpy as np


def same(index):
    return index


class _Sized:
    def __init__(self, length, read=same):
        self.length = length
        self.read = read

    def __len__(self):
        return self.length


class Indexed(_Sized):
    def __getitem__(self, index):
        return self.read(index)


class AsyncIndexed(_Sized):
    async def __getitem__(self, index):
        for _ in range(index * 7 % 3):  # so that reads finish out of order
            await asyncio.sleep(0)
        return self.read(index)


class Items(_Sized):
    def __getitem__(self, index):
        raise AssertionError("__getitems__ must be preferred")

    def __getitems__(self, indices):
        return [self.read(index) for index in indices]


class AsyncItems(_Sized):
    async def __getitem__(self, index):
        raise AssertionError("__getitems__ must be preferred")

    async def __getitems__(self, indices):
        await asyncio.sleep(0)
        return [self.read(index) for index in indices]


class Batched(_Sized):
    def get_batch(self, indices):
        return np.array([self.read(index) for index in indices.tolist()])


class AsyncBatched(_Sized):
    async def get_batch(self, indices):
        await asyncio.sleep(0)
        return np.array([self.read(index) for index in indices.tolist()])


class Filling(Batched):
    schema = np.empty((), np.int64)

    def read_into(self, indices, out):
        out[:] = [self.read(index) for index in indices.tolist()]


class _Unsized:
    def __init__(self, length, read=same):
        self.length = length
        self.read = read


class Stream(_Unsized):
    def __iter__(self):
        for index in range(self.length):
            yield self.read(index)


class AsyncStream(_Unsized):
    async def __aiter__(self):
        for index in range(self.length):
            await asyncio.sleep(0)
            yield self.read(index)


class _Resumable(_Unsized):
    """A stream that continues from a loaded state, once."""

    at = start = 0

    def _indices(self):
        start, self.start = self.start, 0
        self.at = start
        return range(start, self.length)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


class ResumableStream(_Resumable):
    def __iter__(self):
        for index in self._indices():
            sample = self.read(index)
            self.at = index + 1
            yield sample


class AsyncResumableStream(_Resumable):
    async def __aiter__(self):
        for index in self._indices():
            await asyncio.sleep(0)
            sample = self.read(index)
            self.at = index + 1
            yield sample


class Awaiting(_Sized):
    """An indexed dataset whose `read` is a coroutine function."""

    async def __getitem__(self, index):
        return await self.read(index)


PER_SAMPLE = [Indexed, AsyncIndexed]
INDEXED = [*PER_SAMPLE, Items, AsyncItems, Batched, AsyncBatched, Filling]
STREAMS = [Stream, AsyncStream]
RESUMABLE_STREAMS = [ResumableStream, AsyncResumableStream]
ALL = [*INDEXED, *STREAMS]
PLAIN = [Indexed, Items, Batched, Filling, Stream]
