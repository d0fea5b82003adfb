"""Copies of what user code returned, since it may write its next batch into the same buffers."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from asyncloader._engine.job import Job, Step
from asyncloader._engine.plan import plan
from asyncloader._placement.batch_plan import empty
from asyncloader._util import dtypes, trees
from asyncloader._util.buffers import detached
from asyncloader._util.layout import Field
from asyncloader.memory import MemoryResource
from asyncloader.memory._lease import is_leased


def protected(first: Step, steps: Sequence[Step], scratch: MemoryResource) -> list[Step]:
    """`steps`, which follow `first`, with a copy after each one that reuses its buffers.

    The last step copies the batch into its slabs, which is enough for the steps fused with it.
    """
    safe = () if steps[-1].awaits_memory else plan([first, *steps], 1)[-1].steps
    return [step if step in safe else copying(step, scratch) for step in steps]


def copying(step: Step, scratch: MemoryResource) -> Step:
    """The same step. If it reuses its buffers, it copies its result before it can run again."""
    if not step.reuses_buffers:
        return step

    def run(job: Job[Any]) -> Any:
        return secure(step.run(job), scratch)

    async def run_async(job: Job[Any], *offset: int) -> Any:
        result = await step.run(job, *offset)
        job.value = secure(job.value if step.each else result, scratch)
        return job.value

    return replace(step, run=run_async if step.runs_on == "async" else run, reuses_buffers=False)


def secure(batch: Any, scratch: MemoryResource) -> Any:
    """The same batch, of the same types, in memory that is ours."""
    shells: list[Any] = []
    leaves, structure = trees.flatten(batch, open_list=dtypes.holds_arrays, shells=shells)
    return structure.build([_secure(leaf, scratch) for leaf in leaves], shells)


def is_plain_array(leaf: Any) -> bool:
    """Whether a NumPy array is nothing but its values, so that a slab can hold it."""
    return type(leaf) in (np.ndarray, np.memmap) and not leaf.dtype.hasobject


def is_plain_tensor(tensor: Any) -> bool:
    """Whether a tensor is nothing but its values on the host, so that a slab can hold it."""
    plain = type(tensor) is sys.modules["torch"].Tensor and not vars(tensor)
    return plain and not tensor.requires_grad and dtypes.is_host_tensor(tensor)


def _secure(leaf: Any, scratch: MemoryResource) -> Any:
    tensor = dtypes.is_tensor(leaf)
    if not (is_plain_tensor(leaf) if tensor else is_plain_array(leaf)):
        return detached(leaf)
    array = dtypes.from_tensor(leaf) if tensor else leaf
    if is_leased(array, scratch):
        return leaf
    if tensor and dtypes.is_channels_last(array):
        return dtypes.channels_first(_secure(leaf.movedim(1, -1), scratch))
    out = empty(scratch, Field(array.shape, array.dtype))
    np.copyto(out, array)
    return dtypes.to_tensor(out) if tensor else out
