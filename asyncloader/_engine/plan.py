"""Fusing steps into segments, so that a batch crosses to a thread once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from asyncloader._engine.job import ExecutorKind, StageName, Step


@dataclass(frozen=True, slots=True)
class Segment:
    """Adjacent steps that run back to back, with no queue between them."""

    steps: tuple[Step, ...]
    runs_on: ExecutorKind
    width: int
    first: int = 0  # the number of its first step in the plan
    next_stage: StageName | None = None  # of the step that follows it

    @property
    def stage(self) -> StageName:
        """The stage that owns it."""
        return self.steps[0].stage

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(step.stage for step in self.steps))

    def __str__(self) -> str:
        plural = "s" * (self.width != 1)
        where = {
            "inline": "",
            "loop": "loop",
            "threads": f"{self.width} thread{plural}",
            "async": f"{self.width} coroutine{plural}",
        }.get(self.runs_on, self.steps[0].label)
        return f"{self.name} ({where})" if where else self.name


def plan(steps: Sequence[Step], threads: int, *, fuse: bool = True) -> list[Segment]:
    """Group the steps. `threads` is the width of a segment whose steps ask for none."""
    segments: list[Segment] = []
    for number, step in enumerate(steps):
        following = steps[number + 1].stage if number + 1 < len(steps) else None
        segment = Segment((step,), step.runs_on, step.width or 0, number, following)
        if fuse and segments and _fusable(segments[-1], step):
            last = segments.pop()
            runs_on = step.runs_on if last.runs_on == "inline" else last.runs_on
            width = last.width or segment.width
            segment = Segment((*last.steps, step), runs_on, width, last.first, following)
        segments.append(segment)
    return [replace(s, width=1 if s.runs_on == "loop" else s.width or threads) for s in segments]


def _fusable(segment: Segment, step: Step) -> bool:
    """A width of 0 stands for a segment whose steps have asked for none so far."""
    same_stage = segment.stage == step.stage
    if "async" in (segment.runs_on, step.runs_on):
        alike = (segment.runs_on, segment.width, segment.steps[0].each)
        return same_stage and alike == (step.runs_on, step.width, step.each)
    if step.runs_on == "inline":
        return step.width in (None, segment.width)
    if step.runs_on == "loop":
        # The user's code must run in the task of its own stage.
        return segment.runs_on in ("inline", "loop") and (same_stage or not step.user_code)
    return segment.runs_on == step.runs_on and (
        not segment.width or step.width in (None, segment.width)
    )


def describe(segments: Sequence[Segment]) -> str:
    """For example `sampler | fetch+collate (4 threads) | transfer (cuda:0)`."""
    return " | ".join(map(str, segments))
