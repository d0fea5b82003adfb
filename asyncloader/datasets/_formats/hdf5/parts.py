"""The methods to read some rows of one HDF5 dataset, and the choice among them.

A part keeps no h5py object. It is given its window, `rows`, when it is made, and its own rows count
from the start of that.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncloader._util.columns import Column
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._formats.hdf5 import file as _h5
from asyncloader.datasets._formats.hdf5 import filters as chunk_filters
from asyncloader.datasets._formats.keys import element
from asyncloader.datasets._formats.rows import FileRows
from asyncloader.errors import DataError

MAX_CHUNKS = 1 << 26  # One dataset's table of chunks takes 20 bytes for each.
_LISTED_AT_ONCE = 4096
_USE_H5PY = -1  # A chunk with this offset is left to h5py.

# The first of some consecutive rows that lie within the same chunks, and the array that they fill.
Run = tuple[int, Array]


class H5pyRows(Column):
    """Rows read through h5py, which understands everything but serves one thread at a time.

    `height` is the rows in a chunk, or 0 if any row can be read alone.
    """

    method = "read through h5py"

    def __init__(self, file: _h5.H5File, dataset: Any, rows: range) -> None:
        self.file, self.name, self.first = file, dataset.name, rows.start
        self.length, self.field = len(rows), _row_field(dataset)
        self.height: int = dataset.chunks[0] if dataset.chunks else 0

    def read_into(self, indices: Array, out: Array) -> None:
        wanted, places = np.unique(indices + self.first, return_inverse=True)
        first, last = wanted.item(0), wanted.item(-1)
        is_run = last - first + 1 == len(wanted)
        out[...] = self._read(slice(first, last + 1) if is_run else wanted, first, last)[places]

    def read_runs(self, runs: list[Run]) -> None:
        for start, out in runs:
            start += self.first
            out[...] = self._read(slice(start, start + len(out)), start, start + len(out) - 1)

    def _read(self, selection: Any, first: int, last: int) -> Any:
        with self.file.reading() as root:
            try:
                return root[self.name][selection]
            except OSError as error:
                _pipeline(self.file, root[self.name])  # This process may lack a filter.
                raise self._damaged(first, last, repr(str(error)[:300])) from error

    def _damaged(self, first: int, last: int, fault: str) -> DataError:
        rows = f"row {first}" if first == last else f"rows {first} to {last}"
        return DataError(f"{self.name!r} in {self.file.path!r} is damaged at {rows}: {fault}.")

    def locate(self, index: int) -> str:
        return self.file.path


class DecodedRows(H5pyRows):
    """Chunks that we read at their offsets and decode, on any number of threads."""

    method = "decoded by chunk"

    def __init__(
        self, file: _h5.H5File, dataset: Any, rows: range, filters: list[int], table: Array
    ) -> None:
        super().__init__(file, dataset, rows)
        self._filters, self._table, self._stored = filters, table, element(dataset.dtype)
        self._width = dataset.dtype.itemsize
        self._chunk = Field((*dataset.chunks, *dataset.dtype.shape), self.field.dtype)
        self._is_decodable = (table["offset"] != _USE_H5PY).all(axis=1)
        self._across = _grid(dataset)[1:]
        if chunk_filters.DEFLATE in filters:
            chunk_filters.inflater()

    def read_runs(self, runs: list[Run]) -> None:
        """Fetch the chunks of all runs in one call, and then decode them."""
        decodable = []
        for start, out in runs:
            band, skipped = divmod(start + self.first, self.height)
            if self._is_decodable[band]:
                decodable.append((band, skipped, out))
            else:
                super().read_runs([(start, out)])
        entries = self._table[[band for band, _, _ in decodable]].ravel()
        stored = self.file.data.read_ranges(entries["offset"].tolist(), entries["size"].tolist())
        chunks = zip(stored, entries["mask"].tolist(), strict=True)
        for band, skipped, out in decodable:
            try:
                if out.shape == self._chunk.shape and self._table.shape[1] == 1:
                    self._decode(*next(chunks), out)
                else:
                    self._assemble(chunks, slice(skipped, skipped + len(out)), out)
            except chunk_filters.DamagedError as fault:
                first = band * self.height + skipped
                raise self._damaged(first, first + len(out) - 1, f"in its chunk, {fault}") from None
            if not self._stored.isnative:
                out.byteswap(inplace=True)

    def _assemble(self, chunks: Iterator[tuple[Any, int]], rows: slice, out: Array) -> None:
        """Decode chunks that each hold a part of every row, or that reach past the data's edge."""
        chunk = np.empty(self._chunk.shape, self._chunk.dtype)
        for place in np.ndindex(self._across):
            self._decode(*next(chunks), chunk)
            sides = zip(place, chunk.shape[1:], strict=False)  # An array dtype adds axes.
            target = out[:, *(slice(n * side, (n + 1) * side) for n, side in sides)]
            target[...] = chunk[rows, *map(slice, target.shape[1:])]

    def _decode(self, stored: Any, mask: int, out: Array) -> None:
        filters = self._filters
        if mask:
            filters = [code for bit, code in enumerate(filters) if not mask >> bit & 1]
        chunk_filters.undo(stored, filters, self._width, out.reshape(-1).view(np.uint8))


