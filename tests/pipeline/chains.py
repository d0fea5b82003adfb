"""Random chains of steps, each beside the plain generators that give the same items."""

import asyncio
import itertools
import math

import asyncloader as al
from tests.pipeline.support import numbers, uneven, uneven_async


def weight(item):
    return sum(numbers(item))


def pieces(item):
    """None to three, or many. No other item has the same, since a batch's first number differs."""
    first = numbers(item)[0]
    return [first * 64 + k for k in range(37 if first % 11 == 5 else weight(item) % 4)]


def generate(item):
    yield from pieces(uneven(item))


async def generate_async(item):
    for piece in pieces(await uneven_async(item)):
        yield piece
        await asyncio.sleep(0)


async def return_generator(item):
    return generate(item)


def keep(item):
    return weight(item) % 5 != 2


def refuse_some(item):
    if not keep(item):
        raise ValueError(item)
    return item


def flattened(items):
    return (piece for item in items for piece in pieces(item))


def batched(size):
    return lambda items: iter(lambda: list(itertools.islice(items, size)), [])


def kept(items):
    return filter(keep, items)


SKIP = al.Skip(10**9)
# What each adds to a pipeline, and what it does to an iterator.
STEPS = {
    "map": (lambda p: p.map(uneven, concurrency=3), iter),
    "async map": (lambda p: p.map(uneven_async, concurrency=3), iter),
    "unordered map": (lambda p: p.map(uneven, concurrency=3, in_order=False), iter),
    "filter": (lambda p: p.filter(keep, concurrency=2), kept),
    "skip": (lambda p: p.map(refuse_some, concurrency=2, on_error=SKIP), kept),
    "batch 2": (lambda p: p.batch(2, collate_fn=list), batched(2)),
    "batch 3": (lambda p: p.batch(3, collate_fn=list), batched(3)),
    "list": (lambda p: p.flat_map(pieces), flattened),
    "generator": (lambda p: p.flat_map(generate, concurrency=2), flattened),
    "async generator": (lambda p: p.flat_map(generate_async, concurrency=3), flattened),
    "hidden async generator": (lambda p: p.flat_map(lambda i: generate_async(i)), flattened),
    "awaited generator": (lambda p: p.flat_map(return_generator, concurrency=2), flattened),
}


def settled(names):
    """Without batches after an unordered map, whose members no generator can foretell."""
    first = names.index("unordered map") if "unordered map" in names else len(names)
    return names[:first] + [name for name in names[first:] if "batch" not in name]


def least_limit(names):
    return math.prod(int(name[-1]) for name in names if "batch" in name)


def chain(pipeline, names, steps=STEPS):
    for name in names:
        pipeline = steps[name][0](pipeline)
    return pipeline


def expected(items, names, steps=STEPS):
    items = iter(items)
    for name in names:
        items = steps[name][1](items)
    return list(items)
