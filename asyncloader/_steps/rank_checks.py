"""Refusals and warnings for options that do not suit a job of several ranks."""

from typing import Any

from asyncloader._steps.options import Options
from asyncloader._util.accelerators import has_accelerate_ranks
from asyncloader._util.exceptions import warn
from asyncloader.datasets._streams.base import partitioned
from asyncloader.errors import OptionError
from asyncloader.samplers._base import Sampler
from asyncloader.samplers._shard import launched_ranks


def check_ranks(dataset: Any, options: Options) -> None:
    samplers = (options.sampler, options.batch_sampler)
    # torch's DistributedSampler, also inside a BatchSampler; Hugging Face's split_dataset_by_node.
    split = getattr(dataset, "__dict__", {}).get("_distributed")
    sharded = [
        thing
        for thing in (*samplers, getattr(options.batch_sampler, "sampler", None), split)
        if hasattr(thing, "rank")
        and any(getattr(thing, name, 1) != 1 for name in ("num_replicas", "world_size"))
    ]
    shard, skip = options.shard, options.on_error
    if shard is not None and shard.world_size > 1 and sharded:
        raise OptionError(
            f"{type(sharded[0]).__name__} already gives each rank its part, and shard= would split "
            "that again, leaving most samples unseen. Use one of the two."
        )
    in_step = shard is not None and shard.world_size > 1 and shard.uneven != "exact"
    # A stream of partitions fills a bad row's place with the next, so only a transform leaves gaps.
    gaps = partitioned(dataset) is None or options.transform
    if skip and not skip.replace and gaps and (in_step or sharded):
        raise OptionError(
            "A rank that skips a whole batch takes fewer steps than the others, which then hang. "
            'Pass al.Skip(replace=True), or for evaluation al.Shard(..., uneven="exact").'
        )
    if has_accelerate_ranks():
        return  # `prepare` may yet shard the loader, and its first loop warns if nothing did
    ours = [sampler is None or isinstance(sampler, Sampler) for sampler in samplers]
    if shard is None and all(ours) and not sharded and (ranks := launched_ranks()) > 1:
        warn(
            f"This job has {ranks} ranks, and each will get the same data: nothing else shards an "
            "asyncloader. Pass shard=al.Shard.from_env(), or al.Shard(0, 1) if that is intended."
        )
