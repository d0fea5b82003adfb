"""The steps of an epoch whose fetching and collating happen in other processes."""

import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

from asyncloader._engine.context import RunContext
from asyncloader._engine.job import ExecutorKind, Job, Step
from asyncloader._order.base import BatchItems
from asyncloader._placement.copies import copying
from asyncloader._placement.placement import Placement
from asyncloader._placement.steps import transfer_step
from asyncloader._steps.builder import StepBuilder
from asyncloader._steps.options import Options
from asyncloader._steps.ray_executor import RayExecutor
from asyncloader._steps.source import Source
from asyncloader._steps.user_calls import UserCalls
from asyncloader._util.cores import own_cores
from asyncloader._util.exceptions import summary
from asyncloader._workers import pickling
from asyncloader._workers.core import Task, WorkerSpec
from asyncloader._workers.pool import DEPTH, Answer, Exchange, WorkerPool
from asyncloader._workers.process.pool import ProcessPool
from asyncloader._workers.ray.pool import ActorPool
from asyncloader.errors import WorkerError
from asyncloader.samplers._shard import Shard


def choose(source: Source, options: Options, placement: Placement) -> StepBuilder:
    """Decide whether the user's code runs in this process."""
    executor = options.executor
    if executor is None and source.is_torch and options.num_workers:
        functions = options.transform or options.collate_fn or options.batch_transform
        executor = "process" if source.readers or functions else None
    if executor in (None, "thread") or options.num_workers == 0:
        return StepBuilder(source, options, placement)
    count = options.num_workers or own_cores()
    if isinstance(executor, RayExecutor):
        count = executor.num_actors or count
        pool: WorkerPool = ActorPool(executor, count)
    else:
        pins = placement.gpus and not placement.host_is_bounded
        pool = ProcessPool(count, placement.gpus[0] if pins else None)
    return WorkerStepBuilder(
        source, replace(options, num_workers=count, executor=executor), placement, pool
    )


class WorkerStepBuilder(StepBuilder):
    """The order, a stream's reader and the placement options stay in this process."""

    def __init__(
        self, source: Source, options: Options, placement: Placement, pool: WorkerPool
    ) -> None:
        super().__init__(source, options, placement)
        self.executor = options.executor
        self._pool = pool
        # Not in the steps, which the last loop keeps: an exchange holds a copy of the dataset.
        self._opened = weakref.WeakKeyDictionary[RunContext, Exchange]()
        self.prepare = list if source.readers is None else len
        self._theirs = replace(
            options,
            shuffle=False,
            sampler=None if options.sampler is None else (),
            batch_sampler=None if options.batch_sampler is None else (),
            shard=Shard(0, 1),
            num_workers=0,
            executor=None,
            batch_transform=tuple(self._batch_functions),
            dtype=None,
            device=None,
            backend=None,
            memory=None,
            device_memory=None,
        )

    def release(self) -> list[threading.Thread]:
        self._opened.clear()
        return [*self._pool.close(), *super().release()]

    def abandon(self) -> None:
        self._pool.dismiss()
        super().abandon()

    def steps(self, calls: UserCalls, *, bundled: bool = False) -> list[Step]:
        self.placement.refresh()
        pool, lock = self._pool, threading.Lock()
        stream = self.source.readers is None

        def fetch(job: Job) -> None:
            with lock:
                if calls.context.stopped:  # it must not start workers after `close`
                    return
                if (exchange := self._opened.get(calls.context)) is None:
                    dataset = None if stream else self.source.dataset
                    spec = WorkerSpec(dataset, self._theirs, calls.substitutes)
                    exchange = self._opened[calls.context] = pool.open(spec)
            draw: BatchItems = job.request.batch
            sent = BatchItems(
                job.value if stream else draw.items, draw.position, draw.stride, draw.after
            )
            _take(job, exchange(_packed(Task(calls.epoch, sent)), job, calls.context), calls)

        def adopt(job: Job) -> None:
            batch, pinned = job.value
            ours = None if bounded else pinned
            job.value = self.placement.adopt(batch, numbers=not self.options.batched, ours=ours)

        bounded = self.placement.host_is_bounded
        runs_on: ExecutorKind = "threads" if bounded else "remote"
        steps = [
            Step("fetch", fetch, "remote", DEPTH * pool.count, where=str(pool), times_itself=True),
            Step("collate", adopt, runs_on, 1 if bounded else None, awaits_memory=bounded),
            transfer_step(self.placement),
        ]
        if stream and not self.options.batched:  # the reader may reuse its buffers
            steps.insert(0, copying(Step("fetch", id, "inline"), self.placement.scratch))
        return steps


def _packed(task: Task) -> bytes:
    try:
        data: bytes = pickling.pack(task).data
    except Exception as error:
        raise WorkerError(
            f"These samples cannot be pickled, so they cannot go to a worker ({summary(error)}). "
            'Let the stream yield arrays and plain values, or pass executor="thread".'
        ) from error
    return data


def _take(job: Job, answer: Answer, calls: UserCalls) -> None:
    """Make a worker's result the job's own."""
    result = answer.result
    for stage, began, ended in result.spans:
        calls.context.counters.stages[stage].busy += ended - began
        calls.context.counters.span(stage, began, ended, job, f"worker {answer.worker}")
    job.value, job.skipped = (result.value, answer.pinned), result.skipped
    if result.mended:
        indices, rows = result.mended
        draw = job.request.batch if indices is None else job.request.batch._replace(items=indices)
        job.request = job.request._replace(batch=draw, rows=rows)
        job.size = len(rows)
    job.void = result.void
    if result.error is not None:
        job.value = None
        job.progress = SimpleNamespace(stage=result.stage, offset=result.offset)
        raise result.error
