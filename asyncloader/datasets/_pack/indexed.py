"""The readers of a `Pack` over an indexed dataset."""

import dataclasses
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader.collate._stacking import Columns
from asyncloader.datasets import _combine
from asyncloader.datasets._blocks._cache import Blocks
from asyncloader.datasets._pack.layouts import BestFit, Split
from asyncloader.datasets._pack.lengths import check, list_reader, name_of, parsed
from asyncloader.datasets._pack.rows import Packing, Rows
from asyncloader.datasets._readers import Readers


def packed(base: Readers, options: Packing, layout: Split | BestFit, lengths: Array) -> Readers:
    """Sample i is row i of `layout`, cut from the documents of `base`."""

    def plan(indices: Any) -> Rows:
        pieces = layout.pieces(np.asarray(indices, np.int64))
        return Rows(options, pieces, lengths[pieces.documents])

    def cut(rows: Rows, wanted: list[int], samples: list[Any]) -> tuple[Array, Array]:
        documents = parsed(base, wanted, samples)
        check(base, wanted, np.array([len(d.ids) for d in documents]), lengths[wanted])
        return rows.cut(dict(zip(wanted, documents, strict=True)))

    def tokens(rows: Rows) -> tuple[Array, Array]:
        if base.read_spans:
            ids = base.read_spans(rows.pieces.documents, rows.pieces.starts, rows.counts)
            return ids, ids
        wanted = _documents(rows)
        return cut(rows, wanted, read_list(wanted))

    def get_items(indices: list[int]) -> list[Any]:
        rows = plan(indices)
        return rows.samples(*tokens(rows))

    def get_columns(indices: Array, size: int) -> list[Columns]:
        rows = plan(indices)
        return rows.columns(*tokens(rows), size)

    async def get_items_async(indices: list[int]) -> list[Any]:
        wanted = _documents(rows := plan(indices))
        return rows.samples(*cut(rows, wanted, await _combine.gather(map(read_one, wanted))))

    def locate(index: int) -> str:
        documents = layout.pieces(np.array([index], np.int64)).documents
        more = f" and {len(documents) - 1} more" if len(documents) > 1 else ""
        return name_of(base, int(documents[0])) + more

    read_list, read_one = list_reader(base), _combine.item_reader(base)
    return Readers(
        get_items=get_items_async if base.is_async else get_items,
        get_columns=None if base.is_async else get_columns,
        columns_bytes=4 * options.seq_len if base.read_spans else 0,
        is_async=base.is_async,
        unsafe=base.unsafe,
        blocks=_blocks(base.blocks, layout),
        locate=locate,
        release=base.release,
    )


def _documents(rows: Rows) -> list[int]:
    return sorted(set(rows.pieces.documents.tolist()))


def _blocks(base: Blocks | None, layout: Split | BestFit) -> Blocks | None:
    """A row belongs to the block in which it, or its window, begins."""
    if base is None or base.samples is not None or not layout.length:
        return None
    bounds = np.unique(layout.rows_before(base.bounds))
    # The last row or window of a block reaches into the next one.
    needed = -(-(len(base.bounds) - 1) // (len(bounds) - 1)) + 1
    return dataclasses.replace(
        base, bounds=bounds, reserve=lambda count: base.reserve(needed * count)
    )
