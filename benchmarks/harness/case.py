"""What a workload declares: cases, their contestants and their targets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

OURS = "asyncloader"
BOUND = "bound"


class SetupError(Exception):
    """The machine lacks something that a workload needs. The message says what to do."""


@dataclass(frozen=True)
class Settings:
    cache: Path
    fashion_mnist: Path
    quick: bool = False

    def size(self, samples: int) -> int:
        """Shrink a workload's size in a quick run."""
        return samples // 4 if self.quick else samples


@dataclass(frozen=True)
class Contestant:
    """One way to load a case's data.

    `open(data)` returns a loader that gives one shuffled epoch each time it is iterated. Its
    `close`, or `aclose` if it is `asynchronous`, is called when it has one. The first word of
    `name` is the library. `samples` replaces the case's size, for a contestant too slow for it.
    Only a physical ceiling is not `shuffled`.
    """

    name: str
    open: Callable[[Any], Any]
    asynchronous: bool = False
    samples: int | None = None
    shuffled: bool = True

    @property
    def library(self) -> str:
        return self.name.split()[0].rstrip(",").lower()


@dataclass
class Result:
    samples: int
    rates: list[float] = field(default_factory=list)
    busy_shares: list[float] = field(default_factory=list)
    first_batch_seconds: float = 0.0
    worst_stall_seconds: float = 0.0
    peak_bytes: int = 0
    error: str | None = None

    @property
    def rate(self) -> float:
        return median(self.rates)

    @property
    def busy(self) -> float:
        return median(self.busy_shares)


@dataclass(frozen=True)
class Target:
    """A limit on `measure`, which is called with the results of the contestants in `needs`."""

    text: str
    needs: Sequence[str]
    measure: Callable[..., float | None]
    limit: float
    at_most: bool = False
    form: str = "{:.2f}"

    def judge(self, results: Mapping[str, Result]) -> tuple[float | None, str]:
        if any(name not in results for name in self.needs):
            return None, "not run"
        if any(results[name].error for name in self.needs):
            return None, "FAILED"
        value = self.measure(*(results[name] for name in self.needs))
        if value is None:  # a program that it needs is not installed
            return None, "not run"
        met = value <= self.limit if self.at_most else value >= self.limit
        return value, "met" if met else "MISSED"


def faster(text: str, limit: float, rivals: Iterable[str], subject: str = OURS) -> Target:
    """The target that `subject` reaches `limit` times the rate of the fastest of `rivals`."""
    return Target(
        text,
        [subject, *rivals],
        lambda ours, *others: ours.rate / max(other.rate for other in others),
        limit,
    )


@dataclass(frozen=True)
class Case:
    """One table of the report.

    `load(n)` returns the data of n samples, which contestants open. `reference(data)` yields the
    right batches in stored order, by code that no contestant uses. A batch is an array, or a tuple
    or dict of an array, its labels and perhaps its weights. The consumer blocks for `step_seconds`
    on each batch. With `chill(n)`, which empties caches, each round is a single epoch in a new
    process.
    """

    name: str
    description: str
    samples: int
    load: Callable[[int], Any]
    reference: Callable[[Any], Iterable[Any]]
    contestants: Sequence[Contestant]
    targets: Sequence[Target]
    rounds: int = 3
    step_seconds: float = 0.0
    step_computes: bool = False  # it holds the GIL for that much CPU time, instead of sleeping
    chill: Callable[[int], None] | None = None
    tolerance: float = 0.0  # of the checksums, relative, where contestants round differently
    # A rival gets no more rounds once its fastest is below this share of the leader's rate.
    drop_below: float = 0.0

    def size_for(self, contestant: Contestant) -> int:
        return contestant.samples or self.samples
