"""A dataset's fields: from its schema if it has one, and otherwise from a few samples."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncloader._util import trees
from asyncloader._util.layout import Field
from asyncloader.cli import _faults, _output, _streams
from asyncloader.datasets import JSONLStream
from asyncloader.datasets._combine import item_reader
from asyncloader.datasets._readers import Readers

_SAMPLES = 32

Shape = tuple[int, ...]


@dataclass(frozen=True)
class FieldSummary:
    name: str
    """Its keys or positions with slashes between them. Empty where a sample is one value."""
    dtypes: list[str]
    min_shape: Shape | None
    """Axis by axis. None if the values have no shape, or differ in their number of axes."""
    max_shape: Shape | None
    varies: bool
    seen: int | None
    """How many of the samples read had it. None if it is from the schema."""


def describe(readers: Readers, length: int) -> tuple[list[FieldSummary], int | None]:
    """The fields, and how many samples they are from: None if the schema settles them."""
    from_schema = readers.schema is not None
    samples = [readers.schema] if from_schema else _some_samples(readers, length)
    return _summaries(samples, from_schema), None if from_schema else len(samples)


def describe_stream(stream: JSONLStream) -> tuple[list[FieldSummary], int | None]:
    samples, failures = _streams.first_samples(stream, _SAMPLES)
    _report(failures, samples)
    return _summaries(samples, False), len(samples)


def _summaries(samples: list[Any], from_schema: bool) -> list[FieldSummary]:
    found: dict[trees.Path, list[Any]] = {}
    for tree in samples:
        leaves, structure = trees.flatten(tree)
        for path, leaf in zip(structure.paths(), leaves, strict=True):
            found.setdefault(path, []).append(leaf)
    return [_merged(path, values, from_schema) for path, values in found.items()]


def _merged(path: trees.Path, values: list[Any], from_schema: bool) -> FieldSummary:
    dtypes = list(dict.fromkeys(map(_dtype, values)))
    shapes = {shape for value in values if (shape := _shape(value)) is not None}
    axes = list(zip(*shapes, strict=True)) if len(set(map(len, shapes))) == 1 else None
    return FieldSummary(
        "/".join(map(str, path)),
        dtypes,
        None if axes is None else tuple(map(min, axes)),
        None if axes is None else tuple(map(max, axes)),
        len(dtypes) > 1 or len(shapes) > 1,
        None if from_schema else len(values),
    )


def _dtype(value: Any) -> str:
    if isinstance(value, Field | np.ndarray | np.generic):
        return str(value.dtype)
    return "None" if value is None else type(value).__name__


def _shape(value: Any) -> Shape | None:
    return value.shape if isinstance(value, Field | np.ndarray | np.generic) else None


def _some_samples(readers: Readers, length: int) -> list[Any]:
    """Spread over the dataset, or over its first and last blocks where those must be decoded."""
    bounds = _faults.decoded_bounds(readers)
    if bounds is None or length <= _SAMPLES:
        groups = [[index] for index in _spread(0, length, _SAMPLES)]
    else:
        ends = sorted({tuple(bounds[:2].tolist()), tuple(bounds[-2:].tolist())})
        groups = [_spread(start, stop, _SAMPLES // len(ends)) for start, stop in ends]
    read, samples, failures = item_reader(readers), [], []
    for group in groups:
        try:
            samples += [read(index) for index in group]
        except _faults.FATAL_ERRORS:
            raise
        except Exception as error:
            failures.append(error)
    _report(failures, samples)
    return samples


def _report(failures: list[Exception], samples: list[Any]) -> None:
    if failures and not samples:
        raise failures[0]
    if failures:
        message = f"{_output.cause(failures[0])} asyncloader check lists every bad sample."
        warnings.warn(message, stacklevel=1)


def _spread(start: int, stop: int, most: int) -> list[int]:
    count = min(most, stop - start)
    return [start + n * (stop - start - 1) // max(1, count - 1) for n in range(count)]
