"""Samples and batches in words, for errors, timeouts and logs."""

from typing import Any

import numpy as np

from asyncloader._engine.job import Job, Progress, Step
from asyncloader._order.base import BatchItems
from asyncloader.datasets._readers import Readers

_SHOWN = 8  # indices of a batch that a message lists


def key_at(items: Any, offset: int) -> Any:
    """An index, a list of them or a sampler's own key, as the dataset gets it."""
    return items[offset : offset + 1].tolist()[0]


def sample_at(job: Job[Any], row: int) -> Any:
    """The key of a row of the job's batch, or its position in a stream."""
    batch: BatchItems = job.request.batch
    if isinstance(batch.items, np.ndarray):
        return key_at(batch.items, row)
    return batch.position_of(job.request.rows[row] if job.request.rows else row)


class SampleLabels:
    def __init__(self, readers: Readers | None) -> None:
        """`readers` is None for a stream."""
        self._readers = readers

    def sample(self, sample: Any) -> str:
        """Of an index, or of a position in a stream."""
        if self._readers is None:
            return f"sample {sample} of the stream"
        return f"sample {sample!r}" + (f" ({file!r})" if (file := self.file(sample)) else "")

    def file(self, sample: Any) -> str | None:
        return self._readers.locate(sample) if self._readers and isinstance(sample, int) else None

    def in_job(self, job: Job[Any], offset: int) -> str:
        return self.sample(sample_at(job, offset))

    def explain(self, job: Job[Any], step: Step, progress: Progress) -> str:
        """Where a job is: its stage, and its sample or else its batch."""
        if progress.blocked_by:
            return progress.blocked_by
        place, offset = f"in the {progress.stage or step.stage} stage", progress.offset
        if job.request is None:
            return f"{place}, {progress.activity or f'drawing batch {job.number} of this loop'}"
        if offset is not None or job.size == 1:
            return f"{place}, at {self.in_job(job, offset or 0)}"
        names = [self.in_job(job, i) for i in range(min(job.size, _SHOWN))]
        more = f" and {job.size - _SHOWN} more" if job.size > _SHOWN else ""
        return f"{place}, in the batch of {', '.join(names)}{more}"
