"""Loading the next batch without moving the loader."""

import asyncio
from collections.abc import Sequence
from typing import Any

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.prefetcher import Prefetcher
from asyncloader._loader.core import LoaderCore
from asyncloader._order.iterable import BufferedIterator
from asyncloader._placement.steps import receive
from asyncloader._steps import plan_checks, sampling
from asyncloader._steps.skip import BadSample
from asyncloader.errors import UsageError


async def peek(
    core: LoaderCore, size: int | None, ahead: int = 0, bad: Sequence[BadSample] = ()
) -> Any:
    """A run of one job. `ahead` steps have been passed over, which held only the `bad` samples."""
    plan_checks.check_batch_size(core.builder, size)
    caller, live = asyncio.get_running_loop(), core.live
    if live:
        start, order, step = live.start, live.order, core.cursor.step
        loop = live.jobs.context.loop or core.loop_for(caller)
        if not isinstance(order, BufferedIterator):
            start = core.cursor.current()
            order, step = core.order.iterator(start), 0
    else:
        start, loop, step = core.updated_cursor().next_start(), core.loop_for(caller), 0
        order = core.order_from(start, loop)
        core.peeked = order if isinstance(order, BufferedIterator) else None
    explain = core.builder.labels.explain
    context = RunContext(Counters(), explain, loop, on_callers_loop=loop is caller)
    first = sampling.peek_step(core.builder, order, step + ahead, size)
    segments, timeout = core.plan(first, start.epoch, context), core.options.timeout
    jobs = Prefetcher(segments, context, core.executors, prefetch=1, timeout=timeout, limit=1)
    core.peeks.add(context)
    try:
        jobs.start()
        job = await jobs.next()
        if live and order is live.order and live.jobs.context.stopped and not context.stopped:
            return await peek(core, size)  # the loop ended meanwhile, and its pass with it
        if job is None and context.stopped:
            reason = f"peek() was cut short, because {context.stop_reason}."
            raise UsageError(reason) from context.stop_cause
        if job is None:
            raise UsageError("There is no batch to peek at: the epoch is empty.")
        if job.error is not None:
            raise job.error
        bad = [*bad, *job.skipped]
        if (error := core.skips.over_limit(bad)) is not None:
            raise error
        return await peek(core, size, ahead + 1, bad) if job.dropped else receive(job)
    finally:
        context.stop()
        core.peeks.discard(context)
