"""A loader's dataset and options, drawn from a seed."""

from dataclasses import dataclass

import asyncloader as al
from tests.soak import data

EXECUTORS = ("loop", "threads", "coroutines", "processes", "fork", "ray")
LOCAL = ("processes", "fork")  # where a worker's death is an error
REMOTE = (*LOCAL, "ray")
PATIENCE = 90  # seconds for one batch, after which the loader counts as hung


@dataclass(frozen=True)
class Scenario:
    executor: str
    kind: str
    awaited: bool
    length: int
    width: int
    bad: frozenset
    replace: bool
    batch_size: int
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    in_order: bool
    workers: int
    prefetch: int | None
    background: bool

    @classmethod
    def draw(cls, executor, random):
        kinds = ["indexed", "indexed", "batched", "stream"] + ["arrays"] * (
            executor != "coroutines"
        )
        kind, length = random.choice(kinds), random.randint(60, 300)
        has_bad = kind != "arrays" and random.random() < 0.5
        world_size = random.choice([1, 1, 2, 3])
        return cls(
            executor=executor,
            kind=kind,
            awaited=executor == "coroutines" or (executor in REMOTE and random.random() < 0.2),
            length=length,
            width=random.choice([3, 500, 10_000]),  # the largest needs shared memory
            bad=frozenset(random.sample(range(length), random.randint(1, 12) * has_bad)),
            replace=has_bad and kind != "stream" and random.random() < 0.5,
            batch_size=random.choice([1, 3, 8, 16]),
            shuffle=kind != "stream" and random.random() < 0.8,
            seed=random.randrange(2**32),
            rank=random.randrange(world_size),
            world_size=world_size,
            in_order=random.random() < 0.75,
            workers=random.randint(1, 2 if executor in REMOTE else 4),
            prefetch=random.choice([None, None, 1, 2, 9]),
            background=random.random() < 0.3,
        )

    def loader(self, folder):
        """The loader under test, which takes orders from `folder`."""
        workers = {
            "loop": {"num_workers": 0},
            "threads": {"num_workers": self.workers if self.workers > 1 else None},
            "coroutines": {"concurrency": self.workers**3},
            "processes": {"num_workers": self.workers, "executor": "process"},
            "fork": {"num_workers": self.workers, "executor": "fork"},
            "ray": {"executor": al.RayExecutor(self.workers, retries=20)},
        }[self.executor]
        flow = {"prefetch": self.prefetch, "in_order": self.in_order, "background": self.background}
        return self._loader(folder, self.rank, self.awaited, timeout=PATIENCE, **workers, **flow)

    def calm_loader(self, rank):
        """The simplest loader that must give the same batches."""
        return self._loader(None, rank, False, num_workers=0)

    def _loader(self, folder, rank, awaited, **options):
        maker = data.Maker(self.width, self.bad, folder)
        dataset, transform = data.build(self.kind, self.length, maker, awaited=awaited)
        return al.DataLoader(
            dataset,
            self.batch_size,
            transform=transform,
            shuffle=self.shuffle,
            seed=self.seed,
            shard=al.Shard(rank, self.world_size, "exact") if self.world_size > 1 else None,
            on_error=al.Skip(replace=self.replace) if self.bad else None,
            **options,
        )
