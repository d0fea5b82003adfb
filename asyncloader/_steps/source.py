"""A dataset and the sampling options as an order and a way to read. Only this knows the kinds."""

import os
import threading
import weakref
from collections.abc import AsyncIterable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from asyncloader._order.base import Order
from asyncloader._order.blocks import BlockOrder
from asyncloader._order.chunks import ChunkOrder
from asyncloader._order.computed import IndexOrder
from asyncloader._order.computed_batches import BatchOrder
from asyncloader._order.mixed import mixed_order
from asyncloader._order.partitions import PartitionOrder
from asyncloader._order.stream import StreamOrder
from asyncloader._order.user_sampler import Accepts, SamplerOrder
from asyncloader._steps.options import Options
from asyncloader._steps.rank_checks import check_ranks
from asyncloader._util import forks
from asyncloader._util.exceptions import warn
from asyncloader._util.skipping import skipping_if
from asyncloader.datasets._blocks._cache import Blocks
from asyncloader.datasets._chunks import ChunkDataset
from asyncloader.datasets._readers import (
    Readers,
    is_indexed,
    is_instance,
    mixture_of,
    readers_of,
    unsafe_of,
)
from asyncloader.datasets._streams.base import PartitionedStream, partitioned
from asyncloader.errors import OptionError, OptionTypeError
from asyncloader.samplers import BlockShuffle, Random, Sequential
from asyncloader.samplers._base import BatchSampler, IndexSampler, Sampler
from asyncloader.samplers._mixed import Mixed
from asyncloader.samplers._shard import Shard, ShardSplitter

_MANY_REREADS = 4

# By the id of a user's object, so that two loaders over one dataset also take turns.
_locks: "weakref.WeakValueDictionary[int, threading.Lock]" = weakref.WeakValueDictionary()
_locks_lock = forks.lock()


@dataclass(frozen=True)
class Source:
    dataset: Any
    order: Order
    readers: Readers | None  # None for a stream
    sampler: Any  # as `DataLoader.sampler` shows it
    is_torch: bool

    def length(self) -> int | None:
        return None if self.readers is None else len(self.dataset)

    def locks(self) -> list[threading.Lock]:
        """One for each object that only one thread may call, in an order that cannot deadlock."""
        return [_lock(user) for user in sorted(self.readers.unsafe if self.readers else (), key=id)]


def _lock(user: object) -> threading.Lock:
    with _locks_lock:
        return _locks.setdefault(id(user), forks.lock())


def open_source(dataset: Any, options: Options) -> Source:
    is_torch = is_instance(dataset, "torch.utils.data", "Dataset")
    check_ranks(dataset, options)
    per_rank = 1 if options.batch_sampler is not None else options.batch_size or 1
    splitter = ShardSplitter(options.shard or Shard(0, 1), per_rank, options.drop_last)
    if (stream := partitioned(dataset)) is not None:
        return Source(dataset, _partition_order(stream, splitter, options), None, None, False)
    if isinstance(dataset, ChunkDataset):
        return Source(dataset, _chunk_order(dataset, splitter, options), None, None, is_torch)
    if is_instance(dataset, "torch.utils.data", "IterableDataset") or _is_stream(dataset):
        return Source(dataset, _stream_order(dataset, splitter, options), None, None, is_torch)
    with skipping_if(options.on_error is not None):
        readers = readers_of(dataset)
    _check_shuffle(readers.blocks, options)
    own_keys = readers.takes_keys(dataset)
    accepts = Accepts(own_keys, own_keys and is_torch, empty_batches=options._own_collate)
    order, sampler = _indexed_order(dataset, readers.blocks, splitter, options, accepts)
    return Source(dataset, order, readers, sampler, is_torch)


def _is_stream(dataset: Any) -> bool:
    if isinstance(dataset, str | os.PathLike) or is_indexed(dataset):
        return False
    if isinstance(dataset, Set):
        raise OptionTypeError("A set has no fixed order. Pass sorted(dataset) or list(dataset).")
    if isinstance(dataset, Iterable | AsyncIterable):
        return True
    hint = " Call it, and pass the result." if callable(dataset) else ""
    if hasattr(dataset, "read_chunk"):
        hint = " Wrap a chunk reader in al.datasets.ChunkDataset."
    raise OptionTypeError(
        f"{type(dataset).__name__} is not a dataset: it needs __len__ with __getitem__ or "
        f"get_batch, or else __iter__ or __aiter__.{hint}"
    )


