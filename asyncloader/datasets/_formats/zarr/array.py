"""One array of a store: its checked metadata, and reading its chunks."""

import functools
import itertools
import math
import posixpath
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import require
from asyncloader._util.layout import Field
from asyncloader.datasets._formats.zarr import codecs
from asyncloader.datasets._formats.zarr.stores import MAX_BYTES, Node, Ranged, Store
from asyncloader.errors import DataError, MissingFileError

_MAX_BLOCKS = 1 << 26
_MAX_ACROSS = 1 << 20  # A row may be split into this many chunks.
_MAX_BLOCK_BYTES = 64 << 20  # Larger chunks are cut into several blocks, and decoded for each.
_OBJECT_BYTES = 64  # A text of variable length counts as this size.
_INDEX_BYTES = 64 << 20  # The latest shards' indexes are kept, up to this size.
_UNWRITTEN = 2**64 - 1

Place = tuple[int, ...]  # The number of a chunk or a shard along each axis.


class ZarrArray:
    """An array with at least one axis. In a sharded one, a chunk is a chunk within a shard."""

    def __init__(self, store: Store, key: str, node: Node) -> None:
        require("zarr", purpose="ZarrDataset", install="zarr")
        self._store, self._key, self._node = store, key, node
        self.path, source = store.shown(key), store.shown(node.source)
        self._prefix = posixpath.join(key, "")
        self._shards: Callable[[Place], tuple[Ranged, Array] | None] | None = None
        try:
            if codecs.names_pickle([v for k, v in node.metadata.items() if k != "attributes"]):
                raise ValueError(
                    "it has a pickle codec, which could run any code. Save the array again with "
                    "a dtype for numbers or text"
                )
            self._parse(node.metadata)
            self._check_sizes()
        except Exception as error:  # zarr and numcodecs raise many kinds for bad metadata.
            cause = f"it lacks or misnames {error}" if isinstance(error, KeyError) else error
            raise DataError(
                f"The array {self.path!r} cannot be read as {source!r} describes it: "
                f"{str(cause)[:500].rstrip('.')}."
            ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._store, self._key, self._node)

    def _parse(self, document: dict[str, Any]) -> None:
        from zarr.codecs import ShardingCodec
        from zarr.core.array import parse_array_metadata
        from zarr.core.array_spec import ArrayConfig
        from zarr.core.buffer.cpu import buffer_prototype
        from zarr.dtype import UInt64

        metadata: Any = parse_array_metadata(document)
        self.shape: tuple[int, ...] = metadata.shape
        if not self.shape:
            raise ValueError("it is a single value, with no axis of rows")
        spec = metadata.get_chunk_spec(
            (0,) * len(self.shape), ArrayConfig.from_dict({}), buffer_prototype
        )
        self._name: Callable[[Place], str] = metadata.encode_chunk_key
        self._fill = spec.dtype.default_scalar() if spec.fill_value is None else spec.fill_value
        dtype = spec.dtype.to_native_dtype()
        self.field = Field(self.shape[1:], object if dtype.hasobject else dtype.newbyteorder("="))
        self._per_shard: Place = ()
        if metadata.zarr_format == 2:
            self._steps = codecs.version2(metadata, spec)
        elif len(metadata.codecs) == 1 and isinstance(
            sharding := metadata.codecs[0], ShardingCodec
        ):
            pairs = zip(spec.shape, sharding.chunk_shape, strict=True)
            self._per_shard = tuple(outer // inner for outer, inner in pairs)
            index = replace(spec, shape=(*self._per_shard, 2), dtype=UInt64())
            self._index_steps = codecs.version3(sharding.index_codecs, index)
            self._index_bytes = 16 * math.prod(self._per_shard)
            for codec in sharding.index_codecs:
                self._index_bytes = codec.compute_encoded_size(self._index_bytes, index)
            self._index_is_first = sharding.index_location.value == "start"
            spec = replace(spec, shape=sharding.chunk_shape)
            self._steps = codecs.version3(sharding.codecs, spec)
        else:
            self._steps = codecs.version3(metadata.codecs, spec)
        if 0 in spec.shape and 0 not in self.shape:
            raise ValueError(f"its chunks have the shape {spec.shape}")
        self.chunks: tuple[int, ...] = tuple(max(1, size) for size in spec.shape)

    def _check_sizes(self) -> None:
        itemsize = _OBJECT_BYTES if self.field.dtype.hasobject else self.field.dtype.itemsize
        self.row_bytes = math.prod(self.shape[1:]) * itemsize
        height = min(self.chunks[0], self.shape[0]) or 1
        pieces = min(height, -(-height * self.row_bytes // _MAX_BLOCK_BYTES)) or 1
        self._cuts = range(0, height, -(-height // pieces))
        counts = [-(-size // chunk) for size, chunk in zip(self.shape, self.chunks, strict=True)]
        for what, found, limit in [
            ("bytes in a row", math.prod(n or 1 for n in self.shape[1:]) * itemsize, MAX_BYTES),
            ("bytes in a chunk", math.prod(self.chunks) * self.field.dtype.itemsize, MAX_BYTES),
            ("chunks across a row", math.prod(n or 1 for n in counts[1:]), _MAX_ACROSS),
            ("chunks in a shard", math.prod(self._per_shard), _MAX_BLOCKS),
            ("blocks of rows", counts[0] * len(self._cuts), _MAX_BLOCKS),
        ]:
            if found > limit:
                raise ValueError(f"it has {found:,} {what}, and the limit is {limit:,}")
        self._across = [range(count) for count in counts[1:]]

    def bounds(self) -> Array:
        """Where its blocks start, and its length."""
        starts = np.add.outer(np.arange(0, self.shape[0], self.chunks[0]), self._cuts).ravel()
        return np.append(starts[starts < self.shape[0]], self.shape[0])

    def packing(self) -> dict[str, Any]:
        """What xarray would apply to the stored values, by the CF conventions."""
        attributes = dict(self._node.metadata.get("attributes") or {})
        if "_ARRAY_DIMENSIONS" in attributes:
            attributes.setdefault("_FillValue", self._node.metadata.get("fill_value"))
        nan = ("None", "nan", "NaN", "AAAAAAAA+H8=")  # Version 3 has a float's bytes in base64.
        names = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
        return {name: attributes[name] for name in names if str(attributes.get(name)) not in nan}

    def read(self, start: int, out: Array) -> None:
        """Fill `out` with the rows from `start` on."""
        chunks, firsts = self.chunks, (start,) + (0,) * len(self._across)

        def copy(place: Place) -> bool:
            lows = [n * size - first for n, size, first in zip(place, chunks, firsts, strict=True)]
            part = out[tuple(slice(max(0, n), n + c) for n, c in zip(lows, chunks, strict=True))]
            if (chunk := self._chunk(place)) is None:
                part[...] = self._fill
                return False
            part[...] = chunk[max(0, -lows[0]) :][tuple(map(slice, part.shape))]
            return True

        down = range(start // chunks[0], (start + len(out) - 1) // chunks[0] + 1)
        written = self._store.each(copy, list(itertools.product(down, *self._across)))
        # Otherwise a store that has gone would read as fill values.
        if not all(written) and self._store.ranged(self._node.source) is None:
            raise MissingFileError(f"{self.path!r} was removed after the dataset was made.")

    def _chunk(self, place: Place) -> Array | None:
        """A decoded chunk, or None if it was never written."""
        if not self._per_shard:
            data = self._store.read(self._prefix + self._name(place))
            return None if data is None else self._decode(self._steps, data, "The chunk", place)
        outer, inner = zip(*map(divmod, place, self._per_shard), strict=True)
        if (shards := self._shards) is None:
            most = min(4096, _INDEX_BYTES // self._index_bytes + 1)
            shards = self._shards = functools.lru_cache(most)(self._open_shard)
        if (shard := shards(outer)) is None:
            return None
        offset, length = shard[1][inner].tolist()
        if offset == length == _UNWRITTEN:
            return None
        what = f"Chunk {inner} of the shard"
        if offset + length > shard[0].size:
            raise self._damaged(what, outer, f"it ends at byte {offset + length}, past the end")
        return self._decode(self._steps, shard[0].read(offset, length), what, outer)

    def _open_shard(self, place: Place) -> tuple[Ranged, Array] | None:
        if (shard := self._store.ranged(self._prefix + self._name(place))) is None:
            return None
        if shard.size < self._index_bytes:
            raise self._damaged("The shard", place, f"{shard.size} bytes cannot hold its index")
        start = 0 if self._index_is_first else shard.size - self._index_bytes
        data = shard.read(start, self._index_bytes)
        return shard, self._decode(self._index_steps, data, "The index of the shard", place)

    def _decode(self, steps: list[codecs.Step], data: Any, what: str, place: Place) -> Array:
        try:
            if not data:
                raise ValueError("it is empty")
            return codecs.decode(steps, data)
        except Exception as error:  # Each codec has errors of its own.
            raise self._damaged(what, place, str(error) or type(error).__name__) from None

    def _damaged(self, what: str, place: Place, cause: str) -> DataError:
        path = self._store.shown(self._prefix + self._name(place))
        return DataError(f"{what} {path!r} is damaged: {cause.rstrip('.')}.")

    def release(self) -> None:
        self._shards = None
