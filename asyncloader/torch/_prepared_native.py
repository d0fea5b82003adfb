"""`al.DataLoader` under Accelerate."""

from typing import Any, NoReturn, Self

import torch.utils.data
from accelerate.data_loader import prepare_data_loader
from accelerate.state import GradientState
from accelerate.utils import find_batch_size, gather_object, send_to_device, synchronize_rng_states

from asyncloader._engine.iterator import BatchIterator
from asyncloader._loader.last_step import LastStep, last_step
from asyncloader._loader.loader import DataLoader, known_length
from asyncloader._steps.options import Options
from asyncloader._util.exceptions import warn
from asyncloader.errors import OptionError, UsageError
from asyncloader.samplers._shard import Shard


def prepared(accelerator: Any, loader: DataLoader) -> "PreparedLoader":
    for known in accelerator._dataloaders:
        if isinstance(known, PreparedLoader) and known.base_dataloader is loader:
            return known
    given, (rank, ranks) = loader._given, _data_parallel_rank(accelerator)
    _check_order(accelerator, given, ranks)
    loader._prepare(
        shard=_shard(accelerator, given.shard, rank, ranks),
        batch_size=_batch_size(accelerator, given, ranks),
        backend=given.backend or "torch",
    )
    accelerator._dataloaders.append(result := PreparedLoader(accelerator, loader))
    return result


def _data_parallel_rank(accelerator: Any) -> tuple[int, int]:
    """Ask Accelerate, which gives the ranks of one tensor-parallel group the same batches."""
    probe = torch.utils.data.DataLoader[int]([0])  # type: ignore[arg-type]
    mesh = accelerator._prepare_device_mesh()
    share = prepare_data_loader(probe, torch_device_mesh=mesh).batch_sampler
    return getattr(share, "process_index", 0), getattr(share, "num_processes", 1)


def _check_order(accelerator: Any, given: Options, ranks: int) -> None:
    if accelerator.dispatch_batches:
        raise OptionError(
            "An al.DataLoader cannot follow dispatch_batches=True, because each rank reads its own "
            "share. Leave that option out, or use asyncloader.torch.DataLoader."
        )
    seed = accelerator.dataloader_config.data_seed
    ordered = not given.shuffle and given.sampler is None and given.batch_sampler is None
    if seed not in (None, given.seed) and not ordered:
        raise OptionError(
            f"data_seed is {seed}, but the loader's seed is {given.seed}. Pass seed={seed} to it."
        )
    sampler = getattr(given.batch_sampler, "sampler", given.sampler)
    if accelerator.use_seedable_sampler and isinstance(sampler, torch.utils.data.RandomSampler):
        raise OptionError(
            "use_seedable_sampler=True cannot replace the RandomSampler of an al.DataLoader. "
            "Pass shuffle=True, whose order follows from the seed and the epoch."
        )
    if ranks > 1 and getattr(sampler, "generator", False) is None:
        raise OptionError(
            f"{type(sampler).__name__} has no generator, so each rank would take its share of "
            "another order. Give it one with the same seed on all ranks, or use al.samplers."
        )


def _shard(accelerator: Any, given: Shard | None, rank: int, ranks: int) -> Shard | None:
    even = accelerator.even_batches
    if given is None:
        return Shard(rank, ranks, "pad" if even else "exact") if ranks > 1 else None
    if (given.rank, given.world_size) != (rank, ranks):
        raise OptionError(
            f"The loader's shard is rank {given.rank} of {given.world_size}, but the accelerator "
            f"makes this rank {rank} of {ranks}. Leave out shard, and prepare sets it."
        )
    if ranks > 1 and given.uneven == ("exact" if even else "pad"):
        raise OptionError(
            f"The loader's shard has uneven={given.uneven!r}, but the accelerator has "
            f"even_batches={even}. Leave out shard, and prepare sets it."
        )
    return given


def _batch_size(accelerator: Any, given: Options, ranks: int) -> int | None:
    if not accelerator.split_batches or ranks == 1:
        return given.batch_size
    if given.shard is not None:
        raise OptionError(
            "With split_batches=True, batch_size is that of all ranks together, but with a shard "
            "it is that of one. Leave out shard, and prepare sets it."
        )
    if given.batch_size is None or given.batch_size % ranks:
        raise OptionError(
            f"split_batches=True needs a batch_size that {ranks} ranks can share equally, "
            f"not {given.batch_size}."
        )
    return given.batch_size // ranks


