"""The statistics of torch's kind of loader, with advice in terms of its arguments."""

from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from asyncloader._engine.counters import Counters
from asyncloader._placement.placement import gpu_names
from asyncloader._stats.report import StageStats, Stats
from asyncloader._util.cores import own_cores

if TYPE_CHECKING:
    from asyncloader.torch._loader import DataLoader

_NEGLIGIBLE_WAIT = 0.1  # of the consumer's time. With less, the consumer is the bottleneck


def report(loader: "DataLoader[Any]", counters: Counters, gpus: list[int]) -> Stats:
    stages: dict[str, StageStats] = {
        name: StageStats(counters.items, counters.batches, c.busy, c.waited, 0, c.peak_depth)
        for name, c in counters.stages.items()
    }
    workers = loader.num_workers
    reading = f"fetch+collate ({workers} process{'es' * (workers > 1)})"
    if not workers:
        reading = "fetch+collate (caller)"
    last = gpu_names(gpus) or "pin_memory" * loader.pin_memory
    return Stats(
        MappingProxyType(stages),
        f"sampler | {reading}" + f" | transfer ({last})" * bool(last),
        workers * (loader.prefetch_factor or 0),
        counters.items,
        counters.batches,
        counters.consumer_busy,
        counters.consumer_waited,
        counters.worst_stall,
        *_verdict(loader, counters),
        skipped=(),
        kernel="torch",
    )


def _verdict(loader: "DataLoader[Any]", counters: Counters) -> tuple[str, str]:
    if not counters.batches:
        return "consumer", "no batch has been asked for yet"
    workers, cores = loader.num_workers, own_cores()
    seconds = counters.consumer_busy + counters.consumer_waited
    if counters.consumer_waited <= _NEGLIGIBLE_WAIT * seconds:
        return "consumer", "the loader keeps up, so no setting will help"
    busy: dict[str, float] = {name: stage.busy for name, stage in counters.stages.items()}
    reading = max("fetch", "collate", key=busy.__getitem__)
    each = (busy["fetch"] + busy["collate"]) / max(1, workers)
    starting = counters.first_wait > counters.consumer_waited / 2
    if workers and starting and not loader.persistent_workers:
        return "fetch", "most of the wait is at the start of an epoch: pass persistent_workers=True"
    if starting and counters.consumer_waited - counters.first_wait <= _NEGLIGIBLE_WAIT * seconds:
        return "consumer", "the loader keeps up once it has started, so no setting will help"
    if busy["sampler"] > max(each, busy["transfer"]):
        return "sampler", "drawing indices is slowest: move to al.DataLoader, which draws in bulk"
    if busy["transfer"] > each:
        return "transfer", "pinning and copying are slowest: send fewer bytes, by a smaller dtype"
    if not workers:
        if each < 200e-6 * counters.batches:
            return reading, "each batch is too little work for a worker: raise batch_size"
        return reading, f"it runs between your steps: pass num_workers={cores}"
    if each < (seconds - counters.first_wait) / 2:
        return reading, (
            "the workers are idle for half the time: raise batch_size, or prefetch_factor (now "
            f"{loader.prefetch_factor}) if some batches are much slower than others"
        )
    if workers < cores:
        return reading, f"raise num_workers (now {workers})"
    return reading, (
        f"if the workers wait, raise num_workers (now {workers}). If not, no core of {cores} is "
        "idle: do less for each sample, or move to al.DataLoader and the built-in datasets"
    )
