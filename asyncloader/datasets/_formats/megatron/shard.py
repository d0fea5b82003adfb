"""One `.idx` file and its `.bin` file.

After its header, the index has an int32 length for each sequence, then an int64 byte offset for
each, then the int64 bounds of the documents, and in a multimodal corpus an int8 mode for each
sequence. It stays on disk, and its entries are checked as they are read.
"""

import struct

import numpy as np

from asyncloader._util.dtypes import Array, DType
from asyncloader.datasets._formats import headers
from asyncloader.datasets._formats.megatron.pairs import DATA, Pair
from asyncloader.errors import DataError

_HEADER = struct.Struct("<9sQBQQ")  # The magic, version, dtype, sequences and document bounds.
_DTYPES = dict(enumerate(map(np.dtype, ("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2")), 1))
_PIECE = 1 << 20  # This many entries of the index are read at a time.


class Shard:
    def __init__(self, pair: Pair) -> None:
        self.idx, self.bin = pair
        self.path = self.idx.path[:-4] + DATA
        self._size = self.bin.size if self.bin else 0
        self._read_header()
        self._check_ends()

    def _read_header(self) -> None:
        place, size = repr(self.idx.path), self.idx.size
        start = self.idx._head(_HEADER.size)
        if not headers.MEGATRON_INDEX.startswith(start[:9]):
            raise headers.wrong_format(place, "Megatron's index", start)
        if size < _HEADER.size:
            raise DataError(f"{place} is truncated: it ends in its header, after {size} bytes.")
        _, version, code, self.count, bounds = _HEADER.unpack(start)
        if version != 1:
            raise DataError(f"{place} has version {version} of Megatron's index. Only 1 is known.")
        if size == _HEADER.size - 8 + 12 * self.count:
            raise DataError(
                f"{place} is truncated, or is fairseq's index, which unlike Megatron's has no "
                "documents."
            )
        if code not in _DTYPES:
            raise DataError(f"{place} has the dtype code {code}, but Megatron's are 1 to 8.")
        self.dtype: DType = _DTYPES[code]
        self._offsets_at = _HEADER.size + 4 * self.count
        self._modes_at = self._offsets_at + 8 * (self.count + bounds)
        self.has_modes = size == self._modes_at + self.count
        if not bounds or not (self.has_modes or size == self._modes_at):
            raise DataError(
                f"{place} is truncated or its header is wrong: {self.count} sequences and "
                f"{bounds - 1} documents need {self._modes_at} bytes, but it has {size}."
            )

    def _check_ends(self) -> None:
        """The last sequence must end where the `.bin` file does."""
        offset = length = 0
        if self.count:
            starts = [self._offsets_at - 4, self._offsets_at + 8 * self.count - 8]
            length, offset = struct.unpack("<iq", b"".join(self.idx.read_ranges(starts, [4, 8])))
        end, width = offset + length * self.dtype.itemsize, self.dtype.itemsize
        if end == self._size:
            return
        if self.dtype.kind == "f" and offset + length * (12 - width) == self._size:
            raise DataError(
                f"{self.idx.path!r} says {self.dtype}, but its values take {12 - width} bytes. It "
                "seems to be gpt-neox's variant, whose codes for floats differ, and is not read."
            )
        raise DataError(
            f"{self.path!r} has {self._size} bytes, but {self.idx.path!r} describes {end}. "
            "It is truncated, or the two do not belong together."
        )

    def entries(self, rows: Array) -> tuple[Array, Array]:
        """The byte offset and the length of each of these sequences."""
        lengths, bounds = np.empty(len(rows), "<i4"), np.empty((len(rows), 2), "<i8")
        self.idx.gather(rows, lengths, offset=_HEADER.size)
        self.idx.gather(rows, bounds, offset=self._offsets_at, stride=8)
        self._check(rows, lengths, bounds[:, 0], bounds[:, 1])
        return bounds[:, 0], lengths

    def read_spans(self, rows: Array, ranges: Array, out: Array) -> None:
        """`File._read_into`, with each start counted from that of its sequence.

        It trusts the entries, so `read_lengths` must have checked them.
        """
        self.idx.gather(rows, offsets := np.empty(len(rows), "<i8"), offset=self._offsets_at)
        ranges[:, 0] += offsets
        if self.bin:
            self.bin._read_into(ranges, out)

    def read_lengths(self, out: Array) -> None:
        for first in range(0, self.count, _PIECE):
            count = min(_PIECE, self.count - first)
            starts = [_HEADER.size + 4 * first, self._offsets_at + 8 * first]
            pieces = self.idx.read_ranges(starts, [4 * count, 8 * count + 8])
            lengths, bounds = np.frombuffer(pieces[0], "<i4"), np.frombuffer(pieces[1], "<i8")
            self._check(np.arange(first, first + count), lengths, bounds[:-1], bounds[1:])
            out[first : first + count] = lengths

    def modes(self) -> Array:
        if not self.has_modes:
            return np.zeros(self.count, np.int8)
        return np.frombuffer(self.idx.read_ranges([self._modes_at], [self.count])[0], np.int8)

    def _check(self, rows: Array, lengths: Array, starts: Array, nexts: Array) -> None:
        """Each sequence must lie in the `.bin` file, and end where the next one starts."""
        width = self.dtype.itemsize
        ends = np.where(rows == self.count - 1, self._size, nexts)
        wrong = (starts < 0) | (ends < starts) | (ends > self._size) | (starts & (width - 1) != 0)
        wrong |= (ends - starts != lengths.astype(np.int64) * width) | ((rows == 0) & (starts != 0))
        if wrong.any():
            at = wrong.argmax()
            raise DataError(
                f"{self.idx.path!r} is damaged: it gives sequence {rows[at]} a length of "
                f"{lengths[at]} {self.dtype} ids, and the bytes {starts[at]} to {ends[at]} of "
                f"{self.path!r}, which has {self._size}."
            )
