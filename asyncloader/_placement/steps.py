"""The transfer stage: from host slabs to what the consumer is handed."""

from collections.abc import Callable
from typing import Any

from asyncloader._engine.job import Job, Step
from asyncloader._placement.placement import Placement
from asyncloader._placement.route import Staged


class Delivery:
    """A batch on a GPU, and what to do on the consumer's thread just before handing it over."""

    __slots__ = ("batch", "hand_overs")

    def __init__(self, batch: Any, hand_overs: list[Callable[[], None]]) -> None:
        self.batch = batch
        self.hand_overs = hand_overs


def receive(job: Job) -> Any:
    """Take the batch out of a finished job. Call it on the consumer's thread."""
    value, job.value = job.value, None
    if type(value) is not Delivery:
        return value
    for hand_over in value.hand_overs:
        hand_over()
    return value.batch


def transfer_step(placement: Placement) -> Step:
    def wrap(job: Job) -> None:
        job.value = job.value.route.finish(job.value)

    def ship(job: Job) -> None:
        staged: Staged = job.value
        arrays: dict[int, Any] = {}
        hand_overs = []
        for index, courier in placement.couriers.items():
            pairs = zip(staged.route.parcels, staged.slabs, strict=True)
            if loads := [(parcel, slab) for parcel, slab in pairs if parcel.device == index]:
                hand_overs.append(courier.ship(loads, arrays))
        for leaf, array in arrays.items():
            staged.leaves[leaf] = array
        job.value = Delivery(staged.route.finish(staged), hand_overs)

    if not placement.gpus:
        return Step("transfer", wrap, "inline")
    # With two threads the next copy is queued while one waits, so the bus never idles.
    bounded = placement.device_is_bounded
    where = ", ".join(f"cuda:{index}" for index in placement.gpus)
    return Step("transfer", ship, "copy", 1 if bounded else 2, awaits_memory=bounded, where=where)
