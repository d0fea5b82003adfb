"""Rows of the arrays in a Zarr store."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asyncloader._util import filenames
from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import warn
from asyncloader.datasets._formats.keys import fields_of, key_names
from asyncloader.datasets._formats.zarr.array import ZarrArray
from asyncloader.datasets._formats.zarr.stores import Hierarchy, Node, Store, open_store
from asyncloader.datasets._protocol import BlockDataset
from asyncloader.errors import DataError, OptionError

_LISTED = 20  # An error names this many of a store's arrays.


class ZarrDataset(BlockDataset):
    """The rows of arrays in a Zarr store of version 2 or 3, in a folder or a zip file.

    `keys` are paths inside the store: one gives arrays, a list tuples, and a dict `{name: key}`
    dicts. Without them, the store's only array is read, or a dict of all its arrays if they have
    one length. Values are those that zarr gives, so an array that xarray packed gives a warning.

    Chunks are decoded whole, so shuffle with `shuffle="blocks"`. The other options are for URLs,
    as in `open_files`.
    """

    def __init__(
        self,
        path: filenames.PathLike,
        keys: str | Sequence[str] | Mapping[Any, str] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self._store = store = open_store(
            path, storage_options=storage_options, cache=cache, cache_bytes=cache_bytes
        )
        try:
            hierarchy = Hierarchy(store)
            names, structure = key_names(_default_keys(store, hierarchy) if keys is None else keys)
            arrays = [_open_array(store, hierarchy, name) for name in names]
        finally:
            store.release()
        for name, array in zip(names, arrays, strict=True):
            if array.shape[0] != arrays[0].shape[0]:
                raise DataError(
                    f"In {store.path!r}, {names[0]!r} has {arrays[0].shape[0]} rows but {name!r} "
                    f"has {array.shape[0]}. Choose keys of one length."
                )
            if packing := array.packing():
                warn(
                    f"{array.path!r} holds packed values, with {packing!r:.200}. ZarrDataset gives "
                    "them as they are stored, as zarr does. To get xarray's values, mask and scale "
                    "them in a batch_transform."
                )
        self._arrays, self._structure = arrays, structure
        largest = max(arrays, key=lambda array: array.row_bytes)
        self._bounds = largest.bounds()
        # Chunks that straddle the blocks get a cache, or each block would decode them again.
        self._readers = [
            array
            if array is largest or not (self._bounds[:-1] % array.chunks[0]).any()
            else _CachedArray(array)
            for array in arrays
        ]
        fields = structure.build(fields_of(array.field) for array in arrays)
        nbytes = sum(array.row_bytes * array.shape[0] for array in arrays)
        super().__init__(np.diff(self._bounds), fields, nbytes=nbytes)

    def read_block(self, block: int, out: Any) -> None:
        start, stop = self._bounds[block : block + 2].tolist()
        for path, array, reader in zip(
            self._structure.paths(), self._arrays, self._readers, strict=True
        ):
            own = out[path[0]] if path else out
            if isinstance(own, np.ndarray):
                reader.read(start, own)
            else:
                records = np.empty((stop - start, *array.field.shape), array.field.dtype)
                reader.read(start, records)
                _split(records, own)

    def locate(self, index: int) -> str:
        return self._store.path

    def release(self) -> None:
        super().release()
        for reader in self._readers:
            reader.release()
        self._store.release()


class _CachedArray(BlockDataset):
    def __init__(self, array: ZarrArray) -> None:
        self._array, self._bounds = array, array.bounds()
        super().__init__(
            np.diff(self._bounds), array.field, nbytes=array.row_bytes * array.shape[0]
        )

    def read_block(self, block: int, out: Any) -> None:
        self._array.read(self._bounds.item(block), out)

    def read(self, start: int, out: Array) -> None:
        rows = np.empty(out.shape, out.dtype)  # `out` may not be contiguous.
        self.read_rows(np.arange(start, start + len(out)), rows)
        out[...] = rows

    def release(self) -> None:
        super().release()
        self._array.release()


def _split(records: Array, out: Any) -> None:
    """Copy each member of a structured array to its place in a dict of arrays."""
    if isinstance(out, dict):
        for name, member in out.items():
            _split(records[name], member)
    else:
        out[...] = records


def _open_array(store: Store, hierarchy: Hierarchy, name: str) -> ZarrArray:
    key = "/".join(part for part in name.split("/") if part)
    if {".", ".."} & set(key.split("/")):
        raise DataError(f"{name!r} is not a key within {store.path!r}.")
    if (node := hierarchy.array(key)) is None:
        raise OptionError(
            f"{store.path!r} has no array {name!r}. {_listing(store, hierarchy.arrays())}"
        )
    return ZarrArray(store, key, node)


def _default_keys(store: Store, hierarchy: Hierarchy) -> str | dict[str, str]:
    nodes = hierarchy.arrays()
    if not nodes:
        raise DataError(f"No Zarr array was found in {store.path!r}. {_listing(store, nodes)}")
    shapes = {key: node.metadata.get("shape") for key, node in nodes.items()}
    keys = [key for key, shape in shapes.items() if shape != []] or list(nodes)
    if len({str(shape[0]) for shape in shapes.values() if shape and type(shape) is list}) > 1:
        raise OptionError(
            f"The arrays of {store.path!r} differ in length, so choose some with keys=. "
            f"{_listing(store, nodes)}"
        )
    return keys[0] if len(keys) == 1 else {key: key for key in keys}


def _listing(store: Store, nodes: dict[str, Node]) -> str:
    if "" in nodes:
        return "It is itself an array, so leave keys out."
    if not nodes and store.path.startswith(("http://", "https://")):
        return "A web server cannot be listed, so give keys, or consolidate the store's metadata."
    if not nodes:
        return "An array is a folder with a zarr.json or a .zarray in it."
    shown = [f"{key!r} {node.metadata.get('shape')!r:.80}" for key, node in nodes.items()]
    more = f" and {len(shown) - _LISTED} more" if len(shown) > _LISTED else ""
    return f"It has {', '.join(shown[:_LISTED])}{more}."
