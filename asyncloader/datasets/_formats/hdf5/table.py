"""The keys of an HDF5 dataset as one table, read in place or through a cache of blocks."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncloader._util import dtypes, trees
from asyncloader._util.dtypes import Array, DType
from asyncloader._util.layout import Field
from asyncloader.datasets._blocks._cache import BlockCache, Blocks
from asyncloader.datasets._columns import Column, native
from asyncloader.datasets._formats.hdf5.parts import H5pyRows
from asyncloader.datasets._rows import ConcatColumn

_MAX_BLOCK_BYTES = 64 << 20  # taller chunks are cut into several blocks, and decoded for each
_FREE_BLOCK_BYTES = 256 << 10  # of a block in a file that has no chunks of its own
_OBJECT_BYTES = 1024  # a guess at a value of variable length


def fields_of(field: Field) -> Any:
    """A row as a tree of `Field`: a dict for a compound type."""
    if not field.dtype.names:
        return field
    members = {name: field.dtype[name] for name in field.dtype.names}
    return {
        name: fields_of(Field(field.shape + dtype.shape, _without_notes(dtype.base)))
        for name, dtype in members.items()
    }


def _without_notes(dtype: DType) -> DType:
    return dtype if dtype.names else np.dtype(dtype.str)


class KeyColumn:
    """One key's rows in all files. Its leaves are the members of a compound type, or itself."""

    def __init__(self, parts: Sequence[Column]) -> None:
        self._parts = [part for part in parts if part.length] or [parts[0]]
        *self._starts, self.length = 0, *itertools.accumulate(p.length for p in self._parts)
        self._column = self._parts[0] if len(self._parts) == 1 else ConcatColumn(self._parts)
        if (
            len(stored := {part.field.dtype for part in self._parts}) > 1
        ):  # in padding or text width
            widest = functools.reduce(np.promote_types, stored)
            self._column.field = Field(self._column.field.shape, widest)
        self._record = self._column.field
        self.schema = fields_of(self._record)
        leaves, structure = trees.flatten(self.schema)
        self._paths = structure.paths()
        # As `BlockCache` takes them: None for Python objects, of which a row is always one.
        self.fields: list[Field | None] = [None if f.dtype.hasobject else f for f in leaves]
        self._is_simple = self.fields == [self._record]
        self.row_bytes = self._record.nbytes + _OBJECT_BYTES * self.fields.count(None)
        self.is_blocked = any(map(_height, self._parts))
        self.ways = {getattr(part, "way", "read in place") for part in self._parts}
        self.locate = self._column.locate

    def bounds(self) -> Array:
        """Where its blocks start, and its length."""
        starts = []
        for start, part in zip(self._starts, self._parts, strict=True):
            height = _height(part) or max(1, _FREE_BLOCK_BYTES // max(1, self.row_bytes))
            pieces = min(height, max(1, -(-height * self.row_bytes // _MAX_BLOCK_BYTES)))
            first = -(getattr(part, "first", 0) % height)
            cuts = np.arange(0, height, -(-height // pieces))
            own = np.add.outer(np.arange(first, part.length, height), cuts).ravel()
            starts += [[start], own[(own > 0) & (own < part.length)] + start]
        return np.concatenate([*starts, [self.length]])

    def read_into(self, indices: Array, outs: Sequence[Array]) -> None:
        """Fill an array for each leaf, if it is not blocked."""
        records = self._records(outs)
        self._column.read_into(indices, records)
        self._split(records, outs)

    def read_range(self, start: int, stop: int, outs: Sequence[Array]) -> None:
        """Fill an array for each leaf with consecutive rows."""
        records, at = self._records(outs), start
        while at < stop:
            number = bisect.bisect_right(self._starts, at) - 1
            part, local = self._parts[number], at - self._starts[number]
            count = min(stop - at, part.length - local)
            target = records[at - start : at - start + count]
            if isinstance(part, H5pyRows) and part.height:
                count = min(count, part.height - (local + part.first) % part.height)
                target = target[:count]
            fits = part.field.dtype == target.dtype
            piece = target if fits else np.empty(target.shape, part.field.dtype)
            if isinstance(part, H5pyRows):
                part.read_range(local, local + count, piece)
            else:
                part.read_into(np.arange(local, local + count), piece)
            if not fits:
                target[...] = piece
            at += count
        self._split(records, outs)

    def _records(self, outs: Sequence[Array]) -> Array:
        if self._is_simple:
            return outs[0]
        return np.empty((len(outs[0]), *self._record.shape), self._record.dtype)

    def _split(self, records: Array, outs: Sequence[Array]) -> None:
        if self._is_simple:
            return
        for path, out in zip(self._paths, outs, strict=True):
            values = functools.reduce(np.ndarray.__getitem__, path, records)  # type: ignore[arg-type]
            if values.ndim == out.ndim:
                out[...] = values
            else:
                out[...] = np.fromiter(values.tolist(), object, len(out))


def _height(part: Column) -> int:
    return part.height if isinstance(part, H5pyRows) else 0


class _Loader:
    """A cache's `load`. `readers` fill so many arrays each with a range of rows."""

    def __init__(
        self, bounds: Array, readers: list[tuple[Callable[[int, int, Any], None], int]]
    ) -> None:
        self._bounds, self._readers = bounds, readers

    def __call__(self, blocks: list[int], outs: list[list[Array]]) -> None:
        for block, arrays in zip(blocks, outs, strict=True):
            start, stop, used = self._bounds.item(block), self._bounds.item(block + 1), 0
            for read, count in self._readers:
                read(start, stop, arrays[used : used + count])
                used += count


def _cache(
    bounds: Array, keys: list[KeyColumn], readers: list[Callable[[int, int, Any], None]]
) -> BlockCache:
    load = _Loader(bounds, [(read, len(k.fields)) for read, k in zip(readers, keys, strict=True)])
    fields = [field for key in keys for field in key.fields]
    return BlockCache(bounds, fields, load, nbytes=sum(k.row_bytes * k.length for k in keys))


def _read_through(cache: BlockCache, start: int, stop: int, outs: Any) -> None:
    cache.read_into(np.arange(start, stop), outs)


class KeyTable:
    """Samples shaped like `shape`, a tree whose leaves are keys of one length.

    The chunked key with the largest rows sets the blocks, and the other chunked keys are cached
    along with it. One whose chunks straddle those blocks gets a second cache beneath, so that it
    is not decoded anew for each.
    """

    def __init__(self, shape: Any) -> None:
        keys: list[KeyColumn]
        keys, structure = trees.flatten(shape)
        self.length, self.locate = keys[0].length, keys[0].locate
        self.schema = structure.build(key.schema for key in keys)
        self._build = trees.flatten(self.schema)[1].build
        self._fields = [field for key in keys for field in key.fields]
        leaves = trees.flatten(self.schema)[0]
        self._numeric = [dtypes.category(field.dtype) != "other" for field in leaves]
        self._text = [field.dtype.kind == "S" for field in leaves]
        self.fills_slabs = all(self._numeric)
        # What a batch of other objects looks like is for the loader's collate step to say.
        self.collates = all(map(max, self._numeric, self._text))
        self.ways = sorted({way for key in keys for way in key.ways})
        self._shape = shape

        ends = list(itertools.accumulate(len(key.fields) for key in keys))
        spans = [range(end - len(key.fields), end) for key, end in zip(keys, ends, strict=True)]
        pairs = list(zip(keys, spans, strict=True))
        self._readers = [(key.read_into, list(span)) for key, span in pairs if not key.is_blocked]
        self._caches: list[BlockCache] = []
        if blocked := [key for key in keys if key.is_blocked]:
            self._cache_blocks(blocked)
            cached = [leaf for key, span in pairs if key.is_blocked for leaf in span]
            self._readers.append((self._caches[-1].read_into, cached))

    def _cache_blocks(self, keys: list[KeyColumn]) -> None:
        leader = max(keys, key=lambda key: key.row_bytes)
        bounds = leader.bounds()
        readers: list[Callable[[int, int, Any], None]] = []
        for key in keys:
            if key is leader or np.isin(bounds, own := key.bounds()).all():
                readers.append(key.read_range)
            else:
                self._caches.append(_cache(own, [key], [key.read_range]))
                readers.append(functools.partial(_read_through, self._caches[-1]))
        self._caches.append(_cache(bounds, keys, readers))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._shape,)

    @property
    def blocks(self) -> Blocks | None:
        return self._caches[-1].blocks if self._caches else None

    def release(self) -> None:
        for cache in self._caches:
            cache.release()

    def read_into(self, indices: Array, out: Any) -> None:
        self._fill(indices, trees.flatten(out)[0])

    def batch(self, indices: Array) -> Any:
        leaves = zip(self._read(indices), self._numeric, strict=True)
        return self._build(rows if numeric else _listed(rows) for rows, numeric in leaves)

    def rows(self, indices: list[int]) -> list[Any]:
        leaves = zip(self._read(np.array(indices, np.int64)), self._numeric, strict=True)
        columns = [map(_own, rows) if numeric else _listed(rows) for rows, numeric in leaves]
        return [self._build(values) for values in zip(*columns, strict=True)]

    def row(self, index: int) -> Any:
        return self.rows([index])[0]

    def _read(self, indices: Array) -> list[Array]:
        fields = (field or Field((), object) for field in self._fields)
        outs = [np.empty((len(indices), *field.shape), field.dtype) for field in fields]
        self._fill(indices, outs)
        return outs

    def _fill(self, indices: Array, outs: list[Array]) -> None:
        for read, leaves in self._readers:
            read(indices, [outs[leaf] for leaf in leaves])


def _listed(rows: Array) -> list[Any]:
    """Rows that are not numbers, each on its own."""
    return list(map(_own, rows if rows.dtype.kind in "mM" else rows.tolist()))


def _own(value: Any) -> Any:
    """A value that shares no memory with the cache or with other samples."""
    if isinstance(value, np.ndarray):
        return value.astype(native(value.dtype))
    return list(map(_own, value)) if isinstance(value, list) else value
