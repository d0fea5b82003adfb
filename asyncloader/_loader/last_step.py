"""How the ranks shared an epoch's short last step, for those who gather their results."""

from typing import NamedTuple

from asyncloader._loader.core import LoaderCore
from asyncloader._order.blocks import BlockOrder
from asyncloader._order.iterable import BufferedIterator
from asyncloader._order.partitions import PartitionOrder


class LastStep(NamedTuple):
    shares: list[int]  # each rank's samples without padding, or batches without a batch_size
    padding_is_last: bool  # when the ranks' batches are joined in order


def last_step(core: LoaderCore) -> LastStep | None:
    """Of a loop that ran to the end. None if that step was whole, or the ranks' steps differ."""
    splitter, shard = core.order.splitter, core.options.shard
    ranks, uneven = splitter.shard.world_size, splitter.shard.uneven
    shards_itself = shard is not None and shard.world_size != ranks
    if splitter.drop_last or shards_itself or (ranks > 1 and uneven == "exact"):
        return None
    left = _units(core) % splitter.per_step
    if uneven == "drop":
        left -= left % ranks
    if not left:
        return None
    each, padding = -(-left // ranks), -left % ranks
    in_turn = isinstance(core.order, BlockOrder | PartitionOrder)
    if in_turn:
        shares = [len(range(rank, left, ranks)) for rank in range(ranks)]
    else:
        shares = [len(range(left)[rank * each : (rank + 1) * each]) for rank in range(ranks)]
    if not core.options.in_order:
        return LastStep(shares, False) if padding else None
    return LastStep(shares, not in_turn or padding <= 1 or each == 1)


def _units(core: LoaderCore) -> int:
    """The samples or batches that the loop dealt to all ranks."""
    assert core.current is not None
    _, order, start = core.current
    if (batches := core.options.batch_sampler) is not None:
        return len(batches) if hasattr(batches, "__len__") else 0
    end = order.position if isinstance(order, BufferedIterator) else len(core.source.sampler)
    return end - start.position
