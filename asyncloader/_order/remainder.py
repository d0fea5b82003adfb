"""What is left of an epoch that began under another layout. Every step is part of the stored order.

An order numbers the units of an epoch, which are samples or a batch sampler's batches. A remainder
lists the numbers still to come, and stands in for the end of the epoch: the ranks step through it
as they would through that many last units. So positions, tails and equal steps work as ever.
"""

import bisect
from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np

from asyncloader._util.dtypes import Array

Range = tuple[int, int]  # the first number, and the one after the last


class Remainder:
    """A sequence of numbers, kept as ranges. It never changes."""

    def __init__(self, ranges: Iterable[Range]) -> None:
        self.ranges: list[Range] = []
        for first, stop in ranges:
            if first < stop:
                joins = self.ranges and self.ranges[-1][1] == first
                self.ranges.append((self.ranges.pop()[0] if joins else first, stop))
        self._offsets = [0, *accumulate(stop - first for first, stop in self.ranges)]
        self.size = self._offsets[-1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remainder) and self.ranges == other.ranges

    def __hash__(self) -> int:
        return hash(self.size)

    def between(self, begin: int, end: int) -> Iterator[Range]:
        """The numbers at the offsets `begin:end`."""
        end, at = min(end, self.size), bisect.bisect_right(self._offsets, begin) - 1
        while begin < end:
            shift, stop = self.ranges[at][0] - self._offsets[at], min(end, self._offsets[at + 1])
            yield begin + shift, stop + shift
            begin, at = stop, at + 1

    def numbers(self, begin: int, end: int) -> Array:
        """The same, as an array."""
        return joined(np.arange(*span, dtype=np.int64) for span in self.between(begin, end))

    def without(self, offsets: Iterable[Range]) -> "Remainder":
        """The numbers at all other offsets, in ascending order."""
        kept: list[Range] = []
        at = 0
        for begin, end in [*sorted(o for o in offsets if o[0] < o[1]), (self.size, self.size)]:
            kept += self.between(at, begin)
            at = max(at, end)
        return Remainder(sorted(kept))

    def within(self, first: int, stop: int) -> Iterator[Range]:
        """Its numbers from `first` up to `stop`. They must be in ascending order."""
        return self.between(self._below(first), self._below(stop))

    def _below(self, number: int) -> int:
        at = bisect.bisect_left(self.ranges, (number, 0))
        return self._offsets[at] - (max(0, self.ranges[at - 1][1] - number) if at else 0)


def joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0, np.int64), *arrays])
