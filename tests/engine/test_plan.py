"""Fusing steps changes where they run, and nothing else."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncloader._engine.context import RunContext
from asyncloader._engine.counters import Counters
from asyncloader._engine.executors import Executors
from asyncloader._engine.job import STAGES, Step
from asyncloader._engine.plan import describe, plan
from asyncloader._engine.prefetcher import Prefetcher

JOBS, SIZE = 7, 2


def step(stage, runs_on, width=None, **more):
    return Step(stage, print, runs_on, width, **more)


@pytest.mark.parametrize(
    ("steps", "printed"),
    [
        (
            [step("fetch", "threads", 4), step("collate", "threads"), step("transfer", "inline")],
            "fetch+collate+transfer (4 threads)",
        ),
        (
            [step("fetch", "threads", 4), step("collate", "threads", 1)],
            "fetch (4 threads) | collate (1 thread)",
        ),
        (
            [step("fetch", "async", 8, each=True), step("collate", "threads")],
            "fetch (8 coroutines) | collate (2 threads)",
        ),
        (
            [step("collate", "threads"), step("transfer", "copy", 1, label="cuda:0")],
            "collate (2 threads) | transfer (cuda:0)",
        ),
        ([step("sampler", "inline", 1), step("fetch", "loop")], "sampler+fetch (loop)"),
        (
            [step("fetch", "loop", user_code=True), step("collate", "loop", user_code=True)],
            "fetch (loop) | collate (loop)",
        ),
        (
            [step("fetch", "async", 4), step("collate", "async", 4)],
            "fetch (4 coroutines) | collate (4 coroutines)",
        ),
    ],
)
def test_steps_fuse_only_where_each_keeps_its_executor_and_width(steps, printed):
    assert describe(plan(steps, 2)) == printed


def start(job):
    job.end, job.size = job.number >= JOBS, SIZE
    return [[] for _ in range(SIZE)]


def signing(number, stage, runs_on, width, failures):
    """A step that adds its number to each sample, unless it is to fail for that job."""

    def sign(job, offset=None):
        for sample in range(SIZE) if offset is None else [offset]:
            if (job.number, number) in failures:
                raise ValueError(job.number, number)
            job.value[sample].append(number)
        return job.value

    async def sign_later(job, offset=None):
        await asyncio.sleep(0)
        return sign(job, offset)

    if runs_on in ("async", "each"):
        return Step(stage, sign_later, "async", width or 1, each=runs_on == "each")
    return Step(stage, sign, runs_on, width)


async def outcomes(steps, *, fuse, prefetch):
    executors, loop, seen = Executors(), asyncio.get_running_loop(), []
    context = RunContext(
        Counters(), lambda job, step, _: f"in {step.stage}", loop, on_callers_loop=True
    )
    run = Prefetcher(plan(steps, 2, fuse=fuse), context, executors, prefetch=prefetch, timeout=10)
    run.start()
    try:
        while (job := await run.next()) is not None:
            if job.error:
                return [*seen, (job.error.args, job.error.__notes__)]
            seen.append(job.value)
        return seen
    finally:
        context.stop()
        await executors.aclose(list)


@settings(max_examples=120)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(STAGES[1:]),
            st.sampled_from(["inline", "loop", "threads", "async", "each", "copy"]),
            st.sampled_from([None, 1, 3]),
        ),
        min_size=1,
        max_size=5,
    ),
    st.sets(st.tuples(st.integers(0, JOBS - 1), st.integers(0, 4)), max_size=3),
    st.integers(1, 5),
)
def test_any_plan_gives_the_same_batches_and_errors_fused_or_not(shapes, failures, prefetch):
    shapes.sort(key=lambda shape: STAGES.index(shape[0]))
    steps = [Step("sampler", start, "inline", 1)]
    steps += [signing(number, *shape, failures) for number, shape in enumerate(shapes)]
    first = min((failure for failure in failures if failure[1] < len(shapes)), default=None)
    expected = [[list(range(len(shapes)))] * SIZE] * (first[0] if first else JOBS)
    if first:
        expected.append((first, [f"asyncloader: raised in {shapes[first[1]][0]}"]))
    for fuse in (True, False):
        assert asyncio.run(outcomes(steps, fuse=fuse, prefetch=prefetch)) == expected