class PlainChunkRows(Column):
    """Unfiltered chunks of whole rows. Each row has a file offset, so a batch is one gather."""

    def __init__(self, file: _h5.H5File, dataset: Any, rows: range, offsets: Array) -> None:
        self.length, self.field = len(rows), _row_field(dataset)
        self._first, self._height, self._offsets = rows.start, dataset.chunks[0], offsets
        self._is_swapped = not element(dataset.dtype).isnative
        shape = file.data.size - self.field.nbytes + 1, self.field.nbytes
        self._at_each_byte = FileRows(file.data, 0, shape, np.dtype(np.uint8), (1, 1))

    def read_into(self, indices: Array, out: Array) -> None:
        chunks, rows = np.divmod(indices + self._first, self._height)
        starts = self._offsets[chunks] + rows * self.field.nbytes
        self._at_each_byte.read_into(starts, out.reshape(len(out), -1).view(np.uint8))
        if self._is_swapped:
            out.byteswap(inplace=True)

    def locate(self, index: int) -> str:
        return self._at_each_byte.locate(index)


def choose(file: _h5.H5File, dataset: Any, rows: range) -> Column:
    """The fastest part that gives these rows as h5py would."""
    pipeline = _pipeline(file, dataset)
    if dataset.chunks and (count := math.prod(_grid(dataset))) > MAX_CHUNKS:
        raise DataError(
            f"{file.place(dataset)} has {count} chunks, and the limit is {MAX_CHUNKS}. "
            "Write it with larger chunks."
        )
    part = None
    if rows and dataset.size and _is_stored_as_numpy(dataset):
        if dataset.id.get_create_plist().get_layout() == _h5.library().h5d.CONTIGUOUS:
            part = _contiguous(file, dataset, rows)
        elif dataset.chunks:
            part = _chunked(file, dataset, rows, pipeline)
    return part or H5pyRows(file, dataset, rows)


def _pipeline(file: _h5.H5File, dataset: Any) -> list[Any]:
    """The dataset's filters. It is an error if this process lacks one."""
    plist = dataset.id.get_create_plist()
    pipeline = [plist.get_filter(number) for number in range(plist.get_nfilters())]
    for code, _, _, name in pipeline:
        if not _h5.library().h5z.filter_avail(code):
            raise DataError(
                f"{file.place(dataset)} needs filter {code} ({name[:60]!r}), which h5py lacks. "
                "For Blosc, LZ4, Zstandard and others, install hdf5plugin and import it first."
            )
    return pipeline


def _contiguous(file: _h5.H5File, dataset: Any, rows: range) -> Column | None:
    field, held = _row_field(dataset), dataset.id.get_storage_size()
    if held == 0:  # It was never written, though behind a user block it reports an offset.
        return None
    offset, needed = dataset.id.get_offset(), field.nbytes * dataset.shape[0]
    if offset is None or held != needed or offset + needed > file.data.size:
        raise DataError(
            f"{file.place(dataset)} is damaged: its shape needs {needed} bytes, and it claims "
            f"{held} at byte {offset} of {file.data.size}."
        )
    start = offset + rows.start * field.nbytes
    return FileRows(file.data, start, (len(rows), *field.shape), element(dataset.dtype))


