"""Undoing HDF5's gzip, shuffle and fletcher32 filters, without h5py and so without its lock."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._util.exceptions import require

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
_CHECKSUM_BYTES = 4
_MODULUS = 65535


class DamagedError(Exception):
    """What is wrong with a chunk. The caller knows which chunk it is."""


@functools.cache
def inflater() -> Any:
    return require("deflate", purpose="Reading gzip chunks", install="h5py deflate")


def can_undo(filters: Sequence[int]) -> bool:
    return len(set(filters)) == len(filters) and set(filters) <= {DEFLATE, SHUFFLE, FLETCHER32}


def undo(data: Any, filters: Sequence[int], width: int, out: Array) -> None:
    """Fill the flat uint8 `out` from a stored chunk, whose elements are `width` bytes wide.

    `filters` are those that the writer applied to this chunk, in its order.
    """
    for step in reversed(range(len(filters))):
        if filters[step] == DEFLATE:
            data = _inflate(data, len(out) + _CHECKSUM_BYTES)
        elif filters[step] == FLETCHER32:
            data = _checked(np.frombuffer(data, np.uint8))
        elif step == 0 and len(data) == len(out):
            return _unshuffle(np.frombuffer(data, np.uint8), width, out)
        else:
            shuffled, data = np.frombuffer(data, np.uint8), np.empty(len(data), np.uint8)
            _unshuffle(shuffled, width, data)
    if len(data) != len(out):
        raise DamagedError(f"it holds {len(data)} bytes instead of {len(out)}")
    out[:] = np.frombuffer(data, np.uint8)
    return None


def _inflate(data: Any, at_most: int) -> Any:
    deflate = inflater()
    try:
        return deflate.zlib_decompress(data, at_most)
    except deflate.DeflateError:
        raise DamagedError("it does not inflate") from None


def _unshuffle(data: Array, width: int, out: Array) -> None:
    """The first bytes of all elements come first. Bytes short of an element stay at the end."""
    count = len(data) // width
    whole = count * width
    planes, elements = data[:whole].reshape(width, count), out[:whole].reshape(count, width)
    if width > 16:
        elements[:] = planes.T
    else:  # NumPy would make the short axis its inner loop.
        for byte in range(width):
            elements[:, byte] = planes[byte]
    out[whole:] = data[whole:]


def _checked(data: Array) -> Array:
    """The bytes before a Fletcher checksum of their big-endian 16-bit words."""
    body, stored = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    words = np.zeros((len(body) + 1) // 2, ">u2")
    words.view(np.uint8)[: len(body)] = body
    running = np.cumsum(words, dtype=np.uint64) % np.uint64(_MODULUS)
    sums = [int(running[-1]), int(running.sum()) % _MODULUS] if len(body) else None
    # HDF5 before 1.6.3 swapped the bytes of each sum, and today's accepts that too.
    if sums is None or all(sums != (stored.view(o) % _MODULUS).tolist() for o in ("<u2", ">u2")):
        raise DamagedError("its fletcher32 checksum is wrong")
    return body
