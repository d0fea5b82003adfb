"""One rank's part of a data-parallel job."""

import os
import sys
from dataclasses import dataclass
from typing import Literal

from asyncloader._util import checks
from asyncloader.errors import OptionError

Uneven = Literal["pad", "drop", "exact"]

# SLURM_NTASKS is left out: it is also set in a batch script that runs a single process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


@dataclass(frozen=True)
class Shard:
    """One process's part of the data in a data-parallel job.

    All ranks share one order. Each step takes its next `batch_size * world_size` samples, and every
    rank gets one slice of them. Under a launcher with several ranks, a loader without a shard or a
    sampler of your own warns that all ranks get the same data. Pass `Shard(0, 1)` if you intend
    that.

    Args:
        rank: The number of this process, from 0.
        world_size: The number of processes.
        uneven: What to do if the samples do not divide evenly. "pad" repeats fewer than
            `world_size` samples, and "drop" leaves out fewer than that, so all ranks take the same
            number of steps. "exact" gives each sample once, so a rank may take one step fewer.
    """

    rank: int
    world_size: int
    uneven: Uneven = "pad"

    def __post_init__(self) -> None:
        size = checks.integer("world_size", self.world_size, minimum=1)
        object.__setattr__(self, "world_size", size)
        object.__setattr__(self, "rank", checks.integer("rank", self.rank, maximum=size - 1))
        if self.uneven not in ("pad", "drop", "exact"):
            raise OptionError(f'uneven must be "pad", "drop" or "exact", not {self.uneven!r}.')

    @classmethod
    def from_env(cls, uneven: Uneven = "pad") -> "Shard":
        """Return the shard that the launcher gave this process, or `Shard(0, 1)` without one.

        It first asks an initialised `torch.distributed`. It then reads the variables of torchrun,
        Open MPI, PMI and `srun`, in that order.
        """
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size(), uneven)
        for rank_name, size_name in _LAUNCHERS:
            if size_name in os.environ:
                size = checks.integer(size_name, _from_environment(size_name), minimum=1)
                rank = _from_environment(rank_name) if size != 1 else 0
                return cls(checks.integer(rank_name, rank, maximum=size - 1), size, uneven)
        return cls(0, 1, uneven)


def _from_environment(name: str) -> int:
    text = os.environ.get(name)
    try:
        return int(text or "")
    except ValueError:
        found = "not set" if text is None else f"{text!r}, not an integer"
        advice = "Pass al.Shard(rank, world_size) instead."
        if text is None and "LOCAL_RANK" in os.environ:
            # The rank could be worked out here, but Lightning's first process has no variables yet.
            advice = (
                "Under Lightning, make the loader in train_dataloader(), where each process knows "
                "its rank. Otherwise pass al.Shard(rank, world_size)."
            )
        raise OptionError(f"The launcher's variable {name} is {found}. {advice}") from None


def launched_ranks() -> int:
    """How many ranks the launcher started, as far as the environment says."""
    try:
        return Shard.from_env().world_size
    except OptionError:
        size = os.environ.get("WORLD_SIZE", "")
        return int(size) if size.isdecimal() else 1


def part_of(total: int, rank: int, ranks: int) -> tuple[int, int]:
    """A rank's range of `total` units. The first ranks take one more, if some are left over."""
    each, extra = divmod(total, ranks)
    begin = rank * each + min(rank, extra)
    return begin, begin + each + (rank < extra)


@dataclass(frozen=True)
class ShardSplitter:
    """Cuts a sequence of units (samples, or whole batches) into steps, and a step into shares."""

    shard: Shard
    per_rank: int
    drop_last: bool

    @property
    def per_step(self) -> int:
        return self.per_rank * self.shard.world_size

    def share(self, left: int) -> tuple[int, int] | None:
        """This rank's start and stop offsets in a step that begins with `left` units remaining.

        Returns None if no rank takes the step. Offsets from `left` on are padding.
        """
        rank, ranks, uneven = self.shard.rank, self.shard.world_size, self.shard.uneven
        if left >= self.per_rank * ranks:
            return rank * self.per_rank, (rank + 1) * self.per_rank
        if left <= 0 or self.drop_last:
            return None
        if uneven == "exact":
            return part_of(left, rank, ranks)
        each, extra = divmod(left, ranks)
        each += uneven == "pad" and extra > 0
        return (rank * each, (rank + 1) * each) if each else None

    def steps_of_any_rank(self, total: int) -> int:
        """How many steps `total` units make. Under "exact", this rank may miss the last."""
        whole, left = divmod(total, self.per_step)
        return whole + (self.share(left) is not None)

    def steps(self, total: int) -> int:
        """How many batches this rank gets from `total` units."""
        whole, left = divmod(total, self.per_step)
        first, stop = self.share(left) or (0, 0)
        return whole + (stop > first)
