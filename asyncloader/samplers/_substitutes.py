"""Replacements for a bad sample: small objects that can be sent to a worker process."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from asyncloader._util.permutation import Indices


class Substitutes(Protocol):
    def __call__(self, index: int, generator: np.random.Generator) -> int:
        """An index to read in place of `index`. It depends on nothing but the arguments.

        Call it again with the same generator if that sample is bad too. It may happen to return
        `index` itself.
        """


@dataclass(frozen=True)
class Uniform:
    """Any other index below `size`."""

    size: int

    def __call__(self, index: int, generator: np.random.Generator) -> int:
        if self.size < 2:
            return index
        return (index + int(generator.integers(1, self.size))) % self.size


@dataclass(frozen=True, eq=False)
class FromIndices:
    """One of `indices`, so that a sample which the sampler leaves out stays out."""

    indices: Indices | range

    def __call__(self, index: int, generator: np.random.Generator) -> int:
        return int(self.indices[int(generator.integers(len(self.indices)))])


@dataclass(frozen=True, eq=False)
class ByWeight:
    """An index with a chance in proportion to its weight."""

    cumulative: NDArray[np.float64]  # ends in 1

    def __call__(self, index: int, generator: np.random.Generator) -> int:
        return int(self.cumulative.searchsorted(generator.random(), side="right"))


@dataclass(frozen=True, eq=False)
class AtMostAsLong:
    """A sample that is at most as long, if any is, so that the batch keeps its token budget."""

    lengths: Indices

    def __call__(self, index: int, generator: np.random.Generator) -> int:
        fits = self.lengths <= self.lengths[index]
        fits[index] = False
        if not fits.any():
            return Uniform(len(fits))(index, generator)
        return FromIndices(np.flatnonzero(fits))(index, generator)


@dataclass(frozen=True, eq=False)
class SameBlock:
    """Half the time a sample of the same decoded block, else any, as the block may be all bad."""

    bounds: Indices
    samples: Indices | None  # the index at each place, if not the place itself

    def __call__(self, index: int, generator: np.random.Generator) -> int:
        place = index if self.samples is None else int((self.samples == index).argmax())
        block = int(self.bounds.searchsorted(place, side="right"))
        first, stop = self.bounds[block - 1 : block + 1].tolist()
        if stop - first < 2 or generator.integers(2):
            return Uniform(int(self.bounds[-1]))(index, generator)
        place = first + Uniform(stop - first)(place - first, generator)
        return place if self.samples is None else int(self.samples[place])


@dataclass(frozen=True, eq=False)
class SameSource:
    """A sample of the same dataset of a `Mix`, so that the proportions hold."""

    starts: Sequence[int]
    parts: Sequence[Substitutes]

    def __call__(self, index: int, generator: np.random.Generator) -> int:
        number = bisect.bisect_right(self.starts, index) - 1
        start = self.starts[number]
        return start + self.parts[number](index - start, generator)
