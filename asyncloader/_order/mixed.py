"""The order of a `Mix`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncloader._order.blocks import BlockOrder
from asyncloader._order.computed import IndexOrder
from asyncloader._util.dtypes import Array
from asyncloader.samplers._mixed import Mixed
from asyncloader.samplers._shard import ShardSplitter


def mixed_order(sampler: Mixed, splitter: ShardSplitter, seed: int) -> IndexOrder:
    kind = _MixedBlockOrder if sampler._blocked else _MixedOrder
    return kind(sampler, splitter, seed, lambda: sampler._size, follows_dataset=False)


class _MixedOrder(IndexOrder):
    sampler: Mixed

    def identity_until(
        self, identity: Mapping[str, Any], epoch: int, position: int
    ) -> Mapping[str, Any]:
        return self.sampler._identity_until(identity, epoch, position)

    def weight_changes(self, epoch: int) -> Sequence[int]:
        return self.sampler._weight_changes(epoch)


class _MixedBlockOrder(_MixedOrder, BlockOrder):
    """Each rank mixes blocks of its own."""

    sampler: Mixed  # type: ignore[assignment]
    keeps_parts = True

    def identity(self) -> dict[str, Any]:
        # Passes over a source span epochs, so even an epoch's start depends on the world size.
        return {**super().identity(), "world_size": self.splitter.shard.world_size}

    def part(self, epoch: int, rank: int, ranks: int) -> Callable[[int, int], Array]:
        return self.sampler._of_rank(self.seed, epoch, rank, ranks)
