"""The last steps of any plan: into host slabs, and on to what the consumer is handed."""

from collections.abc import Callable
from typing import Any

from asyncloader._engine.job import Job, Step
from asyncloader._placement.batch_plan import HostBatch
from asyncloader._placement.placement import Placement
from asyncloader.collate import _stacking
from asyncloader.collate._pad import Pad
from asyncloader.datasets._readers import is_async, unsafe_of


class DeviceBatch:
    """A batch on a GPU, and what to do on the consumer's thread just before handing it over."""

    __slots__ = ("batch", "hand_overs")

    def __init__(self, batch: Any, hand_overs: list[Callable[[], None]]) -> None:
        self.batch = batch
        self.hand_overs = hand_overs


def receive(job: Job) -> Any:
    """Take the batch out of a finished job. Call it on the consumer's thread."""
    value, job.value = job.value, None
    if type(value) is not DeviceBatch:
        return value
    for hand_over in value.hand_overs:
        hand_over()
    return value.batch


def collate_steps(
    placement: Placement, collate_fn: Any, width: int, name_of: Callable[[Job, int], str]
) -> list[Step]:
    """From a list of samples to a placed batch, for samples that come from no dataset.

    `width` applies to our own code and to a `collate_fn` that is thread-safe.
    """

    def assemble(job: Job) -> None:
        columns = _stacking.stack if collate_fn is None else collate_fn._columns
        job.value = placement.assemble(columns(job.value, lambda offset: name_of(job, offset)))

    def call(job: Job) -> None:
        job.value = placement.adopt(collate_fn(job.value))

    async def call_async(job: Job) -> None:
        job.value = placement.adopt(await collate_fn(job.value))

    if collate_fn is None or type(collate_fn) is Pad:
        step = Step("collate", assemble, "threads", width)
    elif is_async(collate_fn):
        step = Step("collate", call_async, "async", width)
    else:
        step = Step("collate", call, "threads", 1 if unsafe_of(collate_fn) else width)
    return [step, transfer_step(placement)]


def transfer_step(placement: Placement) -> Step:
    def wrap(job: Job) -> None:
        job.value = job.value.plan.finish(job.value)

    def ship(job: Job) -> None:
        staged: HostBatch = job.value
        arrays: dict[int, Any] = {}
        hand_overs = []
        for index, copy_stream in placement.copy_streams.items():
            pairs = zip(staged.plan.slab_copies, staged.slabs, strict=True)
            if loads := [
                (slab_copy, slab) for slab_copy, slab in pairs if slab_copy.device == index
            ]:
                hand_overs.append(copy_stream.transfer(loads, arrays))
        for leaf, array in arrays.items():
            staged.leaves[leaf] = array
        job.value = DeviceBatch(staged.plan.finish(staged), hand_overs)

    if not placement.gpus:
        return Step("transfer", wrap, "inline")
    # A thread wakes some time after its copy has ended. The others keep the bus busy meanwhile.
    bounded = placement.device_is_bounded
    where = ", ".join(f"cuda:{index}" for index in placement.gpus)
    return Step("transfer", ship, "copy", 1 if bounded else 3, awaits_memory=bounded, where=where)
