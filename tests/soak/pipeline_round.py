"""One round on a pipeline: a random chain of steps, and a rude consumer."""

import asyncio
import contextlib
import json
import os
import time
from collections import Counter

import psutil

import asyncloader as al
from asyncloader.errors import WorkerError
from tests.pipeline import chains
from tests.pipeline.support import AsyncStream, Stream, numbers, uneven
from tests.soak.checker import Failure
from tests.soak.scenario import PATIENCE

_MOVES = ("resume", "close", "restart", "cancel_wait", "cancel_task", "dawdle", "kill", "stats")


def stamp(item):
    return numbers(uneven(item)), al.rng().random(), os.getpid()


class PipelineRound:
    """Its items are checked against plain generators, and no two may have the same draw."""

    def __init__(self, random, executors=("thread", "process", "fork")):
        self.tally = Counter()
        self.uvloop = random.random() < 0.3
        self._executor = random.choice(executors)
        # Without drops and pieces, the consumer can tell which of the source's items are in flight.
        self._traceable = random.random() < 0.3
        names = [n for n in chains.STEPS if not self._traceable or "map" in n or "batch" in n]
        self._names = chains.settled(random.choices(names, k=random.randint(1, 3)))
        splits = sum(chains.STEPS[name][1] is chains.flattened for name in self._names)
        self._length = 240 // 3**splits
        self._ordered = "unordered map" not in self._names
        self._limit = chains.least_limit(self._names) + random.randint(0, 8)
        if not self._traceable and random.random() < 0.5:
            self._limit = None
        self._source = random.choice([Stream, AsyncStream])
        self._plain = random.random() < 0.3
        self._script = [
            (random.randint(0, 12), random.choice(_MOVES), random.random()) for _ in range(8)
        ]
        self._seen, self._in_flight = [], set()
        self._items = self._pid = None

    def __str__(self):
        return (
            f"{self._source.__name__}, {self._names}, max_in_flight={self._limit}, "
            f"{self._executor}, plain={self._plain}: {[entry[:2] for entry in self._script]}"
        )

    async def play(self):
        self._owed = self._arranged(map(numbers, chains.expected(range(self._length), self._names)))
        self._pipeline = self._build()
        try:
            for count, move, dice in self._script:
                for _ in range(count):
                    await self._take()
                if self._goes_on:
                    await getattr(self, f"_{move}")(dice)
                    self.tally[move] += 1
            while self._goes_on:
                await self._take()
        finally:
            self._items = None
            await self._shut()
        if self._arranged(item for item, _ in self._seen) != self._owed:
            raise Failure("wrong, lost or repeated items")
        if len({draw for _, draw in self._seen}) < len(self._seen):
            raise Failure("repeated draws")
        self.tally["items"] = len(self._seen)

    def _arranged(self, items):
        return list(items) if self._ordered else sorted(items)

    @property
    def _goes_on(self):
        return len(self._seen) < len(self._owed)

    def _build(self):
        pipeline = al.Pipeline(self._source(self._length, self._read), self._limit)
        pipeline = chains.chain(pipeline, self._names)
        return pipeline.map(stamp, concurrency=2, executor=self._executor)

    def _read(self, number):
        if self._traceable and not any(number in item for item, _ in self._seen):
            self._in_flight.add(number)
            if len(self._in_flight) > self._limit:
                raise Failure(f"{len(self._in_flight)} items were in flight")
        return number

    def _receive(self, item):
        if item is None:
            raise Failure(f"lost: the loop ended after {len(self._seen)} of {len(self._owed)}")
        self._seen.append(item[:2])
        self._in_flight.difference_update(item[0])
        self._pid = item[2]

    async def _take(self, patience=PATIENCE):
        if not self._goes_on:
            return
        self._items = self._items or iter(self._pipeline)
        try:
            async with asyncio.timeout(patience):
                items = self._items
                self._receive(next(items, None) if self._plain else await anext(items, None))
        except TimeoutError:
            if patience == PATIENCE:
                raise Failure("hung") from None
        except WorkerError:
            if not self.tally["workers killed"]:
                raise
            await self._resume(0)

    def _state(self):
        return json.loads(json.dumps(self._pipeline.state_dict()))

    async def _shut(self):
        if self._plain:
            self._pipeline.close()
        else:
            await self._pipeline.aclose()

    # The moves. Each gets a number from 0 to 1.

    async def _resume(self, dice):
        if dice < 0.5:
            self._items = None
        self._pipeline.load_state_dict(self._state())
        self._items = None

    async def _close(self, dice):
        await self._shut()
        await self._resume(dice)

    async def _restart(self, _):
        state, self._items = self._state(), None
        await self._shut()
        self._pipeline = self._build()
        self._pipeline.load_state_dict(state)

    async def _cancel_wait(self, dice):
        for _ in range(6):
            await self._take(patience=dice**3 / 500)

    async def _cancel_task(self, dice):
        async def consume():
            async for item in self._pipeline:
                self._receive(item)

        await self._resume(dice)
        task = asyncio.create_task(consume())
        await asyncio.sleep(dice**2 / 100)
        task.cancel()
        excused = [WorkerError] * bool(self.tally["workers killed"])
        with contextlib.suppress(asyncio.CancelledError, *excused):
            await task
        await self._resume(0)

    async def _dawdle(self, dice):
        """Let every queue fill, with the event loop running and then blocked."""
        await asyncio.sleep(dice / 100)
        time.sleep(dice / 100)

    async def _kill(self, _):
        for child in psutil.Process().children(recursive=True):
            if child.pid == self._pid:
                self.tally["workers killed"] += 1
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()

    async def _stats(self, _):
        stats = self._pipeline.stats()
        if stats.bottleneck not in (*stats.stages, "consumer") or stats.batches > len(self._seen):
            raise Failure(f"wrong statistics:\n{stats}")
