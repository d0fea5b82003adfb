"""What resuming must know about the streams and samplers of other libraries."""

import threading
import weakref
from typing import Any

from asyncloader.datasets._readers import is_instance
from asyncloader.samplers._shard import Shard

# The epoch that a loader last gave to, or found in, each of torch's distributed samplers.
_epochs = weakref.WeakKeyDictionary[Any, int]()
_epochs_lock = threading.RLock()  # a signal handler may ask for a state while it is held


def _is_distributed(sampler: Any) -> bool:
    return is_instance(sampler, "torch.utils.data", "DistributedSampler")


def _is_hugging_face(source: Any) -> bool:
    return is_instance(source, "datasets.iterable_dataset", "IterableDataset")


def _unbatched(sampler: Any) -> Any:
    return sampler.sampler if is_instance(sampler, "torch.utils.data", "BatchSampler") else sampler


def set_epoch(source: Any, epoch: int) -> None:
    # torch's BatchSampler does not pass set_epoch on to the sampler inside it.
    for holder in (source, getattr(source, "sampler", source)):
        if _is_distributed(holder):
            with _epochs_lock:
                holder.set_epoch(epoch)
                _epochs[holder] = holder.epoch
            return
        if hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)
            return


def epoch_chosen(source: Any) -> int | None:
    """The epoch that the user set on torch's DistributedSampler since the last call, if any."""
    if not _is_distributed(sampler := _unbatched(source)):
        return None
    with _epochs_lock:
        known, epoch = _epochs.get(sampler, 0), int(sampler.epoch)
        _epochs[sampler] = epoch
    return None if epoch == known else epoch


def has_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def starts_from_epoch(source: Any) -> bool:
    """Whether `set_epoch` alone decides a new pass, so that an earlier state can only harm it."""
    return _is_hugging_face(source) or is_instance(
        _unbatched(source), "torchdata.stateful_dataloader.sampler", "StatefulDistributedSampler"
    )


def forget_loaded_state(source: Any) -> None:
    """Stop a Hugging Face stream from starting every later pass at the loaded state."""
    if _is_hugging_face(source):
        source.load_state_dict({})


def iterator_has_state(source: Any, iterator: Any) -> bool:
    """Whether the iterator has a state of its own, as torchdata's protocol allows."""
    if iterator is source or not has_state(iterator):
        return False
    # Around a stateless sampler, this one only counts, and would not notice a changed order.
    only_counts = is_instance(source, "torchdata.stateful_dataloader.sampler", "BatchSampler")
    return not only_counts or len(iterator.state_dict()) > 1


def replica(sampler: Any, *, batches: bool) -> dict[str, int]:
    """The rank and size of a torch DistributedSampler, whose ranks move in step. Or else {}."""
    inner = _unbatched(sampler)
    if batches == (inner is sampler) or not _is_distributed(inner):
        return {}
    return {"rank": int(inner.rank), "num_replicas": int(inner.num_replicas)}


def stream_replica(stream: Any) -> list[int] | None:
    """The rank and size given to Hugging Face's `split_dataset_by_node`, if there are several."""
    split = getattr(stream, "_distributed", None) if _is_hugging_face(stream) else None
    return [int(split.rank), int(split.world_size)] if split and split.world_size > 1 else None


def shards_itself(stream: Any, shard: Shard) -> bool:
    """Hugging Face shards by whole files, which may leave a rank with fewer steps, or none."""
    if not _is_hugging_face(stream):
        return callable(getattr(stream, "shard", None))
    each, extra = divmod(stream.num_shards, shard.world_size)
    return bool(each) and (not extra or shard.uneven == "exact")
