"""The setting to change when a stage is the bottleneck."""

from collections.abc import Sequence

from asyncloader._engine.job import Stage
from asyncloader._engine.plan import Segment


def advise(segments: Sequence[Segment]) -> dict[Stage, str]:
    advice: dict[Stage, str] = {}
    for segment in segments:
        for step in segment.steps:
            if segment.lane == "async" or step.stage not in advice:
                advice[step.stage] = _for(step.stage, segment, first=segment is segments[0])
    return {"sampler": _for("sampler", segments[0], first=True), **advice}


def _for(stage: Stage, segment: Segment, *, first: bool) -> str:
    if stage == "sampler":
        return "drawing indices is slowest; use one of al.samplers, or raise batch_size"
    if segment.lane == "copy":
        return "the copy is slowest; keep images uint8 and end batch_transform with Normalize"
    if segment.lane == "delivery":
        return "it runs as each small batch is taken; raise batch_size, or set prefetch for threads"
    if segment.lane in ("loop", "inline"):
        return "it runs on the loop; raise batch_size, or set num_workers for threads"
    if first and segment.steps[0].stage == stage:
        return "a stream has one reader; move its slow work to transform= and raise num_workers"
    if segment.lane == "async":
        return f"raise concurrency (now {segment.width})"
    return f"raise num_workers (now {segment.width}), if your code is thread-safe"
