"""Where a file's token ids lie: after an npy, llm.c or Mila header, or in a raw file."""

import struct
from typing import NamedTuple

import numpy as np

from asyncloader._util import filenames
from asyncloader._util.dtypes import Array, DType
from asyncloader.datasets._formats import headers, npy
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError, OptionError

_LLMC_SIZE = 1024  # It is 256 int32: the magic, the version, the count of tokens, and zeros.
_LLMC_DTYPES: dict[tuple[int, int], DType] = {
    (20240520, 1): np.dtype("<u2"),
    (20240801, 7): np.dtype("<u4"),
}
_LLMC_MAGICS = tuple(struct.pack("<i", magic) for magic, _ in _LLMC_DTYPES)
_MILA_SIZE = 8  # It is a uint64 that counts the int32 ids after it.
# These are long enough that ids are unlikely to spell one by chance.
_OTHER_FORMATS = (
    *(headers.GZIP + b"\x08", *headers.ZIP, headers.HDF5[:4], headers.MEGATRON_INDEX),
    *(headers.LFS_POINTER, *headers.WEB_PAGE),
)
_SAMPLE_BYTES = 8192
_BEYOND_ANY_VOCABULARY = 1 << 24


class Ids(NamedTuple):
    """The ids run from `offset` to the end of the file."""

    offset: int
    dtype: DType
    origin: str


def find_ids(file: File, dtype: DType | None, offset: int | None) -> tuple[Ids, bytearray | None]:
    """Find a file's ids, and for a compressed file also return the content that holds them."""
    place = repr(file.path)
    with file.open(decompress=True) as stream:
        try:
            start = stream.read(npy.START_BYTES)
        except DataError:
            start = file._head(_SAMPLE_BYTES)
            if not _may_be_plain(file, start, offset):
                raise
        else:
            if file._codec:
                data = headers.read_at_most(stream, start=start)
                return _locate(place, start, len(data), dtype, offset), data
    return _locate(place, start, file.size, dtype, offset), None


def _may_be_plain(file: File, start: bytes, offset: int | None) -> bool:
    """Whether a file that does not decompress may spell a compression's magic by chance."""
    if has_header(start, file.size):  # A Mila file of 559,903 ids begins as gzip does.
        return True
    is_gzip = file._codec == "gzip" and offset is None
    return not (is_gzip or filenames.COMPRESSED.search(file.path))


def _locate(place: str, start: bytes, size: int, dtype: DType | None, offset: int | None) -> Ids:
    """Check `size` bytes of content against their header, and against `dtype` and `offset`."""
    if start.startswith(headers.NPY):
        ids = _npy_ids(place, start, size)
    elif start.startswith(_LLMC_MAGICS):
        ids = _llmc_ids(place, start, size)
    elif offset in (None, _MILA_SIZE) and _mila_size(start) == size:
        ids = Ids(_MILA_SIZE, np.dtype("<i4"), "Mila's header")
    else:
        return _raw_ids(place, start[:_SAMPLE_BYTES], size, dtype, offset)
    if dtype is not None and dtype.itemsize != ids.dtype.itemsize:
        raise OptionError(
            f"stored_dtype is {dtype}, but {place} has {ids.origin}, which says "
            f"{ids.dtype}. Leave stored_dtype out; to convert the ids, give the loader dtype=."
        )
    if offset not in (None, ids.offset):
        raise OptionError(
            f"offset is {offset}, but {place} has {ids.origin} of {ids.offset} bytes. "
            "Leave offset out."
        )
    return ids


def has_header(start: bytes, size: int) -> bool:
    """Whether a file of `size` bytes begins with llm.c's header or Mila's."""
    return start.startswith(_LLMC_MAGICS) or _mila_size(start) == size


def _npy_ids(place: str, start: bytes, size: int) -> Ids:
    header = npy.parse_header(start, place)
    header.check_size(place, size)
    if header.dtype.kind not in "iu" or len(header.shape) != 1:
        raise DataError(
            f"{place} holds {header.dtype}{list(header.shape)}, not integer ids along one "
            "axis. To read its rows as they are, use NpyDataset."
        )
    return Ids(header.size, header.dtype, "an npy header")


def _llmc_ids(place: str, start: bytes, size: int) -> Ids:
    if size < _LLMC_SIZE:
        raise DataError(f"{place} ends inside its llm.c header, after {size} bytes.")
    magic, version, count = struct.unpack_from("<2iI", start)
    if (dtype := _LLMC_DTYPES.get((magic, version))) is None:
        raise DataError(
            f"{place} has llm.c's magic {magic} with version {version}, which is not that of "
            "a token file: those have 20240520 with version 1, or 20240801 with version 7."
        )
    headers.check_size(place, f"{count} {dtype} ids", count * dtype.itemsize, size - _LLMC_SIZE)
    return Ids(_LLMC_SIZE, dtype, "llm.c's header")


def _mila_size(start: bytes) -> int:
    """The size of a Mila file with this start. The format has no magic, so its size confirms it."""
    return _MILA_SIZE + 4 * int.from_bytes(start[:_MILA_SIZE], "little")


def _raw_ids(place: str, start: bytes, size: int, dtype: DType | None, offset: int | None) -> Ids:
    if start.startswith(_OTHER_FORMATS if offset is None else headers.MEGATRON_INDEX):
        raise headers.wrong_format(place, "a file of token ids", start)
    if dtype is None:
        raise OptionError(
            f"{place} has no npy or llm.c header, nor a Mila header that fits its size, so nothing "
            'says how wide its ids are. Pass the dtype that wrote them: stored_dtype="uint16", say.'
        )
    held = size - (offset or 0)
    if held < 0:
        raise OptionError(f"offset is {offset}, but {place} has only {size} bytes.")
    if held % dtype.itemsize:
        raise DataError(
            f"{place} has {held} bytes of ids, which is not a whole number of {dtype} "
            f"({dtype.itemsize} bytes each). It is truncated, or stored_dtype or offset is wrong."
        )
    if offset is None and (doubt := _doubt(np.frombuffer(start, dtype), held // dtype.itemsize)):
        raise DataError(
            f"Read as {dtype}, {place} {doubt}. "
            "If it really is raw ids of this dtype, say so with offset=0."
        )
    return Ids(offset or 0, dtype, "no header")


def _doubt(first: Array, count: int) -> str | None:
    """Why the first of a raw file's `count` ids look misread, if they do."""
    if len(first) < 64:
        return None
    ids = np.abs(first.astype(np.float64))
    if first.itemsize == 4 and ids[1] == 0 and ids[0] > max(count - 2, ids[1:].max()):
        return f"seems to be a truncated Mila file, whose header counts {first[0]} ids"
    # Padding is often the largest value of the dtype.
    ordinary = ids[first != np.iinfo(first.dtype).max]
    if (ordinary >= _BEYOND_ANY_VOCABULARY).sum() > len(ids) // 4:
        return (
            f"has ids such as {int(ordinary.max())}, beyond any vocabulary: "
            "stored_dtype is probably too wide, or of the wrong byte order"
        )
    if first.itemsize > 1 and ids[1::2].max() < 4 <= np.median(ids[::2]):
        return "has next to nothing in every second id: stored_dtype is probably too narrow"
    return None
