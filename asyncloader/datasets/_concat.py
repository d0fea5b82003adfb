"""The readers of a `Concat`, which deal each batch's indices to its parts and join the results."""

import bisect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncloader._util import dtypes, rng, trees
from asyncloader._util.columns import by_part
from asyncloader._util.dtypes import Array
from asyncloader.datasets._blocks import _views as _block_views
from asyncloader.datasets._combine import (
    Reader,
    awaitable,
    batch_reader,
    counted,
    gather,
    item_reader,
    with_own_buffers,
)
from asyncloader.datasets._readers import Readers, distinct, release_all
from asyncloader.errors import CollateError


def concatenated(parts: Sequence[Readers], starts: list[int], length: int) -> Readers:
    """The samples of each part in turn; `starts` has the index of each part's first."""
    asynchronous = any(part.is_async for part in parts)
    parts = list(map(with_own_buffers, awaitable(parts) if asynchronous else parts))
    first, offsets = parts[0], np.array(starts, np.int64)
    items = [item_reader(part) for part in parts]
    batches = [reader for part in parts if (reader := batch_reader(part))]
    lists = [part.get_items for part in parts if part.get_items]
    fills = [part.read_into for part in parts if part.read_into]
    have_schemas = len(fills) == len(parts)
    # Parts known to differ go sample by sample, so the collate step promotes or explains.
    alike = have_schemas and all(
        (trees.flatten(part.schema), part.tensors) == (trees.flatten(first.schema), first.tensors)
        for part in parts
    )

    def find(index: int) -> tuple[int, int]:
        number = bisect.bisect_right(starts, index) - 1
        return number, index - starts[number]

    def get_item(index: int) -> Any:
        number, local = find(index)
        return items[number](local)

    def locate(index: int) -> str | None:
        number, local = find(index)
        return parts[number].locate(local)

    def read_into(indices: Array, out: Any) -> None:
        groups = by_part(offsets, indices)
        if len(groups) == 1:
            fills[groups[0][0]](groups[0][2], out)
            return
        targets, structure = trees.flatten(out)
        for number, places, local in groups:
            rows = [np.empty((len(local), *leaf.shape[1:]), leaf.dtype) for leaf in targets]
            with rng.at_rows(places.tolist()):
                fills[number](local, structure.build(rows))
            for target, piece in zip(targets, rows, strict=True):
                target[places] = piece

    def grouped(read: Callable[[int, Array], Any], join: Callable[[Any, list[int]], Any]) -> Reader:
        def plan(indices: Any) -> tuple[list[tuple[int, Array, Array]], list[int]]:
            groups = by_part(offsets, np.asarray(indices, np.int64))
            return groups, np.concatenate([group[1] for group in groups]).argsort().tolist()

        def read_part(number: int, places: Array, local: Array) -> Any:
            with rng.at_rows(places.tolist()):
                return read(number, local)

        async def await_part(number: int, places: Array, local: Array) -> Any:
            with rng.at_rows(places.tolist()):
                return await read(number, local)

        def read_plain(indices: Any) -> Any:
            groups, order = plan(indices)
            return join([read_part(*group) for group in groups], order)

        async def read_async(indices: Any) -> Any:
            groups, order = plan(indices)
            return join(await gather(await_part(*group) for group in groups), order)

        return read_async if asynchronous else read_plain

    get_batch = grouped(lambda number, local: batches[number](local), _join_batches)
    get_items = grouped(lambda number, local: lists[number](local.tolist()), _join_lists)
    return Readers(
        read_into=read_into if alike else None,
        schema=first.schema if alike else None,
        get_batch=get_batch if len(batches) == len(parts) and not have_schemas else None,
        get_items=get_items if len(lists) == len(parts) else None,
        get_item=get_item,
        is_async=asynchronous,
        rowwise=alike and all(part.rowwise for part in parts),
        in_memory=alike and all(part.in_memory for part in parts),
        tensors=all(part.tensors for part in parts),
        optional_keys=any(part.optional_keys for part in parts),
        unsafe=distinct(part.unsafe for part in parts),
        blocks=_block_views.of_concat([part.blocks for part in parts], starts, length),
        locate=locate,
        release=release_all(part.release for part in parts),
        packings=tuple(packing for part in parts for packing in part.packings),
        filters=tuple(digest for part in parts for digest in part.filters),
    )


def _join_lists(pieces: Sequence[Any], order: list[int]) -> list[Any]:
    samples = counted([sample for piece in pieces for sample in piece], len(order))
    return [samples[place] for place in order]


def _join_batches(batches: list[Any], order: list[int]) -> Any:
    if len(batches) == 1:
        return batches[0]
    structure = trees.flatten(batches[0])[1]
    paths, columns = structure.paths(), []
    for batch in batches:
        leaves, other = trees.flatten(batch)
        by_path = dict(zip(other.paths(), leaves, strict=True))
        if by_path.keys() != set(paths):
            raise CollateError(
                f"The datasets of a Concat or Mix give different fields: {paths} and "
                f"{other.paths()}."
            )
        columns.append([by_path[path] for path in paths])
    pairs = zip(paths, zip(*columns, strict=True), strict=True)
    return structure.build([_join_leaves(path, pieces, order) for path, pieces in pairs])


def _join_leaves(path: trees.Path, pieces: Sequence[Any], order: list[int]) -> Any:
    if not all(hasattr(piece, "shape") for piece in pieces):
        return _join_lists(pieces, order)
    shapes = sorted({tuple(piece.shape[1:]) for piece in pieces})
    if len(shapes) > 1:
        raise CollateError(
            f"In a Concat or Mix, {trees.field_name(path)} has shape {shapes[0]} in one dataset "
            f"but {shapes[1]} in another. Resize in a transform, or pass "
            "collate_fn=al.collate.Pad()."
        )
    join = sys.modules["torch"].cat if all(map(dtypes.is_tensor, pieces)) else np.concatenate
    return counted(join(pieces), len(order))[order]
