"""Refusals and warnings that depend on how a loader has chosen to read its dataset."""

import os
import sys
from collections.abc import Sized

from asyncloader._steps.builder import StepBuilder
from asyncloader._util.exceptions import warn
from asyncloader.datasets import Dataset, _methods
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


def warn_of_unused_getitem(builder: StepBuilder) -> None:
    """In torch, `get_batch` is any helper's name, and `__getitem__` may add to its result."""
    readers, data = builder.readers, sys.modules.get("torch.utils.data")
    if data is None or builder.takes_lists or readers.read_into or not readers.get_batch:
        return
    for dataset in readers.unsafe:
        for_torch = isinstance(dataset, data.Dataset) and not isinstance(dataset, Dataset)
        if for_torch and {"get_batch", "__getitem__"} <= _methods.readers(dataset).keys():
            warn(
                f"The loader will read {type(dataset).__name__} through its get_batch method "
                "and, unlike torch, never call its __getitem__. Rename get_batch if the two "
                "give different data. If they agree, add al.datasets.Dataset to its bases."
            )
