"""The readers of datasets that are views of other datasets."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import numpy as np

from asyncloader._util import dtypes, trees
from asyncloader._util.buffers import unshared
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader._util.offload import Offload
from asyncloader.datasets._blocks import _views as _block_views
from asyncloader.datasets._readers import Readers, distinct, is_async, release_all, unsafe_of
from asyncloader.errors import DataError
from asyncloader.transforms._bare_torchvision import watched

Reader = Callable[[Any], Any]
_SAFE_THREADS = 8


def allocate(schema: Any, rows: int) -> Any:
    """Empty arrays for `rows` samples."""
    return trees.map_leaves(lambda field: np.empty((rows, *field.shape), field.dtype), schema)


def batch_reader(base: Readers) -> Reader | None:
    """`get_batch`, made from `read_into` if need be."""
    read_into = base.read_into
    if base.get_batch is not None or read_into is None:
        return base.get_batch

    def get_batch(indices: Array) -> Any:
        out = allocate(base.schema, len(indices))
        read_into(indices, out)
        return trees.map_leaves(dtypes.to_tensor, out) if base.tensors else out

    return get_batch


def item_reader(base: Readers) -> Reader:
    """`get_item`, made from another reader if need be."""
    if base.get_item is not None:
        return base.get_item
    base = with_own_buffers(base)
    if (get_items := base.get_items) is not None:
        return _then(base, lambda index: get_items([index]), lambda _, samples: samples[0])
    get_batch = batch_reader(base)
    assert get_batch is not None
    return _then(
        base,
        lambda index: get_batch(np.array([index], np.int64)),
        lambda _, batch: trees.map_leaves(lambda leaf: leaf[0], batch),
    )


def with_own_buffers(base: Readers) -> Readers:
    """The same readers, for code that keeps one result while the next is read."""
    if not base.reuses_buffers:
        return base

    def copying(read: Reader) -> Reader:
        async def read_async(key: Any) -> Any:
            return unshared([await read(key)])

        return read_async if base.is_async else lambda key: unshared([read(key)])

    batch, items = (read and copying(read) for read in (base.get_batch, base.get_items))
    return dataclasses.replace(base, get_batch=batch, get_items=items, reuses_buffers=False)


def _then(base: Readers, read: Reader, finish: Callable[[Any, Any], Any]) -> Reader:
    """A reader that gives `finish(key, read(key))`, and is async if `base` is."""
    if not base.is_async:
        return lambda key: finish(key, read(key))

    async def read_and_finish(key: Any) -> Any:
        return finish(key, await read(key))

    return read_and_finish


async def gather(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Await them all at once. When one fails, the others end before its error is raised."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def subset(base: Readers, chosen: range | Array) -> Readers:
    """Sample i is sample `chosen[i]` of `base`."""
    one: Callable[[int], int]
    many: Callable[[Array], Array]
    if isinstance(chosen, range):
        start, step = chosen.start, chosen.step if len(chosen) > 1 else 1
        one = chosen.__getitem__
        many = (lambda i: i + start) if step == 1 else (lambda i: i * step + start)
    else:
        one, many = chosen.item, chosen.take
    blocks = _block_views.of_subset(base.blocks, chosen)
    return dataclasses.replace(_reindexed(base, one, many), blocks=blocks)


def computed(base: Readers, one: Callable[[int], int]) -> Readers:
    """Sample i is sample `one(i)` of `base`."""
    return _reindexed(base, one, lambda i: np.fromiter(map(one, i.tolist()), np.int64))


def _reindexed(base: Readers, one: Callable[[int], int], many: Callable[[Array], Array]) -> Readers:
    into, batch, items, item = base.read_into, base.get_batch, base.get_items, base.get_item
    views, spans, columns = base.read_views, base.read_spans, base.get_columns
    return dataclasses.replace(
        base,
        read_into=into and (lambda indices, out: into(many(indices), out)),
        rows=lambda indices: base.rows(many(indices)),
        read_views=views and (lambda indices: views(many(indices))),
        read_spans=spans and (lambda indices, *parts: spans(many(indices), *parts)),
        get_columns=columns and (lambda indices, size: columns(many(indices), size)),
        get_batch=batch and (lambda indices: batch(many(indices))),
        get_items=items and (lambda indices: items(list(map(one, indices)))),
        get_item=item and (lambda index: item(one(index))),
        blocks=None,
        locate=lambda index: base.locate(one(index)),
    )


def enumerated(base: Readers) -> Readers:
    """Sample i is `(i, sample i of base)`."""
    into, batch, items, item = base.read_into, base.get_batch, base.get_items, base.get_item

    def read_into(indices: Array, out: Any) -> None:
        assert into is not None
        out[0][:] = indices
        into(indices, out[1])

    def number_batch(indices: Array, rows: Any) -> Any:
        return dtypes.to_tensor(indices.copy()) if base.tensors else indices.copy(), rows

    def number_items(indices: list[int], samples: Any) -> Any:
        return list(zip(indices, counted(samples, len(indices)), strict=True))

    return dataclasses.replace(
        base,
        read_into=into and read_into,
        arrays=(),
        read_views=None,
        read_spans=None,
        get_columns=None,
        schema=into and (Field((), np.int64), base.schema),
        get_batch=batch and _then(base, batch, number_batch),
        get_items=items and _then(base, items, number_items),
        get_item=item and _then(base, item, lambda index, sample: (index, sample)),
    )


def _like(base: Readers, **readers: Any) -> Readers:
    """Other readers of the samples of `base`, which keep what it says about where those lie."""
    kept = "optional_keys", "blocks", "locate", "release", "packings", "filters"
    return Readers(**{name: getattr(base, name) for name in kept} | readers)


def mapped(base: Readers, function: Reader) -> Readers:
    """Sample i is `function(sample i of base)`. If just one is async, the other uses a thread."""
    read, unsafe = item_reader(base), distinct([base.unsafe, unsafe_of(function)])
    if not base.is_async and not is_async(function):
        function = watched(function)
        return _like(base, get_item=lambda index: function(read(index)), unsafe=unsafe)
    (base,) = awaitable([base])
    read, apply, release = item_reader(base), function, base.release
    if not is_async(function):
        offload = Offload("map", 1 if unsafe_of(function) else _SAFE_THREADS)
        apply, release = offload.wrap(watched(function)), release_all([release, offload.release])

    async def get_item(index: int) -> Any:
        return await apply(await read(index))

    return _like(base, get_item=get_item, is_async=True, unsafe=unsafe, release=release)


def awaitable(parts: Sequence[Readers]) -> list[Readers]:
    """The same datasets, all async. Those that are not thread-safe share one thread."""
    pools = {True: Offload("read", 1), False: Offload("read", _SAFE_THREADS)}

    def convert(part: Readers) -> Readers:
        pool = pools[bool(part.unsafe)]
        wrap = _on_the_loop if part.in_memory else pool.wrap
        batch = batch_reader(part)
        return _like(
            part,
            get_batch=batch and wrap(batch),
            get_items=part.get_items and wrap(part.get_items),
            get_item=part.get_item and wrap(part.get_item),
            is_async=True,
            unsafe=part.unsafe,
            release=release_all([part.release, pool.release]),
        )

    return [part if part.is_async else convert(with_own_buffers(part)) for part in parts]


def _on_the_loop(read: Reader) -> Reader:
    async def call(key: Any) -> Any:
        return read(key)

    return call


def counted(samples: Any, count: int) -> Any:
    if len(samples) != count:
        raise DataError(f"A dataset gave {len(samples)} samples for {count} indices.")
    return samples
