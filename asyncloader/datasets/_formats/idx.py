"""IDX, the format of MNIST: a type, the sizes of the axes, and big-endian values."""

import math
import struct
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from asyncloader._util import filenames
from asyncloader._util.columns import Column
from asyncloader._util.dtypes import Array, DType, native
from asyncloader.datasets._formats import headers
from asyncloader.datasets._formats.rows import ColumnDataset, FileRows, LoadedRows, map_files
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.opening import open_files, open_one
from asyncloader.errors import DataError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_AXES = 32


class IDXDataset(ColumnDataset):
    """The rows of an IDX file. A plain one is read in place, and a compressed one into memory.

    The file may be a URL, with `storage_options`, `cache` and `cache_bytes` as in `open_files`.
    """

    def __init__(
        self,
        path: filenames.PathLike,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        storage = {"storage_options": storage_options, "cache": cache, "cache_bytes": cache_bytes}
        file = open_one("IDXDataset", path, **storage)
        super().__init__(*map_files(_column, [file]))
        self._path = file.path

    def _al_details(self) -> list[str]:
        return [*super()._al_details(), repr(self._path)]


def _column(file: File) -> Column:
    with file.open(decompress=True) as stream:
        if file._codec:
            return LoadedRows.from_array(file.path, _read_array(stream, file))
        shape, dtype = _read_header(stream, file)
        _check_size(file, shape, dtype, file.size - stream.tell())
        return FileRows(file, stream.tell(), shape, dtype)


def load(path: filenames.PathLike) -> Array:
    """The whole array of a local file."""
    (file,) = open_files(path)
    with file.open(decompress=True) as stream:
        return _read_array(stream, file)


def _read_array(stream: IO[bytes], file: File) -> Array:
    shape, dtype = _read_header(stream, file)
    data = headers.read_at_most(stream, math.prod(shape) * dtype.itemsize + 1)
    _check_size(file, shape, dtype, len(data))
    return np.frombuffer(data, dtype).reshape(shape).astype(native(dtype), copy=False)


def is_idx(start: bytes) -> bool:
    """Whether a file, once decompressed, begins as an IDX file does."""
    return len(start) > 4 and start[:2] == b"\0\0" and start[2] in _DTYPES and start[3] > 0


def _read_header(stream: IO[bytes], file: File) -> tuple[tuple[int, ...], DType]:
    magic = stream.read(4)
    if len(magic) == 4 and (magic[:2] != b"\0\0" or magic[2] not in _DTYPES):
        raise headers.wrong_format(repr(file.path), "an IDX file", magic + stream.read(32))
    if len(magic) < 4 or len(sizes := stream.read(4 * magic[3])) < 4 * magic[3]:
        raise DataError(f"{file.path!r} is truncated: it ends inside its IDX header.")
    if not 1 <= magic[3] <= _MAX_AXES:
        raise DataError(f"{file.path!r} claims {magic[3]} axes; it needs from 1 to {_MAX_AXES}.")
    shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(_DTYPES[magic[2]])
    headers.check_shape(repr(file.path), shape, dtype.itemsize)
    return shape, dtype


def _check_size(file: File, shape: tuple[int, ...], dtype: DType, held: int) -> None:
    claimed = math.prod(shape) * dtype.itemsize
    headers.check_size(repr(file.path), f"{dtype.name}{list(shape)}", claimed, held)
