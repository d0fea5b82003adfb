"""Windows over the characters of a text."""

import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asyncloader._util import checks, dtypes, filenames
from asyncloader._util.columns import Column
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._formats.rows import ColumnDataset
from asyncloader.errors import DataError, OptionError, OptionTypeError

_LONGEST_PATH = 4096
_PIECE = 1 << 16


class _Windows(Column):
    """Overlapping windows of narrow ids, which are widened as they are read."""

    in_memory = True

    def __init__(self, ids: Array, seq_len: int, shift: int) -> None:
        self._arguments = ids, seq_len, shift
        self.length = len(ids) - seq_len
        self.field = Field((seq_len,), np.dtype(np.int64))
        self._windows = sliding_window_view(ids[shift:], seq_len)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments  # A pickled view would repeat the overlaps.

    def read_into(self, indices: Array, out: Array) -> None:
        out[...] = self._windows[indices]


class TextDataset(ColumnDataset):
    """`(input, target)` windows of `seq_len` int64 character ids, the target one character on.

    A window starts at every character. An id is a position in `alphabet`: the sorted, distinct
    characters of the text, or of the `alphabet` given, such as that of a training set.
    """

    def __init__(self, text: str, seq_len: int, *, alphabet: str | None = None) -> None:
        self.seq_len = seq_len = checks.integer("seq_len", seq_len, minimum=1)
        if _is_path(_checked("text", text)):
            raise OptionError(
                f"{filenames.shown(text)!r} names a file, but TextDataset takes the text itself. "
                'Read a file with Path(path).read_text("utf-8-sig").'
            )
        if len(text) <= seq_len:
            raise OptionError(
                f"The text has {len(text)} characters, but a window of seq_len={seq_len} and its "
                f"target need {seq_len + 1}. Pass the text itself, not its path, or lower seq_len."
            )
        characters = text if alphabet is None else _checked("alphabet", alphabet)
        is_used = np.zeros(sys.maxunicode + 1, bool)
        for _, points in _code_points(characters):
            is_used[points] = True
        self._alphabet = "".join(map(chr, np.flatnonzero(is_used).tolist()))
        ids = self._narrow_ids(text)
        columns = [_Windows(ids, seq_len, shift) for shift in (0, 1)]
        super().__init__(tuple(columns))

    @property
    def alphabet(self) -> str:
        """Each character (Unicode code point) at the position of its id."""
        return self._alphabet

    def encode(self, text: str) -> Array:
        """The int64 id of each character."""
        return self._narrow_ids(_checked("text", text)).astype(np.int64)

    def decode(self, ids: Any) -> str:
        """The text of one id, or of one row of ids in a list, an array or a tensor."""
        array = dtypes.from_tensor(ids) if dtypes.is_tensor(ids) else np.asarray(ids)
        if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
            raise OptionTypeError(
                f"decode takes one row of integer ids, not {array.dtype}{list(array.shape)}. "
                "Decode a batch row by row, and scores or one-hot rows after argmax(-1)."
            )
        numbers, size = array.ravel().tolist(), len(self._alphabet)
        for position, number in enumerate(numbers):
            if not 0 <= number < size:
                raise DataError(
                    f"The id {number} at position {position} is outside the alphabet of {size}."
                )
        return "".join(self._alphabet[number] for number in numbers)

    def _narrow_ids(self, text: str) -> Array:
        known = np.fromiter(map(ord, self._alphabet), np.int64)
        size = len(known)  # This is also the id of an unknown character.
        table = np.full(known.max(initial=0) + 2, size, np.min_scalar_type(size))
        table[known] = np.arange(size)
        ids = np.empty(len(text), table.dtype)
        for start, points in _code_points(text):
            table.take(points, mode="clip", out=ids[start : start + len(points)])
        if len(ids) and ids[position := int(ids.argmax())] == size:
            raise DataError(
                f"The character {text[position]!r} at position {position} is not in the alphabet. "
                "Make the dataset with an alphabet= that has it."
            )
        return ids

    def _al_details(self) -> list[str]:
        return [*super()._al_details(), f"an alphabet of {len(self._alphabet)}"]


def _checked(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise OptionTypeError(
            f"{name} must be a str, not {type(text).__name__}. "
            'Read a file with Path(path).read_text("utf-8-sig").'
        )
    return text


def _is_path(text: str) -> bool:
    if len(text) > _LONGEST_PATH or not text.isprintable():
        return False
    return os.path.isfile(os.path.expanduser(text)) or (filenames.is_url(text) and " " not in text)


def _code_points(text: str) -> Iterator[tuple[int, Array]]:
    """Each piece's start and code points. All at once would take 12 bytes for a character."""
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE].encode("utf-32-le", "surrogatepass")
        yield start, np.frombuffer(piece, "<u4")
