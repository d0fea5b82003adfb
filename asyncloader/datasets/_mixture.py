"""Which source of a `Mix` each draw comes from. Every step here is part of the stored order."""

import bisect
import copy
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from asyncloader._util.dtypes import Array

MIN_SHARE = 1e-12
PERIOD = 2**62  # draws, after which the epochs repeat
MAX_RUN = 2**16  # With no more draws than this, the products in `_run` fit in 64 bits.
_MAX_DENOMINATOR = 2**44


class _Split(NamedTuple):
    """Divides its draws between two branches. A branch is a split or a source's number."""

    share: Fraction  # This share of the draws goes to the lighter branch.
    lighter: Any
    heavier: Any
    lead: int = 0  # The lighter branch begins this far ahead, in the remainder's units.

    def to_lighter(self, draws: int) -> tuple[int, int]:
        """How many of its first draws go there, to the nearest, and the division's remainder."""
        top, bottom = self.share.as_integer_ratio()
        return divmod(2 * top * draws + bottom + self.lead, 2 * bottom)


class _Stage(NamedTuple):
    """The draws from `start` until the weights next change."""

    start: int
    shares: tuple[float, ...]
    root: _Split | int
    offsets: tuple[int, ...]  # each source's draws before `start`


class Schedule:
    """An endless sequence of sources in which each keeps within 2 draws of its share.

    The sources are the leaves of a Huffman tree. Each split rounds by at most half a draw, and
    passes on to a source only that source's part of the error, which falls off up the tree.
    So any stretch can be computed without those before it.

    When the weights change, a new tree takes over, and rounds in favour of the sources that are
    behind their shares. Otherwise many short stages would never reach a small source.
    """

    _changes: tuple[_Stage, ...] = ()

    def __init__(self, stages: Sequence[tuple[int, Sequence[float]]]) -> None:
        """`stages` has rising positions from 0, each with the shares from there on."""
        self.shares = tuple(stages[0][1])
        self._root = _tree(self.shares)
        latest, changes = self.shares, []
        for start, shares in stages[1:]:
            if tuple(shares) != latest:
                latest = tuple(shares)
                changes.append(_Stage(start, latest, _tree(shares), ()))
        if changes:
            self._changes = self._joined(changes)

    def _joined(self, changes: Sequence[_Stage]) -> tuple[_Stage, ...]:
        """The changes with offsets by which each source goes on where it was."""
        stages, owed = [self._stage(0)], [0.0] * len(self.shares)
        for change in changes:
            last = stages[-1]
            offsets, length = list(last.offsets), change.start - last.start
            for source, draws in _counts(last.root, length):
                offsets[source] += draws
                top, bottom = last.shares[source].as_integer_ratio()
                owed[source] += (top * length - draws * bottom) / bottom
            root = _favouring(change.root, owed)[0]
            stages.append(change._replace(root=root, offsets=tuple(offsets)))
        return tuple(stages[1:])

    def _stage(self, number: int) -> _Stage:
        if number:
            return self._changes[number - 1]
        return _Stage(0, self.shares, self._root, (0,) * len(self.shares))

    def _stage_number(self, draw: int) -> int:
        return bisect.bisect_right(self._changes, draw, key=lambda stage: stage.start)

    @property
    def stages(self) -> list[tuple[int, tuple[float, ...]]]:
        return [(0, self.shares), *((stage.start, stage.shares) for stage in self._changes)]

    def used(self, stop: float = math.inf) -> set[int]:
        """The sources that have a share somewhere before the position `stop`."""
        before = (shares for start, shares in self.stages if start < stop)
        return {source for shares in before for source, share in enumerate(shares) if share}

    def renumbered(self, draw_at: Callable[[int], int]) -> Self:
        """A copy for a part of the draws, of which `draw_at(position)` lie before a position."""
        part = copy.copy(self)
        part._changes = self._joined([c._replace(start=draw_at(c.start)) for c in self._changes])
        return part

    def _pieces(self, first: int, count: int) -> Iterator[tuple[_Stage, int, int]]:
        """These draws as ranges that lie within one stage each."""
        stop = first + count
        while first < stop:
            number = self._stage_number(first)
            end = min(stop, self._changes[number].start) if number < len(self._changes) else stop
            yield self._stage(number), first, end
            first = end

    def source(self, draw: int, position: int) -> int:
        """The source of a draw, under the weights that hold at a position near it."""
        stage = self._stage(self._stage_number(position))
        return _leaf(stage.root, draw - stage.start)[0]

    def run(self, first: int, count: int) -> Iterator[tuple[int, int, Array]]:
        """Runs of these draws: a source's number, its draws before the run, and their places."""
        for stage, start, stop in self._pieces(first, count):
            places = np.arange(start - first, stop - first, dtype=np.int64)
            for source, behind, own in _run(stage.root, start - stage.start, places):
                yield source, behind + stage.offsets[source], own


