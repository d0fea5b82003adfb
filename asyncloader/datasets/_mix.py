"""A weighted mixture of datasets."""

import bisect
import dataclasses
import inspect
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from asyncloader._util import checks
from asyncloader._util.permutation import MAX_SIZE
from asyncloader.datasets import _weights
from asyncloader.datasets._chunks import ChunkDataset
from asyncloader.datasets._dataset import CheckedDataset, Concat, Dataset
from asyncloader.datasets._mixture import Mixture, Schedule
from asyncloader.datasets._readers import Readers, is_indexed, mixture_of
from asyncloader.datasets._streams.base import PartitionedStream, partitioned
from asyncloader.datasets._streams.mixed import MixedStream
from asyncloader.errors import OptionError, OptionTypeError


class Mix(CheckedDataset):
    """Samples from several datasets, in proportion to their weights.

    A loader takes each sample of a dataset once, and then starts that dataset again, reshuffled if
    you shuffle. Each epoch goes on where the last one left each dataset.

    `mix[i]` is sample i of the first epoch without shuffling. `Enumerate` and error messages number
    the samples as `Concat(datasets)` does.

    Args:
        datasets: Indexed datasets, or streams with equal `partitions`, such as `JSONLStream`s or
            `Pack`s of them. You cannot mix the two kinds, or include another `Mix`.
        weights: A number for each dataset, on any scale. A dict such as `{0: [8, 2], 5000: [5, 5]}`
            changes them at those positions, which count samples over all epochs and ranks.
        length: The number of samples in an epoch. Streams need it. For indexed datasets, the
            default is the total length of those that start with a weight above 0.
    """

    _al_mixture: Mixture

    def __init__(
        self,
        datasets: Iterable[Any],
        weights: Iterable[float] | Mapping[int, Iterable[float]],
        length: int | None = None,
    ) -> None:
        sources = vars(self).pop("_listed", None) or _listed(datasets)
        _check_indexed(sources)
        self._joined = Concat(sources)
        self._al_mixture = mixture = Mixture(sources, _weights.stages_of(weights, len(sources)))
        for _, shares in mixture.stages:
            for number, (size, share) in enumerate(zip(mixture.sizes, shares, strict=True)):
                if share and not size:
                    raise OptionError(
                        f"{_name(number, sources[number])} is empty, so it cannot give {share:.3g} "
                        "of a Mix. Give it the weight 0, or leave it out."
                    )
        if length is None:
            length = sum(mixture.sizes[number] for number in mixture.used(1))
        self._al_length = checks.integer("length", length, minimum=1, maximum=MAX_SIZE)

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if cls is not Mix or not (arguments or options):  # Unpickling gives no arguments.
            return super().__new__(cls)
        given = inspect.signature(cls).bind(*arguments, **options).arguments
        sources = _listed(given["datasets"])
        if streams := _streams(sources):
            schedule = Schedule(_weights.stages_of(given["weights"], len(streams)))
            return MixedStream(streams, schedule, given.get("length"))
        mix = super().__new__(cls)
        vars(mix)["_listed"] = sources  # A generator can be read only once.
        return mix

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # It gives the signature.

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


def _name(number: int, source: Any) -> str:
    return f"datasets[{number}] ({type(source).__name__})"


def _listed(datasets: Any) -> list[Any]:
    if isinstance(datasets, Dataset | PartitionedStream) or not _weights.is_list(datasets):
        raise OptionTypeError("Mix takes a list of datasets: Mix([first, second], [0.9, 0.1]).")
    sources = list(datasets)
    if not sources:
        raise OptionError("Mix needs at least one dataset.")
    for number, source in enumerate(sources):
        if mixture_of(source) or isinstance(source, MixedStream):
            raise OptionError(
                f"datasets[{number}] is a mixture itself. List its datasets in the outer Mix, and "
                "multiply their weights by its own."
            )
    return sources


def _streams(sources: list[Any]) -> list[PartitionedStream]:
    """The sources if they are streams of partitions, and an empty list if none is."""
    found = list(map(partitioned, sources))
    streams = [stream for stream in found if stream is not None]
    if streams and len(streams) < len(sources):
        stream, other = found.index(streams[0]), found.index(None)
        raise OptionTypeError(
            f"datasets[{stream}] is a stream with partitions, but {_name(other, sources[other])} "
            "is not, and a Mix cannot have both. Read all of them with JSONLStream, or all with "
            "indexed datasets, such as JSONLDataset."
        )
    return streams


def _check_indexed(sources: list[Any]) -> None:
    for number, source in enumerate(sources):
        is_stream = isinstance(source, Iterable | AsyncIterable | ChunkDataset)
        if is_stream and not is_indexed(source):
            raise OptionTypeError(
                f"{_name(number, source)} is a stream in which this Mix cannot keep a place. Read "
                "the files with JSONLStream or an indexed dataset, such as TokenDataset, "
                "ParquetDataset or TarDataset, or give the loader one stream that mixes them, such "
                "as Hugging Face's interleave_datasets."
            )
