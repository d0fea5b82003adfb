"""Uniform shuffles and draws."""

from collections.abc import Sized
from functools import lru_cache
from typing import Any

import numpy as np

from asyncloader._util import checks
from asyncloader._util.permutation import MAX_SIZE, REPLACEMENT, Indices, KeyedHash, Permutation
from asyncloader.errors import OptionError
from asyncloader.samplers._arguments import size_of
from asyncloader.samplers._base import IndexSampler, Take

_SHORT_LAP = 1024  # below this, a block of positions spans too many shuffles to be instant


class Random(IndexSampler):
    """Yields `num_samples` indices below `size` in random order. By default each comes once.

    With `replacement`, each draw is independent. Without it, a `num_samples` above the size runs
    through one whole shuffle after another.
    """

    def __init__(
        self,
        size: int | Sized,
        *,
        replacement: bool = False,
        num_samples: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        self._replacement = checks.flag("replacement", replacement)
        self._num_samples = checks.optional_integer("num_samples", num_samples, maximum=MAX_SIZE)
        self._resize(size_of(size))

    def __len__(self) -> int:
        return self._size if self._num_samples is None else self._num_samples

    def reset(self, size: int | Sized | None = None) -> None:
        """Go back to the start of the present epoch, with a new size if one is given."""
        if size is not None:
            self._resize(size_of(size))
        super().reset()

    def _resize(self, size: int) -> None:
        if size == 0 and self._num_samples:
            raise OptionError(f"num_samples={self._num_samples} cannot be drawn from a size of 0.")
        self._size = size
        self._instant = self._replacement or len(self) <= size or size >= _SHORT_LAP

    def _identity(self) -> dict[str, Any]:
        return {
            "kind": "random",
            "size": self._size,
            "replacement": self._replacement,
            "num_samples": len(self),
        }

    def _order(self, seed: int, epoch: int) -> Take:
        size, length = self._size, len(self)
        if self._replacement:
            words = KeyedHash(size, seed, epoch, REPLACEMENT).words
            return lambda start, stop: (words(start, min(stop, length)) % size).view(np.int64)
        if length == size:
            return Permutation(size, seed, epoch).take

        @lru_cache(maxsize=1)
        def shuffle(lap: int) -> Permutation:
            return Permutation(size, seed, epoch, lap=lap)

        def take(start: int, stop: int) -> Indices:
            stop = min(stop, length)
            parts = [np.empty(0, np.int64)]
            while start < stop:
                lap, first = divmod(start, size)
                parts.append(shuffle(lap).take(first, first + stop - start))
                start += len(parts[-1])
            return np.concatenate(parts)

        return take
