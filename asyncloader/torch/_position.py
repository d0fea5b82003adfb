"""How far one epoch has come, and what both kinds of iteration need to carry it on."""

from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe, graph_settings

from asyncloader._engine.counters import Counters
from asyncloader.torch._keys import KeySource
from asyncloader.torch._sources import Stream, source_of
from asyncloader.torch._transfer import Transfer


def ranks() -> tuple[int, int]:
    """This process's rank, and the world size."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


class Position:
    """An iteration draws from `keys`, and calls `deliver` as it hands each batch over.

    It must not refer to the iteration, since the loader keeps it after the loop is gone.
    """

    def __init__(self, loader: DataLoader[Any], transfer: Transfer, counters: Counters) -> None:
        self.transfer = transfer
        self.counters = counters
        self.rank, self.world_size = ranks()
        self.keys = KeySource(source_of(loader), counters, ahead=loader.num_workers > 0)
        self.base_seed = 0
        self.shared_seed: int | None = None  # of a DataPipe's shuffles, the same on every rank
        self.batches = 0  # delivered in this epoch, also before a resume
        self.finished = False  # the loop has run to its end
        self.resumed = False  # whether it continues a saved epoch
        self.same_rank = True  # whether this rank saved the state that `workers` comes from
        # The workers' part of a state, as of the last delivery. It is replaced, never changed. A
        # new epoch of persistent workers starts with that of the epoch before.
        self.workers: Any = None
        self._dataset: Any = loader.dataset
        self._generator = loader.generator
        self._has_workers = loader.num_workers > 0
        # Workers read their own streams, and then the keys say nothing.
        self._keys_matter = not (self._has_workers and isinstance(self._dataset, IterableDataset))

    def begin(self, persisting: dict[str, Any] | None) -> None:
        """Make the draws and the calls of torch's `iter(loader)`, in its order.

        `persisting` is from the epoch before, if its workers go on.
        """
        if persisting:
            self._inherit(persisting)
        else:
            self._share_seed()
            if isinstance(self.keys.source, Stream):
                self.base_seed = self._draw_seed()
                self._shard()
                self.keys.open()
                return
            self.keys.open()
            self.base_seed = self._draw_seed()
        if self._has_workers:
            self.keys.open()
            first = self.shared_seed
            self._share_seed()
            if not persisting:  # torch's new workers have started by now, with the first
                self.shared_seed = first
        self._shard()

    def resume(self, saved: dict[str, Any]) -> None:
        """Instead of `begin`, for an epoch that `save` described. It draws nothing."""
        self._inherit(saved)
        self.resumed, self.batches = True, saved["batches"]
        self.shared_seed = saved["shared_seed"]
        self._seed_pipe()
        self._shard()
        if self._keys_matter:
            self.keys.resume(saved["keys"], same_rank=self.same_rank)
        else:
            self.keys.open()

    def deliver(self, number: int, samples: int | None) -> None:
        """Count that batch as delivered. `samples` is None if its error came instead."""
        self.keys.done(number)
        if samples is not None:
            self.batches += 1
            self.counters.batches += 1
            self.counters.items += samples

    def save(self) -> dict[str, Any]:
        saved = {
            **self.persisting(),
            "finished": self.finished,
            "batches": self.batches,
            "shared_seed": self.shared_seed,
            "keys": self.keys.save() if self._keys_matter and not self.finished else None,
        }
        if self.keys.stopped_at_error():
            saved["raised"] = True
        return saved

    def persisting(self) -> dict[str, Any]:
        """What persistent workers take into the next epoch."""
        rank = self.rank if self.same_rank or self.batches else None
        return {"rank": rank, "base_seed": self.base_seed, "workers": self.workers}

    def _inherit(self, saved: dict[str, Any]) -> None:
        self.base_seed, self.workers = saved["base_seed"], saved["workers"]
        self.same_rank = saved["rank"] == self.rank

    def _draw_seed(self) -> int:
        return int(torch.empty((), dtype=torch.int64).random_(generator=self._generator))

    def _share_seed(self) -> None:
        if isinstance(self._dataset, IterDataPipe):
            seed = torch.tensor(self._draw_seed())
            if self.world_size > 1:
                group: Any = dist.new_group(backend="gloo")  # of all ranks, so we are in it
                dist.broadcast(seed, src=0, group=group)
            self.shared_seed = int(seed)
            self._seed_pipe()

    def _seed_pipe(self) -> None:
        if self.shared_seed is not None:
            generator = torch.Generator().manual_seed(self.shared_seed)
            graph_settings.apply_random_seed(self._dataset, generator)

    def _shard(self) -> None:
        if not self._has_workers and isinstance(self._dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(self._dataset, self.world_size, self.rank)
