"""Batches of samples of similar length, so that little of a padded batch is padding."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from asyncloader._util import checks
from asyncloader._util.permutation import BATCHES, BUCKETS, MAX_SIZE, Indices, Permutation
from asyncloader.errors import OptionError, OptionTypeError
from asyncloader.samplers._arguments import digest, per_sample, refuse
from asyncloader.samplers._base import BatchSampler
from asyncloader.samplers._substitutes import AtMostAsLong, Substitutes

_MAX_LENGTH = 2**53  # every whole number up to here is exact as a float


class ByLength(BatchSampler):
    """Lists of indices of similar length, for a loader's `batch_sampler`.

    Each sample comes once in an epoch, and every epoch has the same number of batches.

    Args:
        lengths: The length of each sample.
        batch_size: The most samples in a batch. Give this, `max_tokens` or both.
        max_tokens: The most tokens in a batch, once it is padded to its longest sample.
        shuffle: Whether the batches, and the samples within each bucket, come in random order.
            Otherwise the longest samples come first, so a batch that is too large fails early.
        drop_last: Whether to make every batch full by leaving out a few samples. They are chosen at
            random, or are the dataset's last without `shuffle`. It is refused with `max_tokens`.
        tolerance: A bucket holds the samples that are shorter than its longest by at most this
            fraction, and always at least one batch. Lower it for less padding, or raise it for more
            mixing.
        seed: The seed of the shuffle.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        tolerance: float = 0.1,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        if batch_size is None and max_tokens is None:
            raise OptionError("ByLength needs batch_size, max_tokens or both.")
        batch_size = checks.optional_integer("batch_size", batch_size, minimum=1, maximum=MAX_SIZE)
        max_tokens = checks.optional_integer("max_tokens", max_tokens, minimum=1, maximum=MAX_SIZE)
        self._batch_size, self._max_tokens = batch_size, max_tokens
        self._shuffle = checks.flag("shuffle", shuffle)
        self._drop_last = checks.flag("drop_last", drop_last)
        if self._drop_last and max_tokens is not None:
            raise OptionError(
                "drop_last cannot go with max_tokens: batches under a token budget differ in size "
                "anyway. Leave out drop_last, or give batch_size alone."
            )
        tolerance = _checked_tolerance(tolerance)
        self._tolerance = tolerance if self._shuffle else 0.0

        self._lengths = _checked_lengths(lengths, max_tokens)
        self._digest = digest(self._lengths)
        self._size = self._kept = len(self._lengths)
        if self._drop_last and batch_size is not None:
            self._kept -= self._size % batch_size
        self._count = len(self._plan(np.sort(-self._lengths[: self._kept]))[1])

    def __len__(self) -> int:
        return self._count

    def _identity(self) -> dict[str, Any]:
        return {
            "kind": "by_length",
            "size": self._size,
            "lengths": self._digest,
            "batch_size": self._batch_size,
            "max_tokens": self._max_tokens,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "tolerance": self._tolerance,
        }

    def _substitutes(self) -> Substitutes:
        return AtMostAsLong(self._lengths)

    def _plan(self, negated: Indices) -> tuple[list[int], Indices]:
        """The sizes of the buckets and of the batches, given the negated lengths in rising order.

        A bucket is a whole number of equal batches, sized for its longest sample, so any shuffle
        within it keeps to the budget. Only the last bucket can end in a short batch.
        """
        buckets: list[int] = []
        batches: list[int] = []
        start, total = 0, len(negated)
        while start < total:
            longest = -int(negated[start])
            rows = min(self._batch_size or total, total - start)
            if self._max_tokens is not None:
                rows = min(rows, self._max_tokens // max(longest, 1))
            shortest = longest - int(longest * self._tolerance)
            stop = max(int(negated.searchsorted(-shortest, side="right")), start + rows)
            full, rest = divmod(stop - start, rows)
            batches += [rows] * full
            if stop < total:
                stop -= rest
            elif rest:
                batches.append(rest)
            buckets.append(stop - start)
            start = stop
        return buckets, np.array(batches, np.int64)

    def _batches(self, seed: int, epoch: int) -> tuple[Indices, Indices]:
        if self._shuffle:
            indices = Permutation(self._size, seed, epoch).take(0, self._kept)
        else:
            indices = np.arange(self._kept, dtype=np.int64)
        lengths = self._lengths[indices]
        indices = indices[_stable_order(lengths.max(initial=0) - lengths)]
        buckets, sizes = self._plan(-self._lengths[indices])
        bounds = _bounds(sizes)
        if not self._shuffle:
            return indices, bounds

        mixed = Permutation(self._kept, seed, epoch, purpose=BUCKETS).take(0, self._kept)
        bucket_of = np.repeat(np.arange(len(buckets), dtype=np.int64), buckets)
        indices = indices[mixed[_stable_order(bucket_of[mixed])]]

        order = Permutation(len(sizes), seed, epoch, purpose=BATCHES).take(0, len(sizes))
        new_bounds = _bounds(sizes[order])
        shifts = np.repeat(bounds[order] - new_bounds[:-1], sizes[order])
        return indices[np.arange(self._kept) + shifts], new_bounds


def _checked_tolerance(tolerance: object) -> float:
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real):
        raise OptionTypeError(f"tolerance must be a number, not {tolerance!r}.")
    if not 0 <= float(tolerance) <= 1:
        raise OptionError(f"tolerance must be from 0 to 1, not {tolerance}.")
    return float(tolerance)


def _checked_lengths(lengths: ArrayLike, max_tokens: int | None) -> Indices:
    given = per_sample("lengths", lengths)
    floats = given.astype(np.float64)
    bad = (floats != np.floor(floats)) | (floats >= _MAX_LENGTH)
    reason = "it must be a whole number below 2**53. Count tokens or frames."
    refuse("lengths", given, bad, reason)
    whole = given.astype(np.int64)
    if max_tokens is not None:
        reason = (
            f"that is over max_tokens={max_tokens}. Truncate or leave out such samples, "
            f"or raise max_tokens to {whole.max(initial=0)}."
        )
        refuse("lengths", whole, whole > max_tokens, reason)
    return whole


def _stable_order(keys: Indices) -> Indices:
    """Sort keys that are not negative. Narrowed to 16 bits, they get NumPy's radix sort."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")


def _bounds(sizes: Indices) -> Indices:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds
