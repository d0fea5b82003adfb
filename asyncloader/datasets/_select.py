"""The indices that `Dataset.split` and `Dataset.filter` choose."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import numpy as np

from asyncloader._util.dtypes import Array
from asyncloader._util.permutation import Permutation
from asyncloader.datasets import _combine
from asyncloader.datasets._readers import Readers
from asyncloader.errors import OptionError, OptionTypeError

_CONCURRENCY = 32
# No loader reaches this epoch, so a split is unrelated to a shuffle with the same seed.
_SPLIT_EPOCH = 2**63 - 1


def split(length: int, sizes: Any, seed: int) -> list[Array]:
    """The indices of each part, in ascending order."""
    bounds = [0, *itertools.accumulate(_counts(length, sizes))]
    if length == 0:
        return [np.empty(0, np.int64) for _ in bounds[1:]]
    order = Permutation(length, seed, _SPLIT_EPOCH)
    return [np.sort(order.take(start, stop)) for start, stop in itertools.pairwise(bounds)]


def _counts(length: int, sizes: Any) -> list[int]:
    values: list[Any] = list(sizes) if isinstance(sizes, Iterable) else []
    if not values or any(isinstance(v, bool) or not isinstance(v, numbers.Real) for v in values):
        raise OptionTypeError(
            f"split needs a list of counts or of fractions, such as [0.9, 0.1], not {sizes!r}."
        )
    if not all(value >= 0 for value in values):
        raise OptionError(f"The sizes of a split must be 0 or more, not {values}.")
    total = sum(values)
    if all(isinstance(value, numbers.Integral) for value in values):
        if total != length:
            raise OptionError(
                f"The counts {values} add up to {total}, but the dataset has {length} samples."
            )
        return [int(value) for value in values]
    if not math.isclose(total, 1, abs_tol=1e-6):
        raise OptionError(f"The fractions {values} add up to {total:g}, not to 1.")
    weights = [Fraction(float(value)) for value in values]
    shares = [length * weight / sum(weights) for weight in weights]
    counts = [math.floor(share) for share in shares]
    by_remainder = sorted(range(len(counts)), key=lambda part: counts[part] - shares[part])
    for part in by_remainder[: length - sum(counts)]:
        counts[part] += 1
    return counts


@contextmanager
def _noting(readers: Readers, index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        place = readers.locate(index)
        error.add_note(f"In filter, at sample {index}" + (f" ({place!r})." if place else "."))
        raise


def matches(readers: Readers, length: int, predicate: Callable[[Any], Any]) -> Array:
    """A mask of the samples that pass."""
    read, mask = _combine.item_reader(readers), np.zeros(length, bool)
    for index in range(length):
        with _noting(readers, index):
            mask[index] = bool(predicate(read(index)))
    return mask


async def matches_async(readers: Readers, length: int, predicate: Callable[[Any], Any]) -> Array:
    """A mask of the samples that pass, where the dataset or the predicate is async."""
    verdicts = _combine.mapped(readers, predicate)
    read, mask = _combine.item_reader(verdicts), np.zeros(length, bool)
    remaining = iter(range(length))

    async def work() -> None:
        for index in remaining:
            with _noting(readers, index):
                mask[index] = bool(await read(index))

    try:
        await _combine.gather(work() for _ in range(_CONCURRENCY))
    finally:
        verdicts.release()
    return mask
