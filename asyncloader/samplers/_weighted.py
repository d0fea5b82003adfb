"""Draws in proportion to a weight for each sample."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asyncloader._util import checks
from asyncloader._util.permutation import MAX_SIZE, WEIGHTED, Indices, KeyedHash
from asyncloader.errors import OptionError
from asyncloader.samplers._arguments import digest, per_sample
from asyncloader.samplers._base import IndexSampler, Take
from asyncloader.samplers._substitutes import ByWeight, FromIndices, Substitutes

_QUICK_UP_TO = 2**18  # in a larger table, a block of searches would stall the event loop


class Weighted(IndexSampler):
    """Yields `num_samples` indices, each drawn with a chance in proportion to its weight.

    The weights need not sum to one, and a sample of weight 0 is never drawn. By default there is
    one draw for each weight. Without `replacement`, there is one for each weight above 0, and each
    epoch begins by sorting a number for every sample.
    """

    def __init__(
        self,
        weights: ArrayLike,
        num_samples: int | None = None,
        *,
        replacement: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        self._replacement = checks.flag("replacement", replacement)
        values = per_sample("weights", weights).astype(np.float64)
        self._size = len(values)
        self._instant = self._replacement and self._size <= _QUICK_UP_TO
        drawable = int(np.count_nonzero(values))
        if drawable == 0:
            raise OptionError(f"None of the {self._size} weights is above 0: nothing can be drawn.")
        if num_samples is None:
            num_samples = self._size if self._replacement else drawable
        self._num_samples = checks.integer("num_samples", num_samples, maximum=MAX_SIZE)
        if not self._replacement and self._num_samples > drawable:
            raise OptionError(
                f"num_samples is {self._num_samples}, but only {drawable} weights are above 0. "
                "Draw fewer, or pass replacement=True."
            )
        self._digest = digest(values)
        if self._replacement:
            self._cumulative = np.cumsum(values / values.max())  # scaled so that it cannot overflow
            self._cumulative /= self._cumulative[-1]
        else:
            self._drawable = np.flatnonzero(values).astype(np.int64, copy=False)
            self._weights = values[self._drawable] / values.max()

    def __len__(self) -> int:
        return self._num_samples

    def _identity(self) -> dict[str, Any]:
        return {
            "kind": "weighted",
            "size": self._size,
            "weights": self._digest,
            "replacement": self._replacement,
            "num_samples": self._num_samples,
        }

    def _substitutes(self) -> Substitutes:
        return ByWeight(self._cumulative) if self._replacement else FromIndices(self._drawable)

    def _order(self, seed: int, epoch: int) -> Take:
        draws = KeyedHash(self._size, seed, epoch, WEIGHTED)
        if not self._replacement:
            # Sort the samples by exponential random times whose rates are their weights.
            keys = self._weights / _log(draws.fractions(0, len(self._weights)))
            order = self._drawable[np.argsort(keys, kind="stable")[: self._num_samples]]
            return lambda start, stop: order[start:stop].copy()

        def take(start: int, stop: int) -> Indices:
            points = draws.fractions(start, min(stop, self._num_samples))
            rising = np.argsort(points)  # searching in order keeps the table in the cache
            indices = np.empty(len(points), np.int64)
            indices[rising] = self._cumulative.searchsorted(points[rising], side="right")
            return indices

        return take


def _log(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The natural logarithm, by operations that IEEE 754 rounds alike on every machine.

    The last bit of `np.log` depends on the CPU, which could give two ranks different orders.
    """
    exponent = np.frexp(values * 1.4142135623730951)[1] - 1
    mantissa = np.ldexp(values, -exponent)  # within a factor of sqrt(2) of 1
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = np.zeros_like(ratio)
    for odd in range(19, 0, -2):
        series *= square
        series += 2 / odd
    logarithm: NDArray[np.float64] = series * ratio + exponent * 0.6931471805599453
    return logarithm
