"""What the steps of one operation are given for one loop."""

from dataclasses import replace
from typing import Any, NamedTuple

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import Job, Step
from asyncloader._pipeline.items import rng_position
from asyncloader._pipeline.stats import StepCounter
from asyncloader._util.rng import TRANSFORM, RngScope, current_scope
from asyncloader._workers.pool import WorkerPool


class StepContext(NamedTuple):
    number: int  # of the operation, from 1
    run: RunContext
    row: StepCounter
    seed: int  # its own
    epoch: int
    pool: WorkerPool | None

    def seeded(self, step: Step) -> Step:
        """The same step, under the `al.rng()` that a worker process would give the item."""
        seed, epoch, work = self.seed, self.epoch, step.run

        def scope(job: Job[Any]) -> RngScope:
            return RngScope(seed, epoch, (TRANSFORM, 0), rng_position(job.request[0]))

        def run(job: Job[Any]) -> Any:
            token = current_scope.set(scope(job))
            try:
                return work(job)
            finally:
                current_scope.reset(token)

        async def run_async(job: Job[Any]) -> Any:
            current_scope.set(scope(job))
            return await work(job)

        return replace(step, run=run_async if step.runs_on == "async" else run)
