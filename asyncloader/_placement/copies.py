"""Copies of what user code returned, since it may write its next batch into the same buffers."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from asyncloader._engine.job import Job, Step
from asyncloader._engine.plan import plan
from asyncloader._placement.batch_plan import empty
from asyncloader._util import dtypes, trees
from asyncloader._util.layout import Field
from asyncloader.memory import MemoryResource
from asyncloader.memory._lease import is_leased


class BufferReusingStep(Step):
    """A step that leaves a batch in buffers which its next call may overwrite."""

    @staticmethod
    def of(step: Step) -> "BufferReusingStep":
        return BufferReusingStep(**_attributes(step))


def protected(first: Step, steps: Sequence[Step], scratch: MemoryResource) -> list[Step]:
    """`steps`, which follow `first`, with a copy after each lender that needs one.

    The last step stages the batch, so a lender that runs back to back with it needs none.
    """
    last = plan([first, *steps], 1)[-1]
    safe = () if steps[-1].awaits_memory else last.steps
    return [
        copying(step, scratch) if isinstance(step, BufferReusingStep) and step not in safe else step
        for step in steps
    ]


def copying(step: Step, scratch: MemoryResource) -> Step:
    """The same step, which copies its result before anything else can run in its place."""

    def run(job: Job) -> None:
        step.run(job)
        job.value = secure(job.value, scratch)

    async def run_async(job: Job, *offset: int) -> None:
        await step.run(job, *offset)
        job.value = secure(job.value, scratch)

    return Step(**{**_attributes(step), "run": run_async if step.runs_on == "async" else run})


def _attributes(step: Step) -> dict[str, Any]:
    return {field.name: getattr(step, field.name) for field in fields(step)}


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
    plain = type(tensor).__name__ == "Tensor" and not tensor.requires_grad
    return plain and dtypes.is_host_tensor(tensor)


def detached(leaf: Any) -> Any:
    """A shallow copy of a list, or of a host array that no slab can hold. The rest as it is."""
    if type(leaf) is list or isinstance(leaf, np.ndarray):
        return leaf.copy()
    if dtypes.is_tensor(leaf) and not leaf.requires_grad and dtypes.is_host_tensor(leaf):
        return leaf.clone()
    return leaf


def _secure(leaf: Any, scratch: MemoryResource) -> Any:
    tensor = dtypes.is_tensor(leaf)
    if not (is_plain_tensor(leaf) if tensor else is_plain_array(leaf)):
        return detached(leaf)
    array = dtypes.from_tensor(leaf) if tensor else leaf
    if is_leased(array, scratch):
        return leaf
    out = empty(scratch, Field(array.shape, array.dtype))
    np.copyto(out, array)
    return dtypes.to_tensor(out) if tensor else out
