"""The steps of an epoch whose fetching and collating happen in other processes."""

import functools
import threading
from dataclasses import replace
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import ExecutorKind, Job, Progress, Step
from asyncloader._order.base import BatchItems
from asyncloader._placement.batch_plan import HostBatch
from asyncloader._placement.copies import copying
from asyncloader._placement.placement import Placement
from asyncloader._steps.builder import StepBuilder
from asyncloader._steps.options import Executor, Function, Options
from asyncloader._steps.ray_executor import RayExecutor
from asyncloader._steps.source import Source
from asyncloader._steps.user_calls import UserCalls
from asyncloader._util.cores import own_cores
from asyncloader._workers.core import Task, WorkerSpec
from asyncloader._workers.pool import DEPTH, Answer, WorkerPool
from asyncloader._workers.process.pool import ForkPool, ProcessPool
from asyncloader._workers.ray.pool import ActorPool
from asyncloader.samplers._shard import Shard

_STREAM_ITEM = Step("fetch", lambda job: job.value, "inline", reuses_buffers=True)


def choose_builder(source: Source, options: Options, placement: Placement) -> StepBuilder:
    """Decide whether the user's code runs in this process."""
    executor = options.executor
    if executor is None and source.is_torch and options.num_workers:
        functions = options.transform or options.collate_fn or options.batch_transform
        executor = "process" if source.readers or functions else None
    if executor in (None, "thread") or options.num_workers == 0:
        return StepBuilder(source, options, placement)
    pins = placement.gpus and not placement.host_is_bounded
    pool = worker_pool(executor, options.num_workers, placement.gpus[0] if pins else None)
    return WorkerStepBuilder(
        source, replace(options, num_workers=pool.count, executor=executor), placement, pool
    )


def worker_pool(executor: Executor, num_workers: int | None, gpu: int | None) -> WorkerPool:
    count = num_workers or own_cores()
    if isinstance(executor, RayExecutor):
        return ActorPool(executor, executor.num_actors or count)
    return (ForkPool if executor == "fork" else ProcessPool)(count, gpu)


def worker_options(options: Options, batch_transform: tuple[Function, ...]) -> Options:
    """The options without what stays in the loader's process."""
    return replace(
        options,
        shuffle=False,
        sampler=None if options.sampler is None else (),
        batch_sampler=None if options.batch_sampler is None else (),
        shard=Shard(0, 1),
        num_workers=0,
        executor=None,
        batch_transform=batch_transform,
        dtype=None,
        device=None,
        backend=None,
        memory=None,
        device_memory=None,
    )


class WorkerStepBuilder(StepBuilder):
    """The order, a stream's reader and the placement options stay in this process."""

    def __init__(
        self, source: Source, options: Options, placement: Placement, pool: WorkerPool
    ) -> None:
        super().__init__(source, options, placement)
        self.executor = options.executor
        self.only_gathers = False
        self._pool = pool
        self.prepare = list if source.readers is None else len
        self._worker_options = worker_options(options, tuple(self._batch_functions))

    def release(self) -> list[threading.Thread]:
        return [*self._pool.close(), *super().release()]

    def abandon(self) -> None:
        self._pool.dismiss()
        super().abandon()

    def steps(self, calls: UserCalls) -> list[Step]:
        pool, context, stream = self._pool, calls.context, self.source.readers is None
        dataset = None if stream else self.source.dataset
        opened = pool.opener(WorkerSpec(dataset, self._worker_options, calls.substitutes), context)

        def fetch(job: Job[Any]) -> Answer | None:
            if (exchange := opened()) is None:
                return None
            batch: BatchItems = job.request.batch
            items = job.value if stream else batch.items
            task = Task(calls.epoch, batch._replace(items=items, source_state=None, skipped=()))
            return _accept(exchange(task, job, context), job, context)

        def adopt(job: Job[Answer]) -> HostBatch:
            batch, ours = job.value.result.value, None if bounded else job.value.pinned
            return self.placement.adopt(batch, numbers=not self.options.batched, ours=ours)

        bounded = self.placement.host_is_bounded
        runs_on: ExecutorKind = "threads" if bounded else "remote"
        steps = [
            Step(
                "fetch", fetch, "remote", DEPTH * pool.count, label=str(pool), timed_elsewhere=True
            ),
            Step("collate", adopt, runs_on, 1 if bounded else None, awaits_memory=bounded),
            self._transfer(),
        ]
        if stream and not self.options.batched:  # the reader may reuse its buffers
            steps.insert(0, copying(_STREAM_ITEM, self.placement.scratch))
        return steps


def _accept(answer: Answer, job: Job[Any], context: RunContext) -> Answer:
    """Apply to the job what the worker did to its own copy of it."""
    result = answer.result
    for stage, began, ended in result.spans:
        context.counters.worker_span(stage, began, ended, job, answer.worker)
    job.skipped, job.dropped = [*job.skipped, *result.skipped], result.dropped
    if result.kept:
        indices, rows = result.kept
        batch = job.request.batch if indices is None else job.request.batch._replace(items=indices)
        job.request, job.size = job.request._replace(batch=batch, rows=rows), len(rows)
    if result.error is not None:
        job.value = None
        job.progress = functools.partial(Progress, result.offset, result.stage)
        raise result.error
    return answer
