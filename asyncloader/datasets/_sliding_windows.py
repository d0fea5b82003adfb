"""Runs of consecutive rows as samples."""

import dataclasses
from typing import Any

import numpy as np

from asyncloader._util import checks, trees
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.collate import _stacking
from asyncloader.datasets import _combine
from asyncloader.datasets._blocks._cache import CACHE_BYTES, Blocks
from asyncloader.datasets._blocks._views import of_subset
from asyncloader.datasets._dataset import CheckedDataset
from asyncloader.datasets._file_starts import file_starts
from asyncloader.datasets._readers import Readers, readers_of, refuse_mixture
from asyncloader.errors import OptionError


class SlidingWindows(CheckedDataset):
    """Samples are `size` consecutive rows of `dataset`, stacked as in a batch.

    Windows start at the first row of each file and at every `stride` rows after it. None spans two
    files or two parts of a `Concat`, so the rows that cannot fill a last window are left out. A
    format of your own with several files must define `locate`, and keep each file's rows together.

    Windows do not see the gaps that a filter or a `Subset` leaves between rows, so filter the
    windows instead. A part of a random `split` is refused. With `al.Skip`, a bad row leaves out
    every window that holds it. For `shuffle="blocks"`, a window belongs to the block in which it
    starts, so the next block may be decoded twice.
    """

    def __init__(self, dataset: Any, size: int, stride: int = 1) -> None:
        size = checks.integer("size", size, minimum=1, maximum=2**62)
        stride = checks.integer("stride", stride, minimum=1, maximum=2**62)
        refuse_mixture(dataset, "SlidingWindows")
        readers_of(dataset)  # This refuses what cannot be read.
        starts = file_starts(dataset)
        self._dataset, self._layout = dataset, _Layout(starts, size, stride)
        self._al_file_starts = self._layout.firsts
        self._al_length = int(self._layout.firsts[-1])
        if len(dataset) and not self._al_length:
            where = "it has" if len(starts) == 2 else "the longest of its files has"
            raise OptionError(
                f"No window of size={size} fits in this {type(dataset).__name__}, because {where} "
                f"only {np.diff(starts).max()} rows. A window never spans two files."
            )

    def _al_readers(self, plain: bool) -> Readers:
        return _windows(readers_of(self._dataset, plain=plain), self._layout)

    def _al_details(self) -> list[str]:
        size, stride = self._layout.size, self._layout.stride
        return [f"of {type(self._dataset).__name__}", f"size={size}", f"stride={stride}"]


class _Layout:
    """File k has the rows `starts[k]:starts[k + 1]`, and the windows `firsts[k]:firsts[k + 1]`."""

    def __init__(self, starts: Array, size: int, stride: int) -> None:
        self.starts, self.size, self.stride = starts, size, stride
        self.firsts = np.append(0, ((np.diff(starts) - size) // stride + 1).clip(0).cumsum())

    def first_rows(self, windows: Any) -> Any:
        files = self.firsts.searchsorted(windows, "right") - 1
        return self.starts[files] + (windows - self.firsts[files]) * self.stride

    def rows(self, windows: Any) -> Array:
        """The rows of each window in turn."""
        rows: Array = np.add.outer(self.first_rows(windows), np.arange(self.size))
        return rows.ravel()

    def windows_before(self, rows: Array) -> Array:
        """How many windows start before each row."""
        files = self.starts[:-1].searchsorted(rows, "right") - 1
        begun = self.firsts[files] - (self.starts[files] - rows) // self.stride
        counts: Array = np.minimum(begun, self.firsts[files + 1])
        return counts


def _windows(base: Readers, layout: _Layout) -> Readers:
    base = _combine.with_own_buffers(base)
    batch, items, item = _combine.batch_reader(base), base.get_items, _combine.item_reader(base)
    # Any other `read_into` may call `al.rng()`, and so needs a call for each window.
    fill = base.read_into if base.rowwise else None

    def read_into(windows: Array, out: Any) -> None:
        assert fill is not None
        rows = layout.rows(windows)
        fill(rows, trees.map_leaves(lambda leaf: leaf.reshape(len(rows), *leaf.shape[2:]), out))

    def stacked(rows: Array, samples: Any) -> Any:
        samples = _combine.counted(samples, len(rows))
        samples = _stacking.with_all_keys(samples) if base.optional_keys else samples
        columns = _stacking.stack(samples, lambda n: f"row {rows[n]}")
        return _stacking.build(columns, lambda field: np.empty(field.shape, field.dtype))

    def get_item(window: int) -> Any:
        rows = layout.rows(window)
        if batch:
            return batch(rows)
        return stacked(rows, items(rows.tolist()) if items else list(map(item, rows.tolist())))

    async def get_item_async(window: int) -> Any:
        rows = layout.rows(window)
        if batch:
            return await batch(rows)
        samples = items(rows.tolist()) if items else _combine.gather(map(item, rows.tolist()))
        return stacked(rows, await samples)

    def windowed(field: Field) -> Field:
        return Field((layout.size, *field.shape), field.dtype)

    return Readers(
        read_into=fill and read_into,
        schema=fill and trees.map_leaves(windowed, base.schema),
        get_item=get_item_async if base.is_async else get_item,
        is_async=base.is_async,
        in_memory=base.in_memory and base.rowwise,
        rowwise=base.rowwise,
        tensors=base.tensors and base.rowwise,
        optional_keys=base.optional_keys,
        unsafe=base.unsafe,
        blocks=_blocks(base.blocks, layout),
        locate=lambda window: base.locate(int(layout.first_rows(window))),
        release=base.release,
        packings=base.packings,
        filters=base.filters,
    )


def _blocks(base: Blocks | None, layout: _Layout) -> Blocks | None:
    """A window belongs to the block in which it starts."""
    if base is None or not layout.firsts[-1]:
        return None
    if base.samples is not None:
        return of_subset(base, layout.first_rows(np.arange(layout.firsts[-1])))
    stored = np.unique(base.bounds)
    bounds = np.unique(layout.windows_before(stored))
    first, last = layout.first_rows(bounds[:-1]), layout.first_rows(bounds[1:] - 1) + layout.size
    # The windows of one block reach into this many blocks, which the cache must hold too.
    reach = int((stored.searchsorted(last) - stored.searchsorted(first, "right")).max()) + 1
    nbytes = base.nbytes
    if nbytes > CACHE_BYTES:  # A block shuffle then mixes fewer blocks, in the same memory.
        nbytes = nbytes * reach * (len(bounds) - 1) // (len(stored) - 1)
    return dataclasses.replace(
        base, bounds=bounds, nbytes=nbytes, reserve=lambda count: base.reserve(reach * count)
    )