class PreparedLoader:
    """Tells Accelerate where each loop is. Other attributes are the loader's."""

    _on_our_engine = True

    def __init__(self, accelerator: Any, loader: DataLoader) -> None:
        self.base_dataloader = loader
        self.end_of_dataloader = False
        self._last_step: LastStep | None = None
        self._rows = 1  # of the last batch, if there is no batch_size
        self._rows_of_ranks: list[int] | None = None
        self._loops = 0  # that have begun
        placed = accelerator.device_placement and loader._given.device is None
        self._device = accelerator.device if placed else None
        self._non_blocking = accelerator.non_blocking
        self._rng_types = [kind for kind in accelerator.rng_types if kind != "generator"]

    def __getattr__(self, name: str) -> Any:
        if name == "base_dataloader":  # as in a copy that is not filled in yet
            raise AttributeError(name)
        return getattr(self.base_dataloader, name)

    def __iter__(self) -> "_Loop":
        return _Loop(self, iter(self.base_dataloader))

    __aiter__ = __iter__

    def epoch(self, num_batches: int | None = None) -> "_Loop":
        batches = self.base_dataloader.epoch(num_batches)
        whole = num_batches in (None, known_length(self.base_dataloader))
        return _Loop(self, batches, numbered=True, whole=whole)

    def __len__(self) -> int:
        return len(self.base_dataloader)

    def __bool__(self) -> bool:
        return bool(self.base_dataloader)

    def __repr__(self) -> str:
        return f"Prepared{self.base_dataloader!r}"

    @property
    def iteration(self) -> int:
        """The epoch, under the name that Accelerate's loaders give it."""
        return self.base_dataloader.position[0]

    @property
    def total_batch_size(self) -> int | None:
        options = self.base_dataloader.options
        ranks = options.shard.world_size if options.shard else 1
        return options.batch_size and options.batch_size * ranks

    @property
    def total_dataset_length(self) -> int:
        return len(self.base_dataloader.dataset)

    @property
    def multiprocessing_context(self) -> NoReturn:
        """Only `skip_first_batches` asks for this, to make a torch loader in our place."""
        raise UsageError(
            "skip_first_batches cannot rebuild an al.DataLoader. After load_state it is already in "
            "its place. Otherwise call loader.seek(epoch, batch)."
        )

    @property
    def remainder(self) -> int:
        """How many rows `gather_for_metrics` keeps of the last batches, or -1 for all."""
        if (step := self._last_step) is None:
            return -1
        if not step.padding_is_last:
            warn(
                "gather_for_metrics can drop padding only at the end, so it counts a few samples "
                'twice with shuffle="blocks" or in_order=False. Evaluate without them.'
            )
            return -1
        if self.base_dataloader.batch_size is not None:
            return sum(step.shares)
        if self._rows_of_ranks is None:  # every rank is here, within gather_for_metrics
            self._rows_of_ranks = gather_object([self._rows])
        return sum(
            rows * real for rows, real in zip(self._rows_of_ranks, step.shares, strict=False)
        )

    def _mean_of_last_step(self, accelerator: Any, mean: Any) -> Any:
        """Each rank's mean over its batch, as the mean of all if this is a short last step."""
        step, shard = self._last_step, self.base_dataloader.options.shard
        if step is None or shard is None:
            return mean
        weight = step.shares[shard.rank] / sum(step.shares) * shard.world_size
        return accelerator.reduce(mean * weight, "mean")


class _Loop:
    """One loop, whose loader is the active one from its first batch until it ends or is dropped."""

    def __init__(
        self,
        owner: PreparedLoader,
        batches: BatchIterator,
        *,
        numbered: bool = False,
        whole: bool = True,
    ) -> None:
        self._owner, self._batches = owner, batches
        self._numbered, self._whole = numbered, whole
        self._number: int | None = None

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> Any:
        self._begin()
        try:
            return self._deliver(next(self._batches))
        except BaseException as error:
            self._leave(at_end=isinstance(error, StopIteration))
            raise

    async def __anext__(self) -> Any:
        self._begin()
        try:
            return self._deliver(await anext(self._batches))
        except BaseException as error:
            self._leave(at_end=isinstance(error, StopAsyncIteration))
            raise

    def close(self) -> None:
        self._leave()
        self._batches.close()

    async def aclose(self) -> None:
        self._leave()
        await self._batches.aclose()

    def __del__(self) -> None:
        self._leave()

    def _begin(self) -> None:
        if self._number is None:
            self._owner._loops += 1
            self._number = self._owner._loops
            synchronize_rng_states(self._owner._rng_types)

    def _deliver(self, item: Any) -> Any:
        owner, core = self._owner, self._owner.base_dataloader._core
        batch = item[1] if self._numbered else item
        owner.end_of_dataloader = core.live is None  # the last batch closes its run
        owner._last_step = last_step(core) if owner.end_of_dataloader and self._whole else None
        if owner._last_step and core.options.batch_size is None:
            owner._rows, owner._rows_of_ranks = _rows(batch), None
        state = GradientState()
        if state.active_dataloader is not owner:  # another loader's loop may have been left open
            state._remove_dataloader(owner)
            state._add_dataloader(owner)
        if owner._device is not None:
            batch = send_to_device(batch, owner._device, non_blocking=owner._non_blocking)
        return (item[0], batch) if self._numbered else batch

    def _leave(self, *, at_end: bool = False) -> None:
        if self._number != self._owner._loops:
            return
        owner, state = self._owner, GradientState()
        unannounced = at_end and state.active_dataloader is owner and not owner.end_of_dataloader
        state._remove_dataloader(owner)
        if unannounced and state.sync_with_dataloader and not state.sync_gradients:
            warn(
                "The epoch's last batch was skipped, so the gradients accumulated before it were "
                "not synced, and go into the next step. Pass al.Skip(replace=True)."
            )


def _rows(batch: Any) -> int:
    try:
        return int(find_batch_size(batch))
    except (TypeError, ValueError, IndexError):  # no tensor with rows, so it is gathered as one
        return 1
