"""A weighted mixture of datasets."""

import bisect
import dataclasses
import math
import numbers
from collections.abc import AsyncIterable, Iterable, Mapping, Set
from fractions import Fraction
from typing import Any

from asyncloader._util import checks
from asyncloader._util.permutation import MAX_SIZE
from asyncloader.datasets._chunks import ChunkDataset
from asyncloader.datasets._dataset import CheckedDataset, Concat, Dataset
from asyncloader.datasets._mixture import MIN_SHARE, Mixture
from asyncloader.datasets._readers import Readers, is_indexed, mixture_of
from asyncloader.errors import OptionError, OptionTypeError


class Mix(CheckedDataset):
    """Samples from `datasets` in proportion to `weights`, in every stretch of an epoch.

    A loader walks each dataset without repeats and, when it is used up, starts it again,
    reshuffled under `shuffle`. Each epoch goes on where the one before left each dataset. An epoch
    has `length` samples: by default as many as the datasets with a weight above 0 have together.

    `mix[i]` is sample i of the first epoch without shuffling. `Enumerate` and the loader's messages
    number samples as `Concat(datasets)` does.
    """

    _al_mixture: Mixture

    def __init__(
        self, datasets: Iterable[Any], weights: Iterable[float], length: int | None = None
    ) -> None:
        sources = _sources(datasets)
        self._joined = Concat(sources)
        sizes, shares = list(map(len, sources)), _shares(weights, len(sources))
        for number, (size, share) in enumerate(zip(sizes, shares, strict=True)):
            if share and not size:
                raise OptionError(
                    f"datasets[{number}] ({type(sources[number]).__name__}) is empty, so it cannot "
                    f"give {share:.3g} of a Mix. Give it the weight 0, or leave it out."
                )
        self._al_mixture = Mixture(sources, sizes, shares)
        if length is None:
            length = sum(size for size, share in zip(sizes, shares, strict=True) if share)
        self._al_length = checks.integer("length", length, minimum=1, maximum=MAX_SIZE)

    @property
    def datasets(self) -> tuple[Any, ...]:
        """The datasets beneath."""
        return self._al_mixture.datasets

    @property
    def weights(self) -> tuple[float, ...]:
        """Each dataset's share of the samples. They add up to 1."""
        return self._al_mixture.shares

    def _al_readers(self, plain: bool) -> Readers:
        joined, starts = self._joined._al_readers(plain), self._al_mixture.starts

        def locate(index: int) -> str:
            number = bisect.bisect_right(starts, index) - 1
            return joined.locate(index) or f"datasets[{number}][{index - starts[number]}]"

        return dataclasses.replace(joined, locate=locate)

    def _al_details(self) -> list[str]:
        return [f"weights {', '.join(f'{share:.3g}' for share in self.weights)}"]


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def _sources(datasets: Any) -> list[Any]:
    if isinstance(datasets, Dataset) or not _is_list(datasets):
        raise OptionTypeError("Mix takes a list of datasets: Mix([first, second], [0.9, 0.1]).")
    sources = list(datasets)
    if not sources:
        raise OptionError("Mix needs at least one dataset.")
    for number, source in enumerate(sources):
        name = f"datasets[{number}] ({type(source).__name__})"
        if mixture_of(source):
            raise OptionError(
                f"{name} is a mixture itself. List its datasets in the outer Mix, and multiply "
                "their weights by its own."
            )
        is_stream = isinstance(source, Iterable | AsyncIterable | ChunkDataset)
        if is_stream and not is_indexed(source):
            raise OptionTypeError(
                f"{name} is a stream, but Mix needs datasets with __len__ and __getitem__, to find "
                "each one's place in any epoch. Read the files with an indexed dataset, such as "
                "TokenDataset, ParquetDataset, JSONLDataset or TarDataset, or give the loader one "
                "stream that mixes them, such as Hugging Face's interleave_datasets."
            )
    return sources


def _shares(weights: Any, count: int) -> list[float]:
    given = weights.tolist() if hasattr(weights, "tolist") else weights
    if not _is_list(given):
        raise OptionTypeError(f"weights must be a list of numbers, not {weights!r}.")
    exact = [_exact(number, weight) for number, weight in enumerate(given)]
    if len(exact) != count:
        raise OptionError(f"Mix needs a weight for each of {count} datasets, but got {len(exact)}.")
    if not (total := sum(exact)):
        raise OptionError(f"None of the {count} weights is above 0: nothing can be drawn.")
    for number, weight in enumerate(exact):
        if 0 < weight / total < MIN_SHARE:
            raise OptionError(
                f"weights[{number}] is less than {MIN_SHARE:g} of their sum, which is too little "
                "to be drawn. Raise it, or make it 0."
            )
    return [float(weight / total) for weight in exact]


def _exact(number: int, weight: Any) -> Fraction:
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
        raise OptionTypeError(f"weights[{number}] must be a number, not {weight!r}.")
    if weight < 0 or not weight < math.inf:
        raise OptionError(f"weights[{number}] is {weight}, but must be finite and 0 or more.")
    if isinstance(weight, numbers.Rational):
        return Fraction(int(weight.numerator), int(weight.denominator))
    # As it was written, so that 0.7 and 0.3 make the same mixture as 7 and 3.
    return Fraction(repr(float(weight)))