def _stream_order(stream: Any, splitter: ShardSplitter, options: Options) -> Order:
    for name in ("shuffle", "sampler", "batch_sampler"):
        if getattr(options, name) is not None and getattr(options, name) is not False:
            raise OptionError(
                f"{name} needs a dataset with __len__ and __getitem__, but "
                f"{type(stream).__name__} is a stream, which has only its own order."
            )
    # Hugging Face's streams have both, and their __aiter__ is not meant for consumers.
    is_async = not isinstance(stream, Iterable)
    order = StreamOrder(stream, splitter, options.seed, is_async=is_async)
    if unsafe_of(order.source):
        order.source_lock = _lock(order.source)
    return order


def _partition_order(stream: PartitionedStream, splitter: ShardSplitter, options: Options) -> Order:
    if options.sampler is not None or options.batch_sampler is not None:
        raise OptionError(
            "A stream's rows have no indices for a sampler to choose. Pass shuffle=True, or read "
            "the files with al.datasets.JSONLDataset, which indexes them."
        )
    return PartitionOrder(stream, splitter, options.seed, shuffle=bool(options.shuffle))


def _chunk_order(dataset: ChunkDataset, splitter: ShardSplitter, options: Options) -> Order:
    if options.sampler is not None or options.batch_sampler is not None:
        raise OptionError(
            "A ChunkDataset's samples have no indices for a sampler to choose. Pass shuffle=True, "
            "or order the chunks in the reader."
        )
    shuffle, preload = bool(options.shuffle), options.num_workers != 0
    order = ChunkOrder(dataset, splitter, options.seed, shuffle=shuffle, preload=preload)
    if unsafe_of(dataset.reader) and dataset.preloaders == 1:
        order.read_lock = _lock(dataset.reader)
    return order


def _check_shuffle(blocks: Blocks | None, options: Options) -> None:
    if blocks is None and options.shuffle == "blocks":
        warn(
            'shuffle="blocks" is a full shuffle here, because the dataset does not say that it is '
            "stored in blocks. Pass shuffle=True if it is not. If it wraps a dataset that is, wrap "
            "that with its map method instead, or derive it from al.datasets.BlockDataset."
        )
    if blocks is None or options.shuffle is not True:
        return
    if (rereads := blocks.rereads(options.batch_size or 1)) >= _MANY_REREADS:
        warn(
            f"shuffle=True will decode this dataset about {rereads:,.0f} times in each epoch, "
            "because it is stored in blocks and does not fit in the cache. "
            'Pass shuffle="blocks" to decode it once.'
        )


def _indexed_order(
    dataset: Any, blocks: Blocks | None, splitter: ShardSplitter, options: Options, accepts: Accepts
) -> tuple[Order, Any]:
    length, seed = dataset.__len__, options.seed
    batches = options.batch_sampler is not None
    sampler = options.batch_sampler if batches else options.sampler
    name = "batch_sampler" if batches else "sampler"
    if mixture := mixture_of(dataset):
        if sampler is not None:
            raise OptionError(
                f"A Mix draws its own order, so it takes no {name}. Pass shuffle=True, or use the "
                f"{name} on al.datasets.Concat(mix.datasets)."
            )
        mixed = Mixed(mixture, len(dataset), options.shuffle)
        return mixed_order(mixed, splitter, seed), mixed
    if options.shuffle == "blocks" and blocks is not None:
        sampler = BlockShuffle(dataset)
    if sampler is None:
        made = Random(len(dataset)) if options.shuffle else Sequential(len(dataset))
        return IndexOrder(made, splitter, seed, length, follows_dataset=True), made
    if not isinstance(sampler, Iterable) or isinstance(sampler, str | Mapping | Set):
        raise OptionTypeError(f"{name} must be an iterable with a fixed order, not {sampler!r}.")
    if isinstance(sampler, BatchSampler if not batches else IndexSampler):
        other = "sampler" if batches else "batch_sampler"
        raise OptionError(f"{type(sampler).__name__} goes in {other}=, not in {name}=.")
    if isinstance(sampler, Sampler) and type(sampler).__iter__ is Sampler.__iter__:
        if isinstance(sampler, BatchSampler):
            return BatchOrder(sampler, splitter, seed, length), sampler
        if isinstance(sampler, BlockShuffle) and sampler._window is not None:
            if blocks is not None:  # the sampler may have been made from another copy
                blocks.reserve(2 * sampler._window)
            return BlockOrder(sampler, splitter, seed, length, follows_dataset=False), sampler
        if isinstance(sampler, IndexSampler):
            return IndexOrder(sampler, splitter, seed, length, follows_dataset=False), sampler
    keys = options.batch_size is None and not batches
    order = SamplerOrder(sampler, splitter, length, batches=batches, keys=keys, accepts=accepts)
    return order, sampler
