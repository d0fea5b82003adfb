import functools
import time

import pytest

import asyncloader as al
from tests.pipeline.support import same


def test_each_step_has_a_row_that_counts_over_all_loops(front):
    def twice(number):
        return [number, number]

    pipeline = al.Pipeline(range(10)).map(same).filter(functools.partial(max, 0)).flat_map(twice)
    pipeline = front.own(pipeline.map(same, concurrency=3).batch(4).map(same, in_order=False))
    assert pipeline.stats().bottleneck == "consumer"
    front.take(pipeline), front.take(pipeline)
    stats = pipeline.stats()
    assert [(name, row.items, row.batches) for name, row in stats.stages.items()] == [
        ("source", 20, 20),
        ("same", 20, 20),
        ("max", 18, 18),
        ("twice", 36, 36),
        ("same#2", 36, 36),
        ("batch", 36, 10),
        ("same#3", 36, 10),
    ]
    assert (stats.items, stats.batches) == (36, 10)
    assert all(row.busy > 0 and row.queue_depth == 0 for row in stats.stages.values())
    assert "same#2 (3 threads) | batch" in str(stats)


@pytest.mark.parametrize("slow", ["source", "decode", "split", "consumer"])
def test_the_bottleneck_is_the_slow_step(front, slow):
    def pause(name):
        time.sleep(0.02 * (name == slow))

    def read():
        for number in range(8):
            pause("source")
            yield number

    def decode(number):
        pause("decode")
        return number

    def split(number):
        pause("split")
        yield number

    pipeline = front.own(al.Pipeline(read()).map(decode).flat_map(split).batch(2))
    for _ in front.iter(pipeline):
        for _ in range(3):
            pause("consumer")
    assert pipeline.stats().bottleneck == slow


def test_a_limit_that_leaves_workers_idle_is_named(front):
    pipeline = front.own(al.Pipeline([0.02] * 8, 1).map(time.sleep, concurrency=8))
    front.take(pipeline)
    assert "raise max_in_flight (now 1)" in pipeline.stats().advice
