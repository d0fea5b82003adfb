"""Which format a file has: by its content where that tells, and by its name otherwise."""

import contextlib
import io
import os
import re
from typing import IO, Literal

from asyncloader._codecs.images import formats as images
from asyncloader.datasets._formats import headers, idx, token_files
from asyncloader.datasets._formats.tar import members as _tar_members
from asyncloader.datasets._io import _compressed
from asyncloader.datasets._io.file import File

Kind = Literal["npy", "IDX", "token", "HDF5", "tar", "Parquet", "CSV", "JSONL", "image"]

_HEAD = 1 << 16
_HDF5 = b"\x89HDF\r\n\x1a\n"
_HDF5_OFFSETS = (0, *(512 << n for n in range(7)))  # it may follow a user block, as MATLAB's does
_TWO_OBJECTS = re.compile(rb"(\xef\xbb\xbf)?\s*\{[^\n]*\}[ \t\r]*\n\s*\{")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)\Z")
_EXTENSIONS: dict[Kind, tuple[str, ...]] = {
    "npy": (".npy", ".npz"),
    "IDX": (".idx", "-ubyte"),
    "HDF5": (".h5", ".hdf5"),
    "tar": (".tar", ".tgz", ".tbz2", ".txz"),
    "Parquet": (".parquet", ".pq"),
    "CSV": (".csv", ".tsv"),
    "JSONL": (".jsonl", ".ndjson"),
}


def by_name(path: str) -> Kind | None:
    name = _COMPRESSED.sub("", os.path.basename(path).lower())
    return next((kind for kind, ends in _EXTENSIONS.items() if name.endswith(ends)), None)


def kind_of(file: File) -> Kind | None:
    """A damaged file still goes by its name, so that its own reader can say what is wrong."""
    with file.open() as stream:
        start = stream.read(_HEAD)
        if _tar_members.is_header(start[: _tar_members.BLOCK]):
            return "tar"
        if codec := _compressed.codec_of(start):
            stream.seek(0)
            start = b""
            with contextlib.suppress(_compressed.Damaged):
                start = next(_compressed.pieces(stream, codec), b"")
            kind: Kind | None = None
            if _tar_members.is_header(start[: _tar_members.BLOCK]):
                kind = "tar"
        else:
            kind = _binary_kind(start, stream, file.size)
    if kind is None and idx.is_idx(start):
        kind = "IDX"
    return kind or by_name(file.path) or ("JSONL" if _TWO_OBJECTS.match(start) else None)


def _binary_kind(start: bytes, stream: IO[bytes], size: int) -> Kind | None:
    if start.startswith(headers.NPY):
        return "npy"
    if start.startswith(headers.ZIP):
        first_name = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        return "npy" if first_name.endswith(b".npy") else None
    if any(start.startswith(_HDF5, offset) for offset in _HDF5_OFFSETS):
        return "HDF5"
    if start.startswith(b"PAR1"):  # which may also be a column's name in a CSV file
        stream.seek(-4, io.SEEK_END)
        return "Parquet" if stream.read() == b"PAR1" else None
    if token_files.has_header(start, size):
        return "token"
    return "image" if images.format_of(start) else None
