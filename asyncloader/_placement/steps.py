"""The last steps of any plan: into host slabs, and on to what the consumer is handed."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job, Step
from asyncloader._placement.batch_plan import BatchPlan, HostBatch
from asyncloader._placement.cuda.copy_stream import Copy
from asyncloader._placement.encoded_images import BadImages
from asyncloader._placement.placement import Placement, gpu_names
from asyncloader.collate import _stacking
from asyncloader.collate._pad import Pad
from asyncloader.datasets._readers import is_async, unsafe_of


class DeviceBatch:
    """A batch on a GPU, and what to do on the consumer's thread just before handing it over."""

    __slots__ = ("batch", "hand_overs")

    def __init__(self, batch: Any, hand_overs: list[Callable[[], None]]) -> None:
        self.batch = batch
        self.hand_overs = hand_overs


def receive(job: Job[Any]) -> Any:
    """Take the batch out of a finished job. Call it on the consumer's thread."""
    value, job.value = job.value, None
    if type(value) is not DeviceBatch:
        return value
    for hand_over in value.hand_overs:
        hand_over()
    return value.batch


def collate_steps(
    placement: Placement, collate_fn: Any, width: int, name_of: Callable[[Job[Any], int], str]
) -> list[Step]:
    """From a list of samples to a placed batch, for samples that come from no dataset.

    `width` applies to our own code and to a `collate_fn` that is thread-safe.
    """

    def assemble(job: Job[list[Any]]) -> HostBatch:
        columns = _stacking.stack if collate_fn is None else collate_fn._columns
        return placement.assemble(columns(job.value, lambda offset: name_of(job, offset)))

    def call(job: Job[list[Any]]) -> HostBatch:
        return placement.adopt(collate_fn(job.value))

    async def call_async(job: Job[list[Any]]) -> HostBatch:
        return placement.adopt(await collate_fn(job.value))

    if collate_fn is None or type(collate_fn) is Pad:
        step = Step("collate", assemble, "threads", width)
    elif is_async(collate_fn):
        step = Step("collate", call_async, "async", width)
    else:
        step = Step("collate", call, "threads", 1 if unsafe_of(collate_fn) else width)
    return [step, transfer_step(placement)]


def transfer_step(placement: Placement, *, brief: bool = False, together: int = 1) -> Step:
    """`brief` says that the steps before it are little work, and may share one thread with it.

    `together` is how many batches become ready at once.
    """

    def wrap(job: Job[HostBatch]) -> Any:
        return job.value.plan.finish(job.value)

    def copy(job: Job[HostBatch]) -> DeviceBatch:
        batch, arrays, hand_overs = job.value, dict[int, Any](), []
        pairs: list[Copy] = list(zip(batch.plan.slab_copies, batch.slabs, strict=True))
        if decodes := batch.plan.image_copies(batch):
            pairs += [(decode, None) for decode in decodes]
        for index, stream in placement.copy_streams.items():
            if own := [pair for pair in pairs if pair[0].device == index]:
                hand_overs.append(stream.transfer(own, arrays, together))
        if errors := {row: error for decode in decodes for row, error in decode.errors.items()}:
            del arrays, hand_overs  # or the traceback would keep their memory
            name, first = next((d.name(row), d.errors[row]) for d in decodes for row in d.errors)
            bad = BadImages(f"Cannot decode {name}: {first}.")
            bad.errors = errors
            raise bad from first.__cause__
        for decode in decodes:
            placement.count_decoded(decode.reasons[: batch.rows])
        for leaf, array in arrays.items():
            batch.leaves[leaf] = array
        return DeviceBatch(batch.plan.finish(batch), hand_overs)

    if placement.shardings and not placement.gpus:
        return Step("transfer", wrap, "copy", 2, label="JAX's devices")
    if not placement.gpus:
        return Step("transfer", wrap, "inline")
    if brief:
        return Step("transfer", copy, "threads", 1)
    # A thread wakes some time after its copy has ended. The others keep the bus busy meanwhile.
    bounded = placement.device_is_bounded
    gpus = gpu_names(placement.gpus)
    return Step("transfer", copy, "copy", 1 if bounded else 3, awaits_memory=bounded, label=gpus)


def bundle_transfer_step(
    placement: Placement, plan_for: Callable[[int], BatchPlan], size: int, context: RunContext
) -> Step:
    """Copy each batch of a bundle, given as its rows of each field, to memory of its own."""
    transfer = transfer_step(placement, brief=True, together=size)
    plan_for = functools.cache(plan_for)

    def copy_each(job: Job[list[Job[Any]]]) -> list[Job[Any]]:
        for count, batch in enumerate(job.value, 1):
            if context.wanted(batch):
                try:
                    batch.value = plan_for(batch.size).adopt(batch.value)
                    batch.value = transfer.run(batch)
                except Exception as error:
                    context.fail(batch, transfer, error)
                    return job.value[:count]
        return job.value

    return replace(transfer, run=copy_each)
