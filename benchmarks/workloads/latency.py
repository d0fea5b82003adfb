"""Reads that wait, as from an object store, with a limit on how many are in flight."""

import asyncio
import threading
import time

import numpy as np

import asyncloader as al

from .. import peers
from ..harness.case import BOUND, OURS, Case, Contestant, faster

SAMPLES = 8192
BATCH = 64
CONCURRENCY = 256
TAIL_PREFETCH = 32
READ_SECONDS = 0.02
SLOW_READ_SECONDS = 0.2


class Store:
    """Small samples behind a wait. One in `slow_every` waits ten times as long."""

    def __init__(self, size, slow_every=None):
        rng = np.random.default_rng(0)
        self.values = rng.random((size, 64), np.float32)
        self.labels = rng.integers(10, size=size)
        self.waits = [READ_SECONDS] * size
        if slow_every:
            for index in range(slow_every - 1, size, slow_every):
                self.waits[index] = SLOW_READ_SECONDS

    def __len__(self):
        return len(self.values)

    async def __getitem__(self, index):
        await asyncio.sleep(self.waits[index])
        return self.values[index], self.labels[index]


class BlockingStore:
    """The same reads, for loaders that cannot await."""

    def __init__(self, store):
        self.store = store

    def __len__(self):
        return len(self.store)

    def __getitem__(self, index):
        time.sleep(self.store.waits[index])
        return self.store.values[index], self.store.labels[index]


class Bare:
    """A fixed set of tasks that never stop reading, and batches handed over in order."""

    def __init__(self, store):
        self.store = store
        self.rng = np.random.default_rng(0)

    async def __aiter__(self):
        size = len(self.store)
        work = enumerate(self.rng.permutation(size).tolist())
        samples = [None] * size
        missing = [min(BATCH, size - start) for start in range(0, size, BATCH)]
        complete = [asyncio.Event() for _ in missing]

        async def read():
            for position, index in work:
                samples[position] = await self.store[index]
                number = position // BATCH
                missing[number] -= 1
                if not missing[number]:
                    complete[number].set()

        readers = [asyncio.create_task(read()) for _ in range(CONCURRENCY)]
        for number, event in enumerate(complete):
            await event.wait()
            yield peers.stack(samples[number * BATCH : (number + 1) * BATCH])
        await asyncio.gather(*readers)


def batch_function(store):
    """Return an `async def` that reads a batch. Its calls share the limit on reads in flight."""
    slots = asyncio.Semaphore(CONCURRENCY)

    async def read(index):
        async with slots:
            return await store[index]

    async def load(indices):
        return peers.stack(await asyncio.gather(*map(read, indices.tolist())))

    return load


def on_shared_loop(load):
    """Let several threads call the `async def` function `load`."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return lambda indices: asyncio.run_coroutine_threadsafe(load(indices), loop).result()


def _peers(size, batches_ahead, slow_tail):
    def torch_best(store):
        load = batch_function(store)
        workers = CONCURRENCY // BATCH
        return peers.torch_batches(
            lambda indices: asyncio.run(load(indices)),
            len(store),
            BATCH,
            workers,
            prefetch_factor=batches_ahead // workers,
        )

    def threaded(build):
        return lambda s: build(on_shared_loop(batch_function(s)), len(s), BATCH, batches_ahead)

    return [
        Contestant(
            "torch usual, 2 workers",
            lambda s: peers.torch_samples(BlockingStore(s), BATCH, workers=2),
            samples=2 * BATCH,
        ),
        Contestant(
            "torchdata usual",
            lambda s: peers.nodes_samples(BlockingStore(s), BATCH, CONCURRENCY),
            samples=size // 4,
        ),
        Contestant(
            "SPDL usual", lambda s: peers.spdl_samples(s, BATCH, CONCURRENCY), samples=size // 4
        ),
        Contestant(
            "Grain usual",
            lambda s: peers.grain_samples(BlockingStore(s), BATCH, num_threads=CONCURRENCY),
            samples=size // 4,
        ),
        # A worker has one batch in hand at a time, so each slow read idles it.
        Contestant("torch best", torch_best, samples=size // 4 if slow_tail else None),
        Contestant("torchdata best", threaded(peers.nodes_batches)),
        Contestant(
            "SPDL best",
            lambda s: peers.spdl_batches(batch_function(s), len(s), BATCH, batches_ahead),
        ),
        Contestant("Grain best", threaded(peers.grain_batches)),
    ]


def cases(settings):
    size = settings.size(SAMPLES)

    def case(name, detail, limit, slow_every=None, **options):
        def ours(store):
            return al.DataLoader(store, BATCH, shuffle=True, concurrency=CONCURRENCY, **options)

        return Case(
            name,
            f"{size:,} reads of {READ_SECONDS * 1e3:.0f} ms, {CONCURRENCY} in flight, batch "
            f"{BATCH}{detail}. The bound is bare asyncio with no limit on reading ahead.",
            size,
            lambda n: Store(n, slow_every),
            lambda store: [(store.values, store.labels)],
            [
                Contestant(BOUND, Bare, asynchronous=True),
                Contestant(OURS, ours, asynchronous=True),
                *_peers(size, options.get("prefetch", 2 * CONCURRENCY // BATCH), bool(slow_every)),
            ],
            [faster(f"at least {limit} of the bound", limit, [BOUND])],
        )

    tail = f"; 1% take {SLOW_READ_SECONDS * 1e3:.0f} ms, and `prefetch={TAIL_PREFETCH}`"
    return [
        case("latency", "", 0.95),
        case("latency, slow tail", tail, 0.85, slow_every=100, prefetch=TAIL_PREFETCH),
    ]
