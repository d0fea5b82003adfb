"""`asyncloader bench`."""

import asyncio
import dataclasses
import time
import warnings
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from asyncloader._loader.loader import DataLoader
from asyncloader._stats.report import Stats
from asyncloader.cli import _opening, _output
from asyncloader.cli._output import counted
from asyncloader.errors import BatchTimeoutError, CollateError, DataError

SHUFFLES: dict[str, bool | Literal["blocks"]] = {"true": True, "false": False, "blocks": "blocks"}

_FIRST_BATCH_SECONDS = 60.0  # it is awaited for this long, even in a shorter run
_SIZING_SHARE = 0.02  # the largest share of the time that may go to counting batches' bytes


@dataclass(frozen=True)
class _Report:
    dataset: str
    length: int | None
    batch_size: int
    shuffle: bool | str
    collated: bool
    seconds: float
    samples: int
    samples_per_second: float
    bytes_per_second: float
    first_batch_seconds: float
    stats: Stats


def run(arguments: Namespace) -> int:
    dataset = _opening.dataset(arguments)
    if _opening.length(dataset) == 0:
        raise _no_samples(dataset)
    try:
        report = asyncio.run(_measure(dataset, arguments, collated=True))
    except CollateError as error:
        message = f"Measuring lists of samples, because they cannot be stacked: {error}"
        warnings.warn(message, stacklevel=1)
        report = asyncio.run(_measure(dataset, arguments, collated=False))
    if arguments.json:
        _output.print_json(report)
    else:
        _output.print_lines(*_lines(report))
    return 0


def _no_samples(dataset: Any) -> DataError:
    return DataError(f"This {type(dataset).__name__} has no samples to load.")


async def _measure(dataset: Any, arguments: Namespace, *, collated: bool) -> _Report:
    shuffle, consumer = SHUFFLES[arguments.shuffle], _Consumer()
    async with DataLoader(
        dataset,
        arguments.batch_size,
        shuffle=shuffle,
        num_workers=arguments.num_workers,
        collate_fn=None if collated else list,
    ) as loader:
        await consumer.run(loader, arguments.seconds)
        stats = _without_consumer(loader.stats())
    speed = consumer.samples / consumer.seconds
    return _Report(
        type(dataset).__name__,
        _opening.length(dataset),
        arguments.batch_size,
        shuffle,
        collated,
        consumer.seconds,
        consumer.samples,
        speed,
        speed * consumer.sized_bytes / consumer.sized_samples,
        consumer.first_batch,
        stats,
    )


class _Consumer:
    """A consumer that does nothing but count."""

    def __init__(self) -> None:
        self.samples = self.sized_samples = self.sized_bytes = 0
        self.seconds = self.first_batch = self._sizing_time = 0.0

    async def run(self, loader: DataLoader, seconds: float) -> None:
        timeout, start = max(seconds, _FIRST_BATCH_SECONDS), time.perf_counter()
        end = asyncio.get_running_loop().time() + seconds
        length, size = _opening.length(loader.dataset), loader.batch_size or 1
        try:
            async with asyncio.timeout(timeout) as limit:
                while self.seconds < seconds:
                    left = length or 0
                    async for batch in loader:
                        self.seconds = time.perf_counter() - start
                        if not self.samples:
                            self.first_batch = self.seconds
                            limit.reschedule(end)
                        self._count(batch, min(size, left) if length else _rows(batch, size))
                        left -= size
                        if self.seconds >= seconds:
                            break
                    if not self.samples:
                        raise _no_samples(loader.dataset)
        except TimeoutError:
            if not limit.expired():
                raise
            if not self.samples:
                raise BatchTimeoutError(
                    f"No batch came in {timeout:g} s. Raise --seconds, or lower --batch-size."
                ) from None
            self.seconds = time.perf_counter() - start

    def _count(self, batch: Any, samples: int) -> None:
        self.samples += samples
        if self._sizing_time <= _SIZING_SHARE * self.seconds:
            start = time.perf_counter()
            self.sized_bytes += _nbytes(batch)
            self.sized_samples += samples
            self._sizing_time += time.perf_counter() - start


def _rows(batch: Any, usual: int) -> int:
    """The samples in a stream's batch. It is a list of them, or a dict of their columns."""
    if isinstance(batch, Mapping):
        return min((_rows(column, usual) for column in batch.values()), default=usual)
    return len(batch) if isinstance(batch, list | np.ndarray) else usual


def _nbytes(value: Any) -> int:
    """The size of arrays, bytes and UTF-8 text. Any other value counts as 8."""
    if isinstance(value, np.ndarray | np.generic):
        return value.nbytes
    if isinstance(value, str | bytes):
        return len(value.encode(errors="replace") if isinstance(value, str) else value)
    if isinstance(value, Mapping | tuple | list):
        return sum(map(_nbytes, value.values() if isinstance(value, Mapping) else value))
    return 0 if value is None else 8


def _without_consumer(stats: Stats) -> Stats:
    """Name a stage as the bottleneck, since this consumer does no work to speed up."""
    if stats.bottleneck in stats.stages:
        return stats
    return dataclasses.replace(
        stats,
        bottleneck=max(stats.stages, key=lambda name: stats.stages[name].busy),
        advice="it is the busiest stage, yet batches are ready as fast as a loop can take them",
    )


def _lines(report: _Report) -> list[str]:
    epochs = report.samples / report.length if report.length else 0
    extent = f"{epochs:.1%} of an epoch" if report.length else counted(report.samples, "sample")
    if epochs > 1:
        extent = f"{epochs:,.1f} epochs, so the data may have come from a cache"
    figures = [
        ("samples a second", f"{report.samples_per_second:,.0f}"),
        ("bytes a second", _output.in_units(report.bytes_per_second)),
        ("first batch after", f"{report.first_batch_seconds * 1000:,.1f} ms"),
        ("ran for", f"{report.seconds:,.1f} s: {extent}"),
    ]
    return [
        f"{report.dataset}: {_output.extent(report.length)}, "
        f"batch_size={report.batch_size}, shuffle={report.shuffle}",
        "",
        *_output.table(figures),
        "",
        *str(report.stats).splitlines(),
    ]
