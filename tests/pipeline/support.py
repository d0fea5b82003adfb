"""Sources of each kind, and pipelines made at random whose output is known."""

import asyncio
import time

import numpy as np

import asyncloader as al
from tests.loader.support import Front

FRONTS = ["async", "plain", "uvloop"]


class Driver(Front):
    def own(self, pipeline):
        """Close the pipeline when the test ends."""
        self._loaders.append(pipeline)
        return pipeline


class _Place:
    """Counts up to `length` from where it stands, and then goes back to 0."""

    def __init__(self, length, read=int):
        self.length, self.read, self.next = length, read, 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]

    def _items(self):
        while self.next < self.length:
            item = self.read(self.next)
            self.next += 1
            yield item
        self.next = 0


class Stream(_Place):
    def __iter__(self):
        return self._items()


class AsyncStream(_Place):
    async def __aiter__(self):
        for item in self._items():
            yield item
            await asyncio.sleep(0)


async def drain(queue):
    while (item := await queue.get()) is not None:
        yield item


def same(item):
    return item


async def same_async(item):
    return item


def numbers(tree):
    """Every number in nested lists and arrays, in order."""
    if isinstance(tree, list):
        return [number for branch in tree for number in numbers(branch)]
    return np.ravel(tree).tolist()


def uneven(item):
    time.sleep(0.001 * (numbers(item)[0] % 5 == 0))
    return item


async def uneven_async(item):
    await asyncio.sleep(0.001 * (numbers(item)[0] % 4 == 0))
    return item


# Each gives the numbers from 0 to n - 1, in order.
SOURCES = {
    "list": lambda n: list(range(n)),
    "array": np.arange,
    "stream": Stream,
    "async stream": AsyncStream,
    "loader": lambda n: al.DataLoader(np.arange(n), 2),
    "stream loader": lambda n: al.DataLoader(AsyncStream(n), None),
    "pipeline": lambda n: al.Pipeline(range(n)).map(uneven, concurrency=2).batch(2),
}

# Each passes on every number once.
STEPS = {
    "map": lambda p: p.map(uneven, concurrency=3),
    "async map": lambda p: p.map(uneven_async, concurrency=3),
    "unordered map": lambda p: p.map(uneven, concurrency=3, in_order=False),
    "unordered async map": lambda p: p.map(uneven_async, concurrency=3, in_order=False),
    "batch": lambda p: p.batch(3, collate_fn=list),
    "timed batch": lambda p: p.batch(4, max_delay=0.0005, collate_fn=list),
    "instant batch": lambda p: p.batch(4, max_delay=0, collate_fn=list),
}


def build(source, length, steps, sieve):
    """A pipeline, and the numbers that it must give."""

    def keep(item):
        return not sieve or numbers(item)[0] // 2 % 3 != 1  # the same for both of a pair

    pipeline = al.Pipeline(SOURCES[source](length)).filter(keep)
    for step in steps:
        pipeline = STEPS[step](pipeline)
    return pipeline, list(filter(keep, range(length)))


def as_promised(items, steps):
    """The numbers in the items, sorted only if a step may reorder them."""
    found = numbers(items)
    return sorted(found) if any("unordered" in step for step in steps) else found
