"""Samples and batches in words, for errors, timeouts and logs."""

from typing import Any

from asyncloader._engine.job import Job, Step
from asyncloader._order.base import Draw
from asyncloader._order.tape import Tape
from asyncloader.datasets._access import Access

_SHOWN = 8  # indices of a batch that a message lists


class Names:
    def __init__(self, access: Access | None) -> None:
        """`access` is None for a stream."""
        self._access = access

    def sample(self, sample: Any) -> str:
        """Of an index, or of a position in a stream."""
        if self._access is None:
            return f"sample {sample} of the stream"
        return f"sample {sample}" + (f" ({file!r})" if (file := self.file(sample)) else "")

    def file(self, sample: Any) -> str | None:
        return self._access.locate(sample) if self._access and isinstance(sample, int) else None

    def in_job(self, job: Job, offset: int) -> str:
        draw: Draw = job.request.draw
        if self._access is None:
            row = job.request.rows[offset] if job.request.rows else offset
            return self.sample(draw.position + row * draw.stride)
        return self.sample(draw.items[offset].tolist())

    def explain(self, job: Job, step: Step, offset: int | None) -> str:
        if delay := getattr(job.progress, "delay", ""):  # its worker is not at this job yet
            return delay
        place = f"in the {getattr(job.progress, 'stage', step.stage)} stage"
        if job.request is None:
            if isinstance(job.progress, Tape) and job.progress.doing:
                return f"{place}, {job.progress.doing}"
            scope = job.progress.scope if isinstance(job.progress, Tape) else None
            if scope is None:
                return f"{place}, drawing batch {job.number} of this loop"
            position = scope.position + scope.offset * scope.stride
            return f"{place}, at sample {position} of the stream"
        if offset is not None or job.size == 1:
            return f"{place}, at {self.in_job(job, offset or 0)}"
        names = [self.in_job(job, i) for i in range(min(job.size, _SHOWN))]
        more = f" and {job.size - _SHOWN} more" if job.size > _SHOWN else ""
        return f"{place}, in the batch of {', '.join(names)}{more}"
