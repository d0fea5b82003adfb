"""NumPy's npy and npz files."""

import functools
import io
import math
import struct
import tokenize
import zipfile
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from asyncloader._util import filenames, trees
from asyncloader._util.columns import Column
from asyncloader._util.dtypes import DType
from asyncloader.datasets._formats import headers, zips
from asyncloader.datasets._formats.rows import (
    ColumnDataset,
    FileRows,
    LoadedRows,
    check_joinable,
    concatenate,
    dense_strides,
    map_files,
)
from asyncloader.datasets._io.file import File, named
from asyncloader.datasets._io.opening import open_files
from asyncloader.errors import DataError

_MAX_HEADER = 1 << 16
_MAX_AXES = 64
START_BYTES = _MAX_HEADER + 12  # These hold any header that is accepted.
_HEADER_ERRORS = (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError)

_Axes = tuple[int, ...]
# It takes an offset, a shape, a dtype and strides, and gives the column of those elements.
_MakeColumn = Callable[[int, _Axes, DType, _Axes], Column]


class NpyDataset(ColumnDataset):
    """The rows of npy or npz files, one file after another.

    An npy file gives arrays. An npz file gives a dict with a row of each member, and a structured
    array gives a dict of its fields. Uncompressed files are read in place, so they may be larger
    than memory. The other options are for URLs, as in `open_files`.
    """

    def __init__(
        self,
        paths: filenames.Paths,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        files = open_files(
            paths, storage_options=storage_options, cache=cache, cache_bytes=cache_bytes
        )
        flattened = [trees.flatten(tree) for tree in map_files(_open, files)]
        fields = [dict(zip(shape.paths(), leaves, strict=True)) for leaves, shape in flattened]
        for file, found in zip(files, fields, strict=True):
            _check_lengths(file, found)
            if found.keys() != fields[0].keys():
                one, other = (", ".join(map(trees.field_name, f)) for f in (fields[0], found))
                raise DataError(f"{files[0].path!r} holds {one}, but {file.path!r} holds {other}.")
        parts = [[found[path] for found in fields] for path in fields[0]]
        for path, columns in zip(fields[0], parts, strict=True):
            shards = [(f.path, column.field) for f, column in zip(files, columns, strict=True)]
            check_joinable(f"Rows of {trees.field_name(path)}", shards)
        super().__init__(flattened[0][1].build(map(concatenate, parts)))
        ways = {
            "inflated into memory" if c.in_memory else "read in place" for p in parts for c in p
        }
        self._summary = [named([file.path for file in files]), " and ".join(sorted(ways))]

    def _al_details(self) -> list[str]:
        return [*super()._al_details(), *self._summary]


class Header(NamedTuple):
    """What an npy header says, and how many bytes it takes."""

    shape: tuple[int, ...]
    dtype: DType
    fortran: bool
    size: int
    is_utf8: bool

    @property
    def nbytes(self) -> int:
        """The size of the array that follows the header."""
        return math.prod(self.shape) * self.dtype.itemsize

    def check_size(self, place: str, total: int) -> None:
        """Raise unless the header and its array take exactly `total` bytes."""
        described = f"{self.dtype}{list(self.shape)}"
        headers.check_size(place, described, self.nbytes, total - self.size)


def parse_header(start: bytes, place: str) -> Header:
    """Parse the header in the first `START_BYTES` of an npy file."""
    if not start.startswith(headers.NPY):
        raise headers.wrong_format(place, "an npy or npz file", start)
    head = io.BytesIO(start)
    try:
        major, minor = np.lib.format.read_magic(head)
        if major not in (1, 2, 3):
            raise ValueError(f"version {major}.{minor} is unknown")
        # Version 3 is version 2 with its field names in UTF-8, and has no public reader.
        read = np.lib.format.read_array_header_1_0
        read = read if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(head, max_header_size=_MAX_HEADER)
        if len(shape) > _MAX_AXES:
            raise ValueError(f"the shape {shape} is impossible")
    except (*_HEADER_ERRORS, RecursionError, MemoryError) as error:
        raise DataError(
            f"{place} has an npy header that is damaged, cut short or over {_MAX_HEADER} bytes "
            f"long: {str(error)[:200]!r}."
        ) from None
    if dtype.hasobject:
        raise DataError(
            f"{place} holds pickled Python objects, which are never loaded. "
            "Save arrays of numbers or of fixed-width text, padding ragged rows."
        )
    if not shape:
        raise DataError(f"{place} holds a single value: it has no first axis of samples.")
    headers.check_shape(place, shape, dtype.itemsize)
    return Header(shape, dtype, fortran, head.tell(), major == 3)


def _open(file: File) -> Any:
    """A tree of columns, shaped like one sample."""
    place = repr(file.path)
    with file.open(decompress=True) as stream:
        start = stream.read(START_BYTES)
        if start.startswith(headers.ZIP):
            # A zip archive is read from its end, and a decompressed stream cannot seek there.
            return _open_npz(file, io.BytesIO(start + stream.read()) if file._codec else stream)
        header = parse_header(start, place)
        if file._codec:
            return _loaded(file, place, header, start, stream)
    header.check_size(place, file.size)
    return _columns(header, 0, functools.partial(FileRows, file))


def _open_npz(file: File, stream: IO[bytes]) -> dict[str, Any]:
    with zips.reporting_damage(file, "npz file"), zipfile.ZipFile(stream) as archive:
        members = {
            info.filename.removesuffix(".npy"): _member(file, stream, archive, info)
            for info in archive.infolist()
            if info.filename.endswith(".npy") and zips.is_data(info.filename)
        }
    if not members:
        raise DataError(
            f"{file.path!r} is a zip archive with no .npy member, so it is no npz file."
        )
    return members


def _member(file: File, stream: IO[bytes], archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Any:
    place = f"Member {info.filename!r} of {file.path!r}"
    with archive.open(info) as member:
        start = member.read(START_BYTES)
        header = parse_header(start, place)
        header.check_size(place, info.file_size)
        if file._codec or info.compress_type != zipfile.ZIP_STORED:
            return _loaded(file, place, header, start, member)
    # The local header has its own name and extra field, whose lengths the directory does not give.
    stream.seek(info.header_offset + 26)
    offset = info.header_offset + 30 + sum(struct.unpack("<2H", stream.read(4)))
    held = min(file.size - offset, info.compress_size)
    headers.check_size(place, "the member", info.file_size, held)
    return _columns(header, offset, functools.partial(FileRows, file))


def _loaded(file: File, place: str, header: Header, start: bytes, stream: IO[bytes]) -> Any:
    """The columns of an npy stream whose `start` has been read, held in memory."""
    data = headers.read_at_most(stream, header.size + header.nbytes + 1, start)
    header.check_size(place, len(data))
    return _columns(header, 0, functools.partial(LoadedRows, file.path, data))


def _columns(header: Header, offset: int, make: _MakeColumn) -> Any:
    """The columns of the npy data whose header is at `offset`."""
    strides = dense_strides(header.shape, header.dtype.itemsize, fortran=header.fortran)
    return _split(header.shape, strides, offset + header.size, header.dtype, make, header.is_utf8)


def _split(
    shape: _Axes, strides: _Axes, offset: int, dtype: DType, make: _MakeColumn, is_utf8: bool
) -> Any:
    """One column, or for a structured dtype a dict with those of its fields."""
    if dtype.subdtype is not None:
        dtype, inner = dtype.subdtype
        shape, strides = shape + inner, strides + dense_strides(inner, dtype.itemsize)
    if not dtype.fields:
        return make(offset, shape, dtype, strides)
    return {
        name.encode("latin-1").decode() if is_utf8 else name: _split(
            shape, strides, offset + field[1], field[0], make, is_utf8
        )
        for name, field in dtype.fields.items()
        if name in (dtype.names or ())  # The others are titles.
    }


def _check_lengths(file: File, fields: dict[trees.Path, Column]) -> None:
    (first_path, first), *others = fields.items()
    for path, column in others:
        if column.length != first.length:
            raise DataError(
                f"In {file.path!r}, {trees.field_name(first_path)} has {first.length} rows but "
                f"{trees.field_name(path)} has {column.length}. Save arrays of one length "
                "together, or choose among them with np.load and ArrayDataset."
            )
