"""Which source of a `Mix` each draw comes from. Every step here is part of the stored order."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from asyncloader._util.dtypes import Array

MIN_SHARE = 1e-12
MAX_RUN = 2**16  # With no more draws than this, the products in `Mixture.run` fit in 64 bits.
_MAX_DENOMINATOR = 2**44


class _Split(NamedTuple):
    """Divides its draws between two branches. A branch is a split or a source's number."""

    share: Fraction  # This share of the draws goes to the lighter branch.
    lighter: Any
    heavier: Any

    def to_lighter(self, draws: int) -> tuple[int, int]:
        """How many of its first draws go there, to the nearest, and the division's remainder."""
        top, bottom = self.share.numerator, self.share.denominator
        return divmod(2 * top * draws + bottom, 2 * bottom)


class Mixture:
    """An endless sequence of sources in which each keeps within 2 draws of its share.

    The sources are the leaves of a Huffman tree. Each split rounds by at most half a draw, and
    passes on to a source only that source's part of the error, which falls off up the tree.
    So any stretch can be computed without those before it.
    """

    def __init__(self, datasets: Sequence[Any], sizes: Sequence[int], shares: Sequence[float]):
        self.datasets, self.sizes, self.shares = tuple(datasets), tuple(sizes), tuple(shares)
        # Indices count through the sources in turn, as those of a Concat do.
        *self.starts, self.size = 0, *itertools.accumulate(sizes)
        heap: list[tuple[Fraction, int, Any]]
        heap = sorted((Fraction(share), k, k) for k, share in enumerate(shares) if share)
        for number in range(len(shares), len(shares) + len(heap) - 1):
            (light, _, lighter), (heavy, _, heavier) = heapq.heappop(heap), heapq.heappop(heap)
            share = (light / (light + heavy)).limit_denominator(_MAX_DENOMINATOR)
            heapq.heappush(heap, (light + heavy, number, _Split(share, lighter, heavier)))
        self._root: _Split | int = heap[0][2]

    def run(self, first: int, count: int) -> Iterator[tuple[int, int, Array]]:
        """For each source in these draws: its number, its draws before them, and its places."""
        branches = [(self._root, first, np.arange(count, dtype=np.int64))]
        while branches:
            branch, behind, places = branches.pop()
            if not len(places):
                continue
            if isinstance(branch, int):
                yield branch, behind, places
                continue
            before, remainder = branch.to_lighter(behind)
            top, bottom = branch.share.numerator, branch.share.denominator
            steps = np.arange(len(places) + 1, dtype=np.int64)
            light = np.diff((remainder + 2 * top * steps) // (2 * bottom)).astype(bool)
            branches.append((branch.lighter, before, places[light]))
            branches.append((branch.heavier, behind - before, places[~light]))

    def unshuffled(self, draw: int) -> int:
        """The index that a draw gives when each source is walked in its own order."""
        branch = self._root
        while isinstance(branch, _Split):
            before = branch.to_lighter(draw)[0]
            if branch.to_lighter(draw + 1)[0] > before:
                branch, draw = branch.lighter, before
            else:
                branch, draw = branch.heavier, draw - before
        return self.starts[branch] + draw % self.sizes[branch]
