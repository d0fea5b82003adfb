"""Which format a file has: by its content where that tells, and by its name otherwise."""

import contextlib
import os
import re
from typing import Literal

from asyncloader._codecs.images import formats as images
from asyncloader._util import filenames
from asyncloader.datasets._formats import headers, idx, token_files
from asyncloader.datasets._formats.tables import ipc_messages
from asyncloader.datasets._formats.tables.search import is_json
from asyncloader.datasets._formats.tar import members
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.local import LocalFile
from asyncloader.errors import DataError

Kind = Literal[
    "npy", "IDX", "token", "HDF5", "tar", "Parquet", "CSV", "JSONL", "image", "Megatron", "Arrow",
    "audio", "video", "Zarr",
]  # fmt: skip

_HEAD = 1 << 16
_HDF5_OFFSETS = (0, *(512 << n for n in range(7)))  # A user block may come first, as in MATLAB.
_TWO_OBJECTS = re.compile(rb"(\xef\xbb\xbf)?\s*\{[^\n]*\}[ \t\r]*\n\s*\{")
_ARRAY_OF_OBJECTS = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")
_EXTENSIONS: dict[Kind, tuple[str, ...]] = {
    "npy": (".npy", ".npz"),
    "IDX": (".idx", "-ubyte"),
    "HDF5": (".h5", ".hdf5"),
    "tar": (".tar", ".tgz", ".tbz2", ".txz", ".tzst"),
    "Parquet": (".parquet", ".pq"),
    "Arrow": (".arrow", ".arrows", ".feather"),
    "CSV": (".csv", ".tsv"),
    "JSONL": (".jsonl", ".ndjson"),
}


def by_name(path: str) -> Kind | None:
    name = filenames.COMPRESSED.sub("", os.path.basename(path).lower())
    return next((kind for kind, ends in _EXTENSIONS.items() if name.endswith(ends)), None)


def named_table(path: str) -> Kind | None:
    """The kind of a file that counts only if the user names it.

    In a folder, JSON is often a note on other files, and a zip archive is often a copy of them.
    """
    kind = by_name(path.lower().removesuffix(".zip"))
    return "JSONL" if is_json(path) else kind if kind in ("CSV", "JSONL") else None


def is_json_array(file: File) -> bool:
    return is_json(file.path) and bool(_ARRAY_OF_OBJECTS.match(_start(file)))


def has_megatron_index(path: str) -> bool:
    """Whether a local file is the `.bin` of a pair. Its own ids could spell any magic."""
    index = path.removesuffix(".bin") + ".idx"
    if not (path.endswith(".bin") and os.path.isfile(index) and os.path.getsize(index)):
        return False
    return kind_of(LocalFile(index)) == "Megatron"


def kind_of(file: File) -> Kind | None:
    """A damaged file still goes by its name, so that its own reader can say what is wrong."""
    start = _start(file)
    if members.is_header(start[: members.BLOCK]):
        return "tar"
    kind = _binary_kind(file, start) or ("IDX" if idx.is_idx(start) else by_name(file.path))
    if not kind and (start.startswith(headers.ARROW) or ipc_messages.is_stream(start)):
        return "Arrow"
    return kind or ("JSONL" if _TWO_OBJECTS.match(start) else None)


def _start(file: File) -> bytes:
    """The first bytes of the content, or of the file itself if they do not decompress."""
    start = b""
    with file.open(decompress=True) as stream, contextlib.suppress(DataError):
        while len(start) < _HEAD and (piece := stream.read1(_HEAD)):  # type: ignore[attr-defined]
            start += piece
    return start or file._head(_HEAD)


def _binary_kind(file: File, start: bytes) -> Kind | None:
    if start.startswith((headers.MEGATRON_INDEX, headers.LEGACY_INDEX)):
        return "Megatron"
    if start.startswith(headers.NPY):
        return "npy"
    if start.startswith(headers.ZIP):
        first_name = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        return "npy" if first_name.endswith(b".npy") else None
    if any(start.startswith(headers.HDF5, offset) for offset in _HDF5_OFFSETS):
        return "HDF5"
    if start.startswith(b"PAR1"):  # A CSV file may also begin so.
        if file._codec:  # The end is out of reach.
            return by_name(file.path) or "Parquet"
        return "Parquet" if file.read_ranges([file.size - 4], [4])[0] == b"PAR1" else None
    if token_files.has_header(start, file.size):
        return "token"
    image = None if file._codec else images.format_of(start)
    if image == "Netpbm":  # A column of numbers under the name P1 also begins so.
        return by_name(file.path) or "image"
    return "image" if image else None
