"""The keys of an HDF5 dataset as one table, read in place or through a cache of blocks."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncloader._util import trees
from asyncloader._util.columns import Column
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._formats.hdf5.parts import H5pyRows, Run
from asyncloader.datasets._formats.keys import fields_of
from asyncloader.datasets._formats.rows import concatenate
from asyncloader.datasets._protocol import BlockDataset

_MAX_BLOCK_BYTES = 64 << 20  # A larger chunk is cut into several blocks, and decoded for each.
_FREE_BLOCK_BYTES = 256 << 10  # Blocks have this size in a file that has no chunks.
_OBJECT_BYTES = 1024  # A value of variable length counts as this size.
_OBJECT = Field((), object)


class KeyColumn:
    """One key's rows in all files. Its leaves are the members of a compound type, or itself."""

    def __init__(self, parts: Sequence[Column]) -> None:
        self._parts = [part for part in parts if part.length] or [parts[0]]
        *self._starts, self.length = 0, *itertools.accumulate(p.length for p in self._parts)
        self._column = concatenate(self._parts)
        self._record = self._column.field
        self.schema = fields_of(self._record)
        leaves, structure = trees.flatten(self.schema)
        self._paths = structure.paths()
        # A row of values of variable length is one object, whatever its shape.
        self.fields = [_OBJECT if field.dtype.hasobject else field for field in leaves]
        self.tree = structure.build(self.fields)
        self._is_simple = self.fields == [self._record] and self._record != _OBJECT
        self.row_bytes = self._record.nbytes + _OBJECT_BYTES * self.fields.count(_OBJECT)
        self.is_blocked = any(map(_height, self._parts))
        self.methods = {getattr(part, "method", "read in place") for part in self._parts}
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

    def read_spans(self, spans: list[tuple[int, int]], outs: list[Sequence[Array]]) -> None:
        """For each span of consecutive rows, fill an array for each leaf."""
        runs: dict[H5pyRows, list[Run]] = {}
        records, conversions = list(map(self._records, outs)), []
        for (start, stop), whole in zip(spans, records, strict=True):
            at = start
            while at < stop:
                number = bisect.bisect_right(self._starts, at) - 1
                part, local = self._parts[number], at - self._starts[number]
                count = min(stop - at, part.length - local)
                if isinstance(part, H5pyRows) and part.height:
                    count = min(count, part.height - (local + part.first) % part.height)
                piece = target = whole[at - start : at - start + count]
                if part.field.dtype != target.dtype:
                    piece = np.empty(target.shape, part.field.dtype)
                    conversions.append((piece, target))
                if isinstance(part, H5pyRows):
                    runs.setdefault(part, []).append((local, piece))
                else:
                    part.read_into(np.arange(local, local + count), piece)
                at += count
        for part, wanted in runs.items():
            part.read_runs(wanted)
        for piece, target in conversions:
            target[...] = piece
        for whole, arrays in zip(records, outs, strict=True):
            self._split(whole, arrays)

    def _records(self, outs: Sequence[Array]) -> Array:
        if self._is_simple and outs[0].flags.c_contiguous:
            return outs[0]
        return np.empty((len(outs[0]), *self._record.shape), self._record.dtype)

    def _split(self, records: Array, outs: Sequence[Array]) -> None:
        if records is outs[0]:
            return
        for path, out in zip(self._paths, outs, strict=True):
            values = functools.reduce(np.ndarray.__getitem__, path, records)  # type: ignore[arg-type]
            if values.dtype.hasobject:
                values = np.fromiter(map(_native, values.tolist()), object, len(out))
            out[...] = values


def _height(part: Column) -> int:
    return part.height if isinstance(part, H5pyRows) else 0


class _ChunkedKeys(BlockDataset):
    """Chunked keys that share one cache. A row is a tuple of the leaves of all of them.

    The key with the largest rows sets the blocks. A key whose chunks straddle those blocks gets a
    second cache beneath, so that its chunks are not decoded again for each block.
    """

    def __init__(self, keys: list[KeyColumn]) -> None:
        largest = max(keys, key=lambda key: key.row_bytes)
        self._keys, self._bounds = keys, largest.bounds()
        self._beneath = {
            number: _ChunkedKeys([key])
            for number, key in enumerate(keys)
            if key is not largest and not np.isin(self._bounds, key.bounds()).all()
        }
        fields = tuple(field for key in keys for field in key.fields)
        nbytes = sum(key.row_bytes * key.length for key in keys)
        super().__init__(np.diff(self._bounds), fields, nbytes=nbytes)

    def read_block(self, block: int, out: Any) -> None:
        self._al_read_blocks([block], [out])

    def _al_read_blocks(self, blocks: list[int], outs: list[list[Array]]) -> None:
        spans = [(self._bounds.item(block), self._bounds.item(block + 1)) for block in blocks]
        used = 0
        for number, key in enumerate(self._keys):
            own: list[Sequence[Array]] = [out[used : used + len(key.fields)] for out in outs]
            if number in self._beneath:
                for span, arrays in zip(spans, own, strict=True):
                    self._beneath[number].read_rows(np.arange(*span), tuple(arrays))
            else:
                key.read_spans(spans, own)
            used += len(key.fields)

    def release(self) -> None:
        super().release()
        for dataset in self._beneath.values():
            dataset.release()


class KeyTable:
    """Keys of one length, of which the chunked ones are read through a cache."""

    def __init__(self, keys: list[KeyColumn]) -> None:
        self.keys = keys
        ends = itertools.accumulate(len(key.fields) for key in keys)
        pairs = [(k, range(end - len(k.fields), end)) for k, end in zip(keys, ends, strict=True)]
        self._readers: list[tuple[Callable[[Array, Any], None], list[int]]]
        self._readers = [(key.read_into, list(span)) for key, span in pairs if not key.is_blocked]
        blocked = [key for key in keys if key.is_blocked]
        self.chunked = _ChunkedKeys(blocked) if blocked else None
        if self.chunked is not None:
            cached = [leaf for key, span in pairs if key.is_blocked for leaf in span]
            self._readers.append((self.chunked.read_rows, cached))

    def read_into(self, indices: Array, outs: Sequence[Array]) -> None:
        """Fill an array for each leaf of each key."""
        for read, leaves in self._readers:
            read(indices, tuple([outs[leaf] for leaf in leaves]))


def _native(value: Any) -> Any:
    """A copy of a value of variable length, with its arrays in this machine's byte order."""
    if isinstance(value, np.ndarray):
        return value.astype(value.dtype.newbyteorder("="))
    return list(map(_native, value)) if isinstance(value, list) else value
