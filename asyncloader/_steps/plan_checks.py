"""Refusals and warnings that depend on how a loader has chosen to read its dataset."""

import os
from collections.abc import Sized

from asyncloader._steps.builder import StepBuilder
from asyncloader._util.exceptions import warn
from asyncloader.datasets import Dataset, _methods
from asyncloader.datasets._readers import is_instance
from asyncloader.errors import OptionError


def check_batch_size(builder: StepBuilder, batch_size: int | None) -> None:
    """Refuse a batch that the machine cannot hold, before its indices fill the memory."""
    sampler = builder.source.sampler
    if batch_size is None or not isinstance(sampler, Sized):
        return
    each = (40 if builder.takes_lists else 8) + builder.sample_bytes  # an index, and its row
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if batch_size * each > memory and len(sampler) * each > memory:
        raise OptionError(
            f"batch_size is {batch_size:,}, but the {memory / 2**30:,.0f} GiB of this machine "
            f"hold at most {memory // each:,} of these samples."
        )


def check_sharded_rows(builder: StepBuilder) -> None:
    """Refuse batch sizes that a JAX sharding cannot split, where they are known beforehand."""
    options, placement, source = builder.options, builder.placement, builder.source
    if not (placement.shardings and builder.keeps_rows and (size := options.batch_size)):
        return
    placement.check_rows(size, f"batch_size is {size}", "Choose a multiple of that.")
    if options.on_error and not options.on_error.replace:
        advice = "Pass on_error=al.Skip(replace=True)."
        placement.check_rows(size - 1, "Skip leaves batches short", advice)
    if isinstance(source.sampler, Sized):
        splitter = source.order.splitter
        first, stop = splitter.share(len(source.sampler) % splitter.per_step) or (0, 0)
        rows = stop - first
        placement.check_rows(rows, f"an epoch's last batch has {rows}", "Pass drop_last=True.")


def warn_of_unused_getitem(builder: StepBuilder) -> None:
    """In torch, `get_batch` is any helper's name, and `__getitem__` may add to its result."""
    readers = builder.readers
    if builder.takes_lists or readers.read_into or not readers.get_batch:
        return
    for dataset in readers.unsafe:
        if isinstance(dataset, Dataset) or not is_instance(dataset, "torch.utils.data", "Dataset"):
            continue
        if {"get_batch", "__getitem__"} <= _methods.readers(dataset).keys():
            warn(
                f"The loader will read {type(dataset).__name__} through its get_batch method "
                "and, unlike torch, never call its __getitem__. Rename get_batch if the two "
                "give different data. If they agree, add al.datasets.Dataset to its bases."
            )
