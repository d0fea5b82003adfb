"""Checks of a file's first bytes, and of its size against its header."""

import math
import sys
from collections.abc import Sequence
from typing import IO

from asyncloader.errors import DataError

ARROW = b"ARROW1"
GZIP = b"\x1f\x8b"
HDF5 = b"\x89HDF\r\n\x1a\n"
LFS_POINTER = b"version https://git-lfs"
MEGATRON_INDEX = b"MMIDIDX\0\0"
LEGACY_INDEX = b"TNTIDX\0\0"
NPY = b"\x93NUMPY"
WEB_PAGE = (b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml")
ZIP = (b"PK\x03\x04", b"PK\x05\x06")

_CHUNK = 1 << 22
_KNOWN = {
    GZIP: "a gzip file; unpack it first",
    b"\x28\xb5\x2f\xfd": "a zstd file; unpack it first",
    b"BZh": "a bzip2 file; unpack it first",
    b"\xfd7zXZ": "an xz file; unpack it first",
    NPY: "an npy file; read it with NpyDataset",
    MEGATRON_INDEX: "Megatron's index; read it with MegatronDataset",
    LEGACY_INDEX: (
        "the TNTIDX index of gpt-neox and early Megatron, which is not read; preprocess the text "
        "again with --dataset-impl mmap"
    ),
    ARROW: "an Arrow file; read it with ArrowDataset",
    b"FEA1": "a file of Feather's version 1, which is not read; save it again with pyarrow",
    b"PAR1": "a Parquet file; read it with ParquetDataset",
    ZIP: "a zip archive",
    HDF5[:4]: "an HDF5 file",
    b"\x00\x00\x08": "an IDX file; read it with IDXDataset",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle, which is never loaded",
    LFS_POINTER: "a Git LFS pointer; run `git lfs pull`",
    WEB_PAGE: "a web page, as a failed download leaves",
}


def wrong_format(place: str, expected: str, start: bytes) -> DataError:
    """The error for a file that begins with `start`, which says what it seems to be instead."""
    for magic, name in _KNOWN.items():
        if start.startswith(magic):  # type: ignore[arg-type]
            return DataError(f"{place} is not {expected}. It looks like {name}.")
    return DataError(f"{place} is not {expected}: it starts with {start[:8]!r}.")


def check_size(place: str, described: str, claimed: int, held: int) -> None:
    """Raise unless the data after a header is just as long as the header says."""
    if held < claimed:
        raise DataError(
            f"{place} is truncated or its header is wrong: {described} needs {claimed} bytes, "
            f"but only {held} follow the header."
        )
    if held > claimed:
        raise DataError(
            f"{place} goes on after the {claimed} bytes of {described} that its header describes. "
            "If more arrays or rows were appended, save them as files of their own."
        )


def check_shape(place: str, shape: Sequence[int], itemsize: int) -> None:
    """Raise unless NumPy can make such an array. An empty one passes any check of its size."""
    if min(shape) < 0 or math.prod(filter(None, (*shape, itemsize))) > sys.maxsize:
        raise DataError(f"{place} is damaged: the shape {tuple(shape)} is impossible.")


def read_at_most(stream: IO[bytes], limit: int = sys.maxsize, start: bytes = b"") -> bytearray:
    """Read on after `start`, until the stream ends or `limit` bytes are held.

    Memory grows only as data arrives, because a damaged header may have invented `limit`.
    """
    data = bytearray(start)
    while len(data) < limit and (chunk := stream.read(min(_CHUNK, limit - len(data)))):
        data += chunk
    return data
