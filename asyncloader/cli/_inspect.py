"""`asyncloader inspect`."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from asyncloader._steps.source import _MANY_REREADS
from asyncloader.cli import _fields, _opening, _output
from asyncloader.cli._fields import FieldSummary
from asyncloader.cli._output import counted
from asyncloader.datasets import JSONLStream
from asyncloader.datasets._blocks._cache import Blocks
from asyncloader.samplers import BlockShuffle

BATCH_SIZE = 256  # the advice on shuffling assumes this size


@dataclass(frozen=True)
class _Storage:
    count: int
    min_samples: int
    max_samples: int
    decoded_bytes: int


@dataclass(frozen=True)
class _Report:
    dataset: str
    length: int | None
    fields: list[FieldSummary]
    samples_read: int | None
    blocks: _Storage | None
    shuffle: Literal[True, "blocks"]
    advice: str
    python: str


def run(arguments: Namespace) -> int:
    dataset = _opening.dataset(arguments)
    length, blocks = _opening.length(dataset), None
    if length is None:
        fields, samples_read = _fields.describe_stream(dataset)
    else:
        with _opening.open_readers(dataset) as readers:
            fields, samples_read = _fields.describe(readers, length)
        blocks = readers.blocks if length else None
    report = _Report(
        type(dataset).__name__,
        length,
        fields,
        samples_read,
        _storage(blocks) if blocks else None,
        *_shuffling(dataset, blocks),
        _opening.python(arguments),
    )
    if arguments.json:
        _output.print_json(report)
    else:
        _output.print_lines(*_lines(report))
    return 0


def _storage(blocks: Blocks) -> _Storage:
    sizes = np.diff(np.unique(blocks.bounds))
    return _Storage(len(sizes), int(sizes.min()), int(sizes.max()), blocks.nbytes)


def _shuffling(dataset: Any, blocks: Blocks | None) -> tuple[Literal[True, "blocks"], str]:
    if isinstance(dataset, JSONLStream):
        return True, (
            "Use shuffle=True: it shuffles the files, and the rows in a window of each partition. "
            f"The stream has {counted(dataset.partitions, 'partition')}, which ranks share out."
        )
    if blocks is None or not blocks.nbytes:
        return True, "Use shuffle=True: each sample can be read on its own."
    rereads = blocks.rereads(BATCH_SIZE)
    if rereads < _MANY_REREADS:
        times = "at most once" if rereads == 1 else f"about {rereads:.1f} times"
        return True, f"Use shuffle=True: it decodes the data {times} in an epoch."
    return "blocks", (
        f'Use shuffle="blocks": shuffle=True would decode the data about {rereads:,.0f} times in '
        f"an epoch. It mixes {counted(BlockShuffle(dataset)._window or 0, 'block')} at a time; for "
        "data sorted by label, widen that with al.samplers.BlockShuffle(dataset, window=...)."
    )


def _lines(report: _Report) -> list[str]:
    lines = [f"{report.dataset}: {_output.extent(report.length)}", ""]
    if report.fields:
        rows = [_row(field, report.samples_read) for field in report.fields]
        lines += [*_output.table([("field", "dtype", "shape", ""), *rows]), *_basis(report), ""]
    return [
        *lines,
        f"Storage: {_blocks(report.blocks)}.",
        report.advice,
        "",
        f"dataset = {report.python}",
    ]


def _row(field: FieldSummary, samples_read: int | None) -> tuple[str, ...]:
    shape, notes = "", ["varies"] * field.varies
    if field.min_shape is not None and field.max_shape is not None:
        ends = zip(field.min_shape, field.max_shape, strict=True)
        axes = [str(low) if low == high else f"{low}..{high}" for low, high in ends]
        shape = f"({', '.join(axes)}{',' * (len(axes) == 1)})"
    if field.seen != samples_read:
        notes.append(f"in {field.seen} of the {samples_read} samples")
    return field.name or "(sample)", " or ".join(field.dtypes), shape, ", ".join(notes)


def _basis(report: _Report) -> list[str]:
    if report.samples_read is None or report.samples_read == report.length:
        return []
    return [f"Seen in {counted(report.samples_read, 'sample')} only; others may differ."]


def _blocks(storage: _Storage | None) -> str:
    if storage is None:
        return "not in blocks"
    low = f"{storage.min_samples:,} to " * (storage.min_samples < storage.max_samples)
    size = storage.decoded_bytes
    way = f"about {_output.in_units(size)} in all once decoded" if size else "read in place"
    blocks, high = counted(storage.count, "block"), counted(storage.max_samples, "sample")
    return f"{blocks} of {low}{high}, {way}"
