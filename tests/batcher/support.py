"""Models that a test can hold still, and calls that it can watch."""

import asyncio
import contextlib
import threading

import asyncloader as al
from tests.loader.support import PATIENCE, plain, soon

BLOCKER = 10**6


def double(batch):
    return batch * 2


class Model:
    """Notes every batch, and answers only while its gate is open."""

    def __init__(self, function=double):
        self.function = function
        self.batches = []
        self.gate = threading.Event()
        self.gate.set()

    def __call__(self, batch):
        self.batches.append(plain(batch))
        assert self.gate.wait(PATIENCE)
        return self.function(batch)


async def submit(batcher, sample, **options):
    """A task whose request has reached the batcher."""
    task = asyncio.create_task(batcher(sample, **options))
    await asyncio.sleep(0)
    return task


@contextlib.asynccontextmanager
async def busy(batcher, model, sample=BLOCKER):
    """Keep the model in one batch, which is left out of `model.batches`. Gives its caller."""
    model.gate.clear()
    model.batches.clear()
    task = await submit(batcher, sample)
    try:
        await soon(lambda: model.batches)
        model.batches.clear()
        yield task
    finally:
        model.gate.set()
        await outcomes([task])


async def outcomes(calls):
    async with asyncio.timeout(PATIENCE):
        return await asyncio.gather(*calls, return_exceptions=True)


async def together(model, samples, **options):
    """Each sample's answer or error, when all come at once."""
    async with al.Batcher(model, **options) as batcher:
        results = await outcomes(map(batcher, samples))
    assert counts(batcher)
    return results


def counts(batcher):
    """The counts that are not zero, which must add up."""
    stats = batcher.stats()
    names = ("answered", "failed", "rejected", "expired", "cancelled")
    found = {name: getattr(stats, name) for name in names if getattr(stats, name)}
    assert (sum(found.values()), stats.queue_depth) == (stats.requests, 0)
    return found


def as_async(generator_function):
    async def model(batch):
        with contextlib.closing(generator_function(batch)) as pieces:
            for piece in pieces:
                yield piece

    return model


async def read(stream):
    """A stream's pieces, followed by its error if it has one."""
    pieces = []
    try:
        async for piece in stream:
            pieces.append(piece)
    except Exception as error:
        pieces.append(error)
    return pieces
