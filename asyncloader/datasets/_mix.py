"""A weighted mixture of datasets."""

import bisect
import dataclasses
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from asyncloader._util import checks
from asyncloader._util.permutation import MAX_SIZE
from asyncloader.datasets import _weights
from asyncloader.datasets._chunks import ChunkDataset
from asyncloader.datasets._dataset import CheckedDataset, Concat, Dataset
from asyncloader.datasets._mixture import Mixture
from asyncloader.datasets._readers import Readers, is_indexed, mixture_of
from asyncloader.errors import OptionError, OptionTypeError


class Mix(CheckedDataset):
    """Samples from `datasets` in proportion to `weights`, in every stretch of an epoch.

    A loader walks each dataset without repeats and, when it is used up, starts it again,
    reshuffled under `shuffle`. Each epoch goes on where the one before left each dataset. An epoch
    has `length` samples: by default as many as the datasets with a weight above 0 have together.

    Weights such as `{0: [8, 2], 5_000_000: [5, 5]}` change at those positions, which count samples
    over all epochs and ranks. A state is accepted if the weights up to its position agree.

    `mix[i]` is sample i of the first epoch without shuffling. `Enumerate` and the loader's messages
    number samples as `Concat(datasets)` does.
    """

    _al_mixture: Mixture

    def __init__(
        self,
        datasets: Iterable[Any],
        weights: Iterable[float] | Mapping[int, Iterable[float]],
        length: int | None = None,
    ) -> None:
        sources = _sources(datasets)
        self._joined = Concat(sources)
        self._al_mixture = mixture = Mixture(sources, _weights.stages_of(weights, len(sources)))
        for _, shares in mixture.stages:
            for number, (size, share) in enumerate(zip(mixture.sizes, shares, strict=True)):
                if share and not size:
                    raise OptionError(
                        f"datasets[{number}] ({type(sources[number]).__name__}) is empty, so it "
                        f"cannot give {share:.3g} of a Mix. Give it the weight 0, or leave it out."
                    )
        if length is None:
            length = sum(mixture.sizes[number] for number in mixture.used(1))
        self._al_length = checks.integer("length", length, minimum=1, maximum=MAX_SIZE)

    @property
    def datasets(self) -> tuple[Any, ...]:
        """The datasets beneath."""
        return self._al_mixture.datasets

    @property
    def weights(self) -> tuple[float, ...]:
        """Each dataset's share of the samples at position 0. They add up to 1."""
        return self._al_mixture.shares

    def _al_readers(self, plain: bool) -> Readers:
        joined, starts = self._joined._al_readers(plain), self._al_mixture.starts

        def locate(index: int) -> str:
            number = bisect.bisect_right(starts, index) - 1
            return joined.locate(index) or f"datasets[{number}][{index - starts[number]}]"

        return dataclasses.replace(joined, locate=locate)

    def _al_details(self) -> list[str]:
        return _weights.described(self._al_mixture)


def _sources(datasets: Any) -> list[Any]:
    if isinstance(datasets, Dataset) or not _weights.is_list(datasets):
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
