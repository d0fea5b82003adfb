"""A loader's options: plain configuration, checked apart from anything that runs."""

import difflib
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from asyncloader._placement import specs
from asyncloader._steps import skip_policy
from asyncloader._steps.ray_executor import RayExecutor
from asyncloader._steps.skip_policy import Skip
from asyncloader._util import checks
from asyncloader.collate._pad import Pad
from asyncloader.errors import OptionError, OptionTypeError
from asyncloader.memory import MemoryResource
from asyncloader.samplers._shard import Shard

Function = Callable[[Any], Any]
Executor = Literal["thread", "process", "fork"] | RayExecutor | None

_TORCH_OPTIONS = {
    "pin_memory": 'pass device="cuda", which copies through pinned memory, '
    "or memory=al.memory.Pooled(al.memory.PinnedMemory()) for pinned host batches",
    "pin_memory_device": "pass device=",
    "worker_init_fn": "draw random numbers from al.rng(), and open files on first use",
    "generator": "pass seed=",
    "prefetch_factor": "pass prefetch=, which counts all batches in flight",
    "persistent_workers": "leave it out: workers always last until the loader closes",
    "multiprocessing_context": "pass executor=",
}


@dataclass(frozen=True)
class Options:
    """The arguments of `DataLoader`, with the choices that it made in place of None."""

    batch_size: int | None
    shuffle: bool | Literal["blocks"]
    seed: int
    drop_last: bool
    sampler: Any
    batch_sampler: Any
    shard: Shard | None
    transform: tuple[Function, ...]
    num_workers: int | None
    executor: Executor
    concurrency: int | None
    on_error: Skip | None
    collate_fn: Function | None
    batch_transform: tuple[Function, ...]
    dtype: Any
    device: Any
    backend: Any
    memory: MemoryResource | None
    device_memory: MemoryResource | None
    prefetch: int | None
    in_order: bool
    timeout: float | None
    background: bool

    @property
    def batched(self) -> bool:
        """Whether samples are collated."""
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def _own_collate(self) -> bool:
        """Whether the user's code makes the batch, from whatever it is given."""
        return self.collate_fn is not None and not isinstance(self.collate_fn, Pad)

    @property
    def mixed_precision(self) -> bool:
        """Whether `dtype` names different dtypes for different fields."""
        return len(set(specs.values(self.dtype))) > 1

    @property
    def pinned(self) -> bool:
        """Whether batches are assembled in host memory that a GPU can read."""
        memory = self.memory
        return memory is not None and memory.device_accessible and memory.device.type == "cpu"


def checked_options(given: Mapping[str, Any], unknown: Mapping[str, Any]) -> Options:
    """Check what can be checked without the dataset."""
    for name in unknown:
        if name in _TORCH_OPTIONS:
            raise OptionTypeError(f"DataLoader has no option {name}: {_TORCH_OPTIONS[name]}.")
        close = difflib.get_close_matches(name, [field.name for field in fields(Options)], 1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise OptionTypeError(f"DataLoader has no option {name!r}.{hint}")
    raw = Options(**given)
    options = replace(
        raw,
        batch_size=checks.optional_integer("batch_size", raw.batch_size, minimum=1),
        shuffle=_shuffle(raw.shuffle),
        seed=checks.seed(raw.seed),
        drop_last=checks.flag("drop_last", raw.drop_last),
        transform=_functions("transform", raw.transform),
        num_workers=checks.optional_integer("num_workers", raw.num_workers),
        concurrency=checks.optional_integer("concurrency", raw.concurrency, minimum=1),
        batch_transform=_functions("batch_transform", raw.batch_transform),
        prefetch=checks.optional_integer("prefetch", raw.prefetch, minimum=1),
        on_error=skip_policy.checked(raw.on_error),
        in_order=checks.flag("in_order", raw.in_order),
        timeout=_seconds(raw.timeout),
        background=checks.flag("background", raw.background),
    )
    if options.collate_fn is not None:
        checks.function("collate_fn", options.collate_fn)
    if options.shard is not None and not isinstance(options.shard, Shard):
        raise OptionTypeError(f"shard must be an al.Shard(rank, world_size), not {raw.shard!r}.")
    _check_executor(options.executor, options.num_workers)
    return _reconcile_sampling(options)


def _check_executor(executor: object, workers: int | None) -> None:
    if isinstance(executor, RayExecutor):
        if workers and executor.num_actors not in (None, workers):
            raise OptionError(
                f"num_workers is {workers}, but the executor has num_actors={executor.num_actors}. "
                "Leave out one of them."
            )
    elif executor not in (None, "thread", "process", "fork"):
        raise OptionError(
            'executor must be "thread", "process", "fork", an al.RayExecutor() or None, '
            f"not {executor!r}."
        )


def _reconcile_sampling(options: Options) -> Options:
    if options.batch_sampler is not None:
        clashes = {
            "batch_size": options.batch_size not in (1, None),
            "shuffle": options.shuffle,
            "sampler": options.sampler is not None,
            "drop_last": options.drop_last,
        }
        if named := [name for name, clash in clashes.items() if clash]:
            raise OptionError(f"batch_sampler decides the batches; leave out {', '.join(named)}.")
        return replace(options, batch_size=None)
    if options.sampler is not None and options.shuffle:
        raise OptionError("sampler decides the order; leave out shuffle.")
    if options.batch_size is None and options.drop_last:
        raise OptionError("batch_size=None makes no batches; leave out drop_last.")
    return options


def _shuffle(value: object) -> bool | Literal["blocks"]:
    if not isinstance(value, str):
        return value is not None and checks.flag("shuffle", value)
    if value != "blocks":
        raise OptionTypeError(f'shuffle must be True, False or "blocks", not {value!r}.')
    return "blocks"


def _seconds(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise OptionTypeError(f"timeout must be a number of seconds, not {value!r}.")
    seconds = float(value)
    if not seconds >= 0:
        raise OptionError(f"timeout must be 0 (no limit) or more seconds, not {value}.")
    return seconds if 0 < seconds < math.inf else None


def _functions(name: str, value: Any) -> tuple[Function, ...]:
    functions = () if value is None else value if isinstance(value, list | tuple) else (value,)
    for function in functions:
        checks.function(name, function)
    return tuple(functions)
