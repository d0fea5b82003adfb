"""Naming or skipping an image that proves bad only on the GPU, after its batch was collated."""

from dataclasses import replace
from typing import Any

from asyncloader._engine.job import Job, Step
from asyncloader._placement.batch_plan import HostBatch
from asyncloader._placement.encoded_images import BadImages, overwrite_rows
from asyncloader._steps.labels import SampleLabels, sample_at
from asyncloader._steps.options import Options
from asyncloader._steps.skip import BadSample
from asyncloader._util.exceptions import add_note, unlink
from asyncloader.errors import DataError

_TOO_LATE = (
    "asyncloader: Skip cannot take this image out of its collated batch. "
    'Remove the file, or pass decoder="cpu".'
)


def handling_bad_images(
    transfer: Step, options: Options, labels: SampleLabels, *, keeps_rows: bool
) -> Step:
    """The transfer step. With `Skip`, it repeats a batch without the bad rows.

    `keeps_rows` says that no code of the user's has had the chance to reorder or mix the rows.
    """
    skip = options.on_error

    def named(job: Job[Any], row: int, cause: DataError) -> DataError:
        return DataError(f"Cannot decode the image of {labels.in_job(job, row)}: {cause}.")

    def run(job: Job[HostBatch]) -> Any:
        try:
            return transfer.run(job)
        except BadImages as found:
            if options.batched and not keeps_rows:
                if skip:
                    add_note(found, _TOO_LATE)
                raise
            causes = found.errors if options.batched else {0: found.errors[min(found.errors)]}
            errors = {row: named(job, row, causes[row]) for row in sorted(causes)}
            all_bad, first = len(errors) == job.size, min(errors)
            has_rows = all(_rows_of(leaf) == job.size for leaf in job.value.leaves)
            if skip is None or (skip.replace if all_bad else not has_rows):
                if skip:
                    add_note(errors[first], _TOO_LATE)
                raise errors[first] from found.__cause__
            for error in (found, *causes.values()):
                unlink(error)
        job.skipped = [*job.skipped, *(_bad_sample(job, *pair) for pair in errors.items())]
        if all_bad:
            job.size, job.dropped = 0, True
            return None
        overwrite_rows(job.value.leaves, errors, job.size, in_place=skip.replace)
        if not skip.replace:
            job.value.rows = job.size = job.size - len(errors)
        return transfer.run(job)

    return replace(transfer, run=run)


def _rows_of(leaf: Any) -> int | None:
    return len(leaf) if type(leaf) is list or getattr(leaf, "shape", None) else None


def _bad_sample(job: Job[Any], row: int, error: BaseException) -> BadSample:
    offset = job.request.rows[row] if job.request.rows else row
    return BadSample(offset, sample_at(job, row), error)
