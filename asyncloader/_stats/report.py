"""A snapshot of a loader's counters."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from asyncloader._engine.counters import Counters
from asyncloader._engine.stage import Stage
from asyncloader._steps.skip_policy import Skipped


@dataclass(frozen=True)
class StageStats:
    """What one stage has done."""

    items: int
    """Samples that have left the stage."""
    batches: int
    """Batches that have left the stage."""
    busy: float
    """Seconds at work, summed over the stage's threads, processes or coroutines."""
    waited: float
    """Seconds that batches spent in its queue. A stage fused with the one before has none."""
    queue_depth: int
    """Batches in its queue now."""
    peak_queue_depth: int
    """The most batches that its queue has held."""


@dataclass(frozen=True)
class Stats:
    """What a loader or a pipeline has done. Print it for a table that names the bottleneck."""

    stages: Mapping[str, StageStats]
    """The counts of each stage: "sampler", "fetch", "collate" and "transfer". A pipeline has an
    entry for each step."""
    plan: str
    """Which stages run together, and how many workers they have at present. Stages that are joined
    with `+` share their workers."""
    prefetch: int
    """How many batches the loader may work ahead at present."""
    items: int
    """Samples delivered."""
    batches: int
    """Batches delivered."""
    consumer_busy: float
    """Seconds that your loop has spent working on batches."""
    consumer_waited: float
    """Seconds that your loop has spent waiting for batches."""
    worst_stall: float
    """The longest time, in seconds, for which the loader has blocked your event loop. It leaves
    out the time for which the loop waits for the GIL."""
    bottleneck: str
    """The name of the slowest stage, or "consumer" if the loader keeps up with your loop. It keeps
    up if your loop waits for at most a tenth of its time, after the first batch."""
    advice: str
    """The setting to change. On an overloaded machine, it can mistake computing for waiting."""
    skipped: tuple[Skipped, ...]
    """The latest samples that `on_error` left out."""
    kernel: str = ""
    """The code that gathers and converts arrays on the CPU, such as "native (AVX2)" or "NumPy".
    It also names any field whose conversion the C extension leaves to NumPy."""
    decoded_on_gpu: int = 0
    """Images with `decoder="cuda"` that the GPU has decoded."""
    decoded_on_cpu: Mapping[str, int] = field(default_factory=dict)
    """How many of those the CPU decoded instead, for each reason."""

    def __str__(self) -> str:
        width = 1 + max(map(len, [*self.stages, "consumer"]))
        rows = [
            f"plan: {self.plan}; prefetch {self.prefetch}",
            *[f"kernel: {self.kernel}"] * bool(self.kernel),
            f"{'stage':<{width}}{'items':>12}{'busy s':>10}{'queued s':>10}{'queue':>7}{'peak':>6}",
            *(
                f"{name:<{width}}{s.items:>12,}{s.busy:>10.3f}{s.waited:>10.3f}"
                f"{s.queue_depth:>7}{s.peak_queue_depth:>6}"
                for name, s in self.stages.items()
            ),
            f"{'consumer':<{width}}{self.items:>12,}{self.consumer_busy:>10.3f}"
            f"  and waited {self.consumer_waited:.3f} s",
            f"worst stall of the event loop: {self.worst_stall * 1e3:,.1f} ms",
            *[f"bad samples listed in .skipped: {len(self.skipped):,}"] * bool(self.skipped),
            *self._decoding(),
            f"bottleneck: {self.bottleneck}; {self.advice}",
        ]
        return "\n".join(rows)

    def _decoding(self) -> list[str]:
        others = [f"{count:,} on the CPU ({why})" for why, count in self.decoded_on_cpu.items()]
        row = ", ".join([f"images decoded: {self.decoded_on_gpu:,} on the GPU", *others])
        return [row] if self.decoded_on_gpu or others else []


def stage_stats(counters: Counters, stages: Iterable[Stage]) -> Mapping[str, StageStats]:
    depths = {stage.name: len(stage.queue) for stage in stages}
    by_name: dict[str, StageStats] = {
        name: StageStats(c.items, c.batches, c.busy, c.waited, depths.get(name, 0), c.peak_depth)
        for name, c in counters.stages.items()
    }
    return MappingProxyType(by_name)
