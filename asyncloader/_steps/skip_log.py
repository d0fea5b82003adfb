"""The bad samples that a loader has left out, and the limit on them."""

from collections import deque

from asyncloader._engine.context import raisable
from asyncloader._engine.job import Job
from asyncloader._order.cursor import Cursor
from asyncloader._steps import skip_policy
from asyncloader._steps.labels import SampleLabels
from asyncloader._steps.skip import BadSample
from asyncloader._steps.skip_policy import Skip, Skipped
from asyncloader._util.exceptions import add_note, summary, unlink

_LISTED = 10_000  # the latest skipped samples that `stats` keeps


class SkipLog:
    def __init__(self, skip: Skip, names: SampleLabels) -> None:
        self.skip = skip
        self.listed: deque[Skipped] = deque(maxlen=_LISTED)
        self._names = names

    def count(self, job: Job, cursor: Cursor) -> None:
        """Report the bad samples of the job that is next, or fail it with one too many."""
        names, skipped, job.skipped = self._names, job.skipped, ()
        room = max(0, self.skip.max_errors - cursor.skipped)
        for _, sample, error in skipped[:room]:
            skip_policy.log(names.sample(sample), error)
            self.listed.append(Skipped(cursor.epoch, sample, names.file(sample), summary(error)))
        if len(skipped) > room:
            job.error = self.one_too_many(skipped[room])
        elif job.error is None:
            cursor.skipped += len(skipped)
            for bad in skipped:
                unlink(bad.error)

    def one_too_many(self, bad: BadSample) -> BaseException:
        error, name = raisable(bad.error), self._names.sample(bad.sample)
        add_note(error, f"asyncloader: raised in the fetch stage, at {name}")
        return skip_policy.over_limit(self.skip, error)