def _chunked(file: _h5.H5File, dataset: Any, rows: range, pipeline: list[Any]) -> Column | None:
    filters = [code for code, *_ in pipeline]
    widths = {values for code, _, values, _ in pipeline if code == chunk_filters.SHUFFLE}
    if not (chunk_filters.can_undo(filters) and widths <= {(dataset.dtype.itemsize,)}):
        return None
    if not _can_list_chunks(dataset):
        return None
    table = _chunk_table(file, dataset, is_filtered=bool(filters))
    offsets = table["offset"][:, 0]
    if not filters and dataset.chunks[1:] == dataset.shape[1:] and _USE_H5PY not in offsets:
        return PlainChunkRows(file, dataset, rows, offsets.copy())
    return DecodedRows(file, dataset, rows, filters, table)


def _can_list_chunks(dataset: Any) -> bool:
    """Whether HDF5 will say truly where each chunk is."""
    is_old = _h5.library().version.hdf5_version_tuple < (2,)
    if is_old and dataset.file.userblock_size:  # Some releases omit it from the offsets.
        return False
    # The newer index for one growing axis moves that axis to the front, and is listed so.
    growing = [axis for axis, most in enumerate(dataset.maxshape) if most is None]
    return hasattr(dataset.id, "chunk_iter") and (len(growing) != 1 or growing == [0])


def _chunk_table(file: _h5.H5File, dataset: Any, *, is_filtered: bool) -> Array:
    """Where each chunk lies, with a row for each band of chunks that hold the same rows."""
    grid, plain = _grid(dataset), math.prod(dataset.chunks) * dataset.dtype.itemsize
    sides, shape = np.array([dataset.chunks, dataset.shape], np.uint64)
    table = np.full(math.prod(grid), _USE_H5PY, [("offset", "i8"), ("size", "i8"), ("mask", "i4")])
    place, end = file.place(dataset), file.data.size
    listed: list[Any] = []

    def note(chunk: Any) -> None:
        if len(listed) == _LISTED_AT_ONCE:
            enter()
        listed.append(chunk)

    def enter() -> None:
        corners, masks, offsets, sizes = (np.array(c, np.uint64) for c in zip(*listed, strict=True))
        at = np.ravel_multi_index(tuple((corners // sides).T.astype(np.intp)), grid, "clip")
        is_bad = np.ones(len(at), bool)
        is_bad[np.unique(at, return_index=True)[1]] = False
        is_bad |= (table["size"][at] != _USE_H5PY) | (corners >= shape).any(1)
        is_bad |= (offsets > end) | (sizes > end - offsets) | ((sizes != plain) & (not is_filtered))
        if is_bad.any():
            corner = listed[is_bad.argmax()][0]
            raise DataError(f"{place} is damaged: its index has an impossible chunk at {corner}.")
        table["offset"][at], table["size"][at], table["mask"][at] = offsets, sizes, masks & 0xFF
        # A writer may leave chunks at the edge unfiltered, by an option that h5py cannot see.
        if is_filtered:
            table["offset"][at[(sizes == plain) & (corners + sides > shape).any(1)]] = _USE_H5PY
        listed.clear()

    with _h5.small_cache(dataset.file):
        dataset.id.chunk_iter(note)
    if listed:
        enter()
    return table.reshape(grid[0], -1)


def _grid(dataset: Any) -> tuple[int, ...]:
    """The number of chunks along each axis."""
    return tuple(-(-n // side) for n, side in zip(dataset.shape, dataset.chunks, strict=True))


def _is_stored_as_numpy(dataset: Any) -> bool:
    """Whether the file's bytes are those of the dtype: no odd precision, padding or pointers."""
    dtype = dataset.dtype
    if dtype.hasobject or (dtype.base.names and dtype != dtype.newbyteorder("=")):
        return False
    return bool(dataset.id.get_type() == _h5.library().h5t.py_create(dtype, logical=True))


def _row_field(dataset: Any) -> Field:
    dtype = dataset.dtype
    return Field((*dataset.shape[1:], *dtype.shape), element(dtype).newbyteorder("="))