class Mixture(Schedule):
    """A schedule over indexed datasets."""

    def __init__(
        self, datasets: Sequence[Any], stages: Sequence[tuple[int, Sequence[float]]]
    ) -> None:
        super().__init__(stages)
        self.datasets, self.sizes = tuple(datasets), tuple(map(len, datasets))
        # Indices count through the sources in turn, as those of a Concat do.
        *self.starts, self.size = 0, *itertools.accumulate(self.sizes)

    def unshuffled(self, draw: int) -> int:
        """The index that a draw gives when each source is walked in its own order."""
        stage = self._stage(self._stage_number(draw))
        source, draws = _leaf(stage.root, draw - stage.start)
        return self.starts[source] + (draws + stage.offsets[source]) % self.sizes[source]


def _leaf(branch: _Split | int, draw: int) -> tuple[int, int]:
    """The source of a tree's draw, and how many of the earlier draws it got."""
    while isinstance(branch, _Split):
        top, bottom = branch.share.as_integer_ratio()
        before, remainder = branch.to_lighter(draw)
        if remainder + 2 * top >= 2 * bottom:
            branch, draw = branch.lighter, before
        else:
            branch, draw = branch.heavier, draw - before
    return branch, draw


def _tree(shares: Sequence[float]) -> _Split | int:
    heap: list[tuple[Fraction, int, _Split | int]]
    heap = sorted((Fraction(share), k, k) for k, share in enumerate(shares) if share)
    for number in range(len(shares), len(shares) + len(heap) - 1):
        (light, _, lighter), (heavy, _, heavier) = heapq.heappop(heap), heapq.heappop(heap)
        share = (light / (light + heavy)).limit_denominator(_MAX_DENOMINATOR)
        heapq.heappush(heap, (light + heavy, number, _Split(share, lighter, heavier)))
    return heap[0][2]


def _favouring(branch: _Split | int, owed: Sequence[float]) -> tuple[_Split | int, float]:
    """The branch with leads for the draws that each source is owed, and the sum of those."""
    if isinstance(branch, int):
        return branch, owed[branch]
    lighter, light = _favouring(branch.lighter, owed)
    heavier, heavy = _favouring(branch.heavier, owed)
    bottom = branch.share.denominator
    lead = math.floor((light - float(branch.share) * (light + heavy)) * 2 * bottom)
    lead = min(max(lead, -bottom), bottom - 1)
    return _Split(branch.share, lighter, heavier, lead), light + heavy


def _counts(root: _Split | int, draws: int) -> Iterator[tuple[int, int]]:
    """Each source of a tree, and how many of the first draws it gets."""
    branches = [(root, draws)]
    while branches:
        branch, draws = branches.pop()
        if isinstance(branch, int):
            yield branch, draws
        else:
            light = branch.to_lighter(draws)[0]
            branches += (branch.lighter, light), (branch.heavier, draws - light)


def _run(root: _Split | int, first: int, places: Array) -> Iterator[tuple[int, int, Array]]:
    branches = [(root, first, places)]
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
