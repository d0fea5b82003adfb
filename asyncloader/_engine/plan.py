"""Fusing steps into segments, so that a batch crosses to a thread once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from asyncloader._engine.job import ExecutorKind, Step


@dataclass(frozen=True, slots=True)
class Segment:
    """Adjacent steps that one lane runs back to back."""

    steps: tuple[Step, ...]
    runs_on: ExecutorKind
    width: int | None
    first: int = 0  # the number of its first step in the plan

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(step.stage for step in self.steps))

    def __str__(self) -> str:
        where = {
            "inline": "",
            "loop": " (loop)",
            "delivery": "+transfer (on delivery)",
            "threads": f" ({self.width} thread{'s' * (self.width != 1)})",
            "async": f" ({self.width} coroutine{'s' * (self.width != 1)})",
            "copy": f" ({self.steps[0].where})",
            "remote": f" ({self.steps[0].where})",
        }
        return self.name + where[self.runs_on]


def plan(steps: Sequence[Step], threads: int, *, fuse: bool = True) -> list[Segment]:
    """Group the steps. `threads` is the width of a segment whose steps ask for none."""
    segments: list[Segment] = []
    for number, step in enumerate(steps):
        if fuse and segments and _fusable(segments[-1], step):
            last = segments[-1]
            runs_on = step.runs_on if last.runs_on == "inline" else last.runs_on
            segments[-1] = Segment(
                (*last.steps, step), runs_on, last.width or step.width, last.first
            )
        else:
            segments.append(Segment((step,), step.runs_on, step.width, number))
    return [
        replace(segment, width=segment.width or (1 if segment.runs_on == "loop" else threads))
        for segment in segments
    ]


def _fusable(segment: Segment, step: Step) -> bool:
    if "async" in (segment.runs_on, step.runs_on):
        same_unit = segment.steps[0].each == step.each
        return segment.runs_on == step.runs_on and same_unit and segment.width == step.width
    if step.runs_on == "inline":
        return step.width is None or segment.width == step.width
    if segment.runs_on == "inline":
        return step.runs_on == "loop"
    if segment.runs_on != step.runs_on:
        return False
    return (
        step.runs_on == "loop" or None in (segment.width, step.width) or segment.width == step.width
    )


def describe(segments: Sequence[Segment]) -> str:
    """For example `sampler | fetch+collate (4 threads) | transfer (cuda:0)`."""
    return " | ".join(map(str, segments))
