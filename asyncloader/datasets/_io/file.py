"""`File`, through which every format reads its data, whether local, compressed or remote."""

import io
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, TypeVar

import numpy as np

from asyncloader._util import checks, forks
from asyncloader._util.dtypes import Array
from asyncloader.datasets._io import compression
from asyncloader.errors import DataError, MissingFileError, OptionError, OptionTypeError

Bytes = bytes | bytearray | memoryview
Ranges = tuple["File", list[int], list[int]]  # The starts and the lengths of at least one range.
_T = TypeVar("_T")
_R = TypeVar("_R")


class File(ABC):
    """A local file or a remote object, as it was when `open_files` found it.

    It is thread-safe and can be pickled. Its methods block. Once the file has changed, reads raise
    `DataError`, and once it has been removed, `MissingFileError`.
    """

    path: str
    """The absolute path, or the URL without its secrets. It is meant for messages."""
    size: int
    """The number of bytes as stored, before any decompression."""
    version: str
    """Text that differs once the file has changed: its modification time or its ETag."""
    remote: bool
    """Whether the file is read over the network."""

    def open(self, *, decompress: bool = False) -> BinaryIO:
        """Open a seekable binary stream, which the caller closes.

        With `decompress`, a gzip, zstd, bzip2 or xz file gives its content, and any other file
        is given as it is. The first bytes tell which it is. A decompressed stream seeks only
        forwards, and raises `DataError` on reaching data that is damaged or cut short.
        """
        checks.flag("decompress", decompress)
        stream = self._open_stored()
        if not decompress:
            return stream
        try:
            codec = self._codec = compression.detect(stream)
            return stream if codec is None else compression.decompressed(stream, codec, self.path)
        except BaseException:
            stream.close()
            raise

    def read_ranges(self, starts: Iterable[int], lengths: Iterable[int]) -> list[Bytes]:
        """Read the stored bytes of each range. Ranges may overlap and come in any order.

        Give all ranges in one call, so that remote ones are merged and fetched concurrently.
        A range that lies outside the file is a `DataError`.
        """
        ranges = [(int(s), int(s) + int(n)) for s, n in zip(starts, lengths, strict=True)]
        for start, end in ranges:
            if not 0 <= start <= end <= self.size:
                raise self._outside(start, end)
        return self._read_ranges(ranges)

    def gather(
        self, indices: Any, out: Array, *, offset: int = 0, stride: int | None = None
    ) -> None:
        """Fill each `out[k]` with the stored bytes that start at `offset + indices[k] * stride`.

        `stride` is by default the number of bytes in one row of `out`. Bytes are copied as they
        are, so the dtype of `out` must be the stored one. This is the fastest way to read a batch
        of rows of one size. A row that lies outside the file is a `DataError`.
        """
        rows = np.asarray(indices)
        _check_gather(rows, out)
        if out.nbytes == 0:
            return
        width = out.nbytes // len(out)
        stride = width if stride is None else stride
        if not (type(offset) is type(stride) is int and offset >= 0 and stride > 0):
            offset = checks.integer("offset", offset)
            stride = checks.integer("stride", stride, minimum=1)
        rows = rows.astype(np.int64, copy=False)
        unsigned = rows.view(np.uint64)  # A negative index becomes the largest.
        last = rows.item(unsigned.argmax())
        if last < 0 or offset + last * stride + width > self.size:
            raise self._outside(offset + last * stride, offset + last * stride + width)
        if len(rows) > 1 and self._is_cold(offset + rows.item(-1) * stride + width - 1):
            self._advise(rows, offset, stride, width)
        if out.flags.c_contiguous:
            self._copy_rows(rows, out, offset, last + 1, stride)
        else:
            copied = np.empty(out.shape, out.dtype)
            self._copy_rows(rows, copied, offset, last + 1, stride)
            out[...] = copied

    @abstractmethod
    def release(self) -> None:
        """Close descriptors and connections without blocking. Later reads open them again."""

    # The built-in formats also use the members below.

    @forks.cached_property
    def _codec(self) -> compression.Codec | None:
        """The compression that the first bytes name. Raw data may begin with them by chance."""
        with self._open_stored() as stream:
            return compression.detect(stream)

    def _head(self, most: int) -> bytes:
        """Its first bytes, as they are stored."""
        return bytes(self.read_ranges([0], [min(most, self.size)])[0])

    def _scan(self) -> AbstractContextManager[BinaryIO]:
        """Like `open`, for many small reads. A change may show only when the block is left."""
        return self._open_stored()

    def _map(self, function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
        """Call a function that reads files on each item, concurrently if this file is remote."""
        return [function(item) for item in items]

    def _read_together(self, requests: Sequence[Ranges]) -> list[Bytes]:
        """All pieces that `read_ranges` gives for several files. They are local if this one is."""
        groups = self._map(lambda request: request[0].read_ranges(*request[1:]), requests)
        return [piece for group in groups for piece in group]

    def _read_into(self, ranges: Array, out: Array) -> None:
        """Each row of the int64 `ranges` has a start, a place in the bytes of `out` and a size."""
        starts, places, sizes = ranges.T.tolist()
        for place, piece in zip(places, self.read_ranges(starts, sizes), strict=True):
            out.view(np.uint8).data[place : place + len(piece)] = piece

    def _is_cold(self, position: int) -> bool:
        """Whether the batch that holds this byte would gain from `_advise`."""
        return False

    def _advise(self, indices: Array, offset: int, stride: int, width: int) -> None:  # noqa: B027
        """Start reading these rows in the background."""

    def _copy_rows(
        self,
        indices: Array,
        out: Array,
        offset: int,
        length: int,
        stride: int,
        inner: tuple[int, ...] | None = None,
    ) -> None:
        """Do the work of `gather`, for `length` rows that are known to lie within the file.

        `out` is contiguous and not empty. `inner` gives the strides within a row whose elements
        are scattered, as in Fortran order.
        """
        starts, width = indices * stride + offset, out.nbytes // len(out)
        if inner is not None:
            width = out.itemsize
            for size, step in zip(out.shape[1:], inner, strict=True):
                starts = np.add.outer(starts, np.arange(size) * step)
        pieces = self.read_ranges(starts.ravel().tolist(), itertools.repeat(width, starts.size))
        out[...] = np.frombuffer(b"".join(pieces), out.dtype).reshape(out.shape)

    @abstractmethod
    def _open_stored(self) -> io.BufferedReader: ...

    @abstractmethod
    def _read_ranges(self, ranges: list[tuple[int, int]]) -> list[Bytes]:
        """Read each (start, end), which lies within the file."""

    def _outside(self, start: int, end: int) -> DataError:
        return DataError(
            f"{self.path!r} is truncated or damaged: it has {self.size} bytes, "
            f"but bytes {start} to {end} are needed."
        )

    def _changed(self, size: int | None) -> DataError:
        """The error for a file that has changed, and has `size` bytes or an unknown fewer."""
        how = "was shortened" if size is None else f"went from {self.size} to {size} bytes"
        if size == self.size:
            how = "was rewritten or replaced"
        return DataError(f"{self.path!r} {how} after the dataset was made. Make it again.")

    def _removed(self) -> MissingFileError:
        return MissingFileError(f"{self.path!r} was removed after the dataset was made.")

    def __repr__(self) -> str:
        return f"File({self.path!r})"


def first_remote(files: Iterable[File]) -> File | None:
    """Its `_map` and `_read_together` read all of these files concurrently, local ones too."""
    return next((file for file in files if file.remote), None)


def named(paths: Sequence[str], noun: str = "files") -> str:
    """The only path or the number of them, for a `repr`."""
    return repr(paths[0]) if len(paths) == 1 else f"{len(paths)} {noun}"


def _check_gather(indices: Array, out: Array) -> None:
    if indices.ndim != 1 or (indices.dtype.kind not in "iu" and len(indices)):
        raise OptionTypeError(
            f"indices must be integers along one axis, not {indices.dtype}{list(indices.shape)}."
        )
    if not isinstance(out, np.ndarray) or out.dtype.hasobject:
        raise OptionTypeError("out must be a NumPy array that holds no Python objects.")
    if not out.flags.writeable:
        raise OptionError("out is read-only.")
    if out.shape[:1] != indices.shape:
        raise OptionError(f"out has the shape {out.shape}, but there are {len(indices)} indices.")
