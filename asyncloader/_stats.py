"""A snapshot of a loader's counters."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from asyncloader._engine.counters import Counters
from asyncloader._engine.job import Stage
from asyncloader._skip import Skipped

_PATIENCE = 0.1  # a consumer that waits for less than this share of its time is the bottleneck


@dataclass(frozen=True)
class StageStats:
    items: int
    """Samples that have left the stage."""
    batches: int
    busy: float
    """Seconds at work, summed over the stage's threads or coroutines."""
    waited: float
    """Seconds that batches spent in its queue. A stage fused with the one before has none."""
    queue_depth: int
    peak_queue_depth: int


@dataclass(frozen=True)
class Stats:
    """Counted over all of a loader's epochs. `str()` is a table."""

    stages: Mapping[str, StageStats]
    plan: str
    items: int
    """Samples delivered."""
    batches: int
    consumer_busy: float
    """Seconds between a delivery and the next request."""
    consumer_waited: float
    bottleneck: str
    """A stage's name, or "consumer"."""
    advice: str
    skipped: tuple[Skipped, ...]

    def __str__(self) -> str:
        rows = [f"{'stage':<9}{'items':>12}{'busy s':>10}{'queued s':>10}{'queue':>7}{'peak':>6}"]
        rows += [
            f"{name:<9}{s.items:>12,}{s.busy:>10.3f}{s.waited:>10.3f}"
            f"{s.queue_depth:>7}{s.peak_queue_depth:>6}"
            for name, s in self.stages.items()
        ]
        rows.append(
            f"{'consumer':<9}{self.items:>12,}{self.consumer_busy:>10.3f}"
            f"  and waited {self.consumer_waited:.3f} s"
        )
        return "\n".join([f"plan: {self.plan}", *rows, f"{self.bottleneck}: {self.advice}"])


def snapshot(
    counters: Counters,
    depths: Mapping[Stage, int],
    plan: str,
    advice: Mapping[Stage, str],
    skipped: tuple[Skipped, ...],
) -> Stats:
    stages = counters.stages
    slowest = max(stages, key=lambda stage: stages[stage].busy / stages[stage].width)
    busy, waited = counters.consumer_busy, counters.consumer_waited
    keeps_up = waited <= _PATIENCE * (busy + waited)
    by_name: dict[str, StageStats] = {
        name: StageStats(c.items, c.batches, c.busy, c.waited, depths.get(name, 0), c.peak_depth)
        for name, c in stages.items()
    }
    return Stats(
        MappingProxyType(by_name),
        plan,
        counters.items,
        counters.batches,
        busy,
        waited,
        "consumer" if keeps_up else slowest,
        "the loader keeps up; no setting will help" if keeps_up else advice[slowest],
        skipped,
    )
