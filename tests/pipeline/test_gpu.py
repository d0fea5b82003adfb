"""`to("cuda")` on the simulator."""

import numpy as np
import pytest

import asyncloader as al
from tests.pipeline.support import same
from tests.placement.cuda.contract import (
    SIZE,
    each_its_own,
    numbered,
    on_gpu,
    seen_by_a_slow_consumer,
)

PIPELINES = {
    "batch": lambda gpu: al.Pipeline(numbered(12)).batch(SIZE).to("cuda", backend=gpu.backend),
    "item": lambda gpu: al.Pipeline(np.split(numbered(12), 12)).to("cuda", backend=gpu.backend),
    "then map": lambda gpu: PIPELINES["batch"](gpu).map(same, in_order=False).filter(len_of),
    "pipeline": lambda gpu: al.Pipeline(PIPELINES["batch"](gpu)),
    "loader": lambda gpu: al.Pipeline(on_gpu(gpu, numbered(12))).map(same),
}


def len_of(batch):
    return batch.shape[0]


@pytest.mark.parametrize("backend", ["cupy", "torch"])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_queued_kernel_sees_its_own_batch(gpu, name):
    seen, _ = seen_by_a_slow_consumer(gpu, PIPELINES[name](gpu))
    assert seen == each_its_own(12)


@pytest.mark.parametrize("backend", ["cupy", "torch"])
@pytest.mark.parametrize("name", PIPELINES)
def test_the_consumers_own_stream_is_fenced(gpu, name):
    with gpu.using(gpu.stream()):
        seen, _ = seen_by_a_slow_consumer(gpu, PIPELINES[name](gpu))
    assert seen == each_its_own(12)


async def test_only_kept_items_are_copied(gpu):
    rows = al.Pipeline(np.arange(6.0).reshape(6, 1)).filter(lambda row: row[0] % 2)
    async with rows.to(device="cuda", dtype="float32") as pipeline:
        items = [item async for item in pipeline]
    assert all(gpu.is_on_device(item) and item.dtype == np.float32 for item in items)
    assert [gpu.read(item).tolist() for item in items] == [[1], [3], [5]]
    assert len(gpu.simulator.copies) == 3
