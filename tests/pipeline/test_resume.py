"""`state_dict` counts what left the last stage."""

import asyncio
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader._order.state_packing import unpack
from tests.loader.support import PATIENCE, Gate, saved
from tests.pipeline.support import (
    FRONTS,
    SOURCES,
    STEPS,
    Driver,
    Stream,
    as_promised,
    build,
    numbers,
    same,
    uneven,
)


@settings(max_examples=300)
@given(
    front=st.sampled_from(FRONTS),
    source=st.sampled_from(list(SOURCES)),
    length=st.integers(1, 40),
    steps=st.lists(st.sampled_from(list(STEPS)), max_size=3),
    sieve=st.booleans(),
    stops=st.lists(st.tuples(st.integers(0, 5), st.booleans(), st.booleans()), max_size=4),
)
def test_any_chain_of_resumes_gives_each_item_once(front, source, length, steps, sieve, stops):
    with Driver(front) as driver:
        pipeline, expected = build(source, length, steps, sieve)
        driver.own(pipeline)
        seen = []
        for count, after_break, afresh in [*stops, (None, True, False)]:
            items = driver.iter(pipeline)
            seen += itertools.islice(items, count)
            if after_break:
                items = None
            state = saved(pipeline)
            if len(numbers(seen)) >= len(expected):
                break
            if afresh:
                pipeline = driver.own(build(source, length, steps, sieve)[0])
            pipeline.load_state_dict(state)
            assert saved(pipeline) == state
    assert as_promised(seen, steps) == expected


def shuffled(**options):
    return al.DataLoader(np.arange(12), 2, shuffle=True, seed=3, **options)


def epoch(number):
    with shuffled() as loader:
        loader.set_epoch(number)
        return [batch.tolist() for batch in loader]


def test_a_state_saved_on_a_loaders_last_item_starts_the_next_epoch(front):
    first, second = (front.own(al.Pipeline(shuffled()).map(same)) for _ in range(2))
    assert front.take(first, 6) == epoch(0)
    assert saved(first)["position"] == 0
    second.load_state_dict(saved(first))
    assert front.take(second) == epoch(1)


def test_a_state_saved_on_a_lists_last_item_starts_it_again(front):
    pipeline = front.own(al.Pipeline([0, 1, 2, 3]).batch(2))
    front.take(pipeline, 2)
    pipeline.load_state_dict(saved(pipeline))
    assert front.take(pipeline) == [[0, 1], [2, 3]]


def test_a_loop_after_a_break_is_the_next_epoch(front):
    pipeline = front.own(al.Pipeline(shuffled()).map(same))
    assert [front.take(pipeline, 1) for _ in range(3)] == [epoch(n)[:1] for n in range(3)]


def test_a_state_saved_between_loops_follows_set_epoch(front):
    pipeline = front.own(al.Pipeline(loader := shuffled()))
    front.take(pipeline)
    loader.set_epoch(5)
    pipeline.load_state_dict(saved(pipeline))
    assert front.take(pipeline) == epoch(5)


@pytest.mark.parametrize(("chosen", "left"), [(0, [0, 3, 4, 5]), (4, range(6))])
def test_set_epoch_keeps_a_restored_place_only_in_its_own_epoch(front, chosen, left):
    pipeline = front.own(al.Pipeline(loader := shuffled()).map(same, in_order=False))
    pipeline.load_state_dict(saved(pipeline) | {"done": [[1, 3]]})
    loader.set_epoch(chosen)
    assert front.take(pipeline) == [epoch(chosen)[number] for number in left]


def test_a_read_that_outlives_its_loop_does_not_move_a_restored_stream(front):
    with Gate(2) as gate:
        pipeline = front.own(al.Pipeline(Stream(5, gate)))
        items = front.iter(pipeline)
        assert next(items) == 0 and gate.reached.wait(PATIENCE)
        pipeline.load_state_dict(saved(pipeline))
    assert front.take(pipeline) == [1, 2, 3, 4]


@pytest.mark.parametrize("turns", range(1, 12))
async def test_a_loop_that_had_barely_begun_does_not_use_up_a_restored_place(turns):
    async with al.Pipeline(shuffled()) as pipeline:
        state = saved(pipeline)
        wait = asyncio.ensure_future(anext(iterator := aiter(pipeline)))
        for _ in range(turns):
            await asyncio.sleep(0)
        wait.cancel()
        pipeline.load_state_dict(state)
        await iterator.aclose()
        assert [batch.tolist() async for batch in pipeline] == epoch(0)


def test_items_that_overtook_stay_done_in_a_pipeline_that_keeps_order(front):
    pipeline = front.own(al.Pipeline(range(8)))
    pipeline.load_state_dict({"version": 1, "position": 0, "done": [[3, 6]], "source": None})
    assert front.take(pipeline, 1) == [0]
    pipeline.load_state_dict(saved(pipeline))
    assert front.take(pipeline) == [1, 2, 6, 7]


def test_a_loader_out_of_order_resumes_under_steps_in_order(front):
    first, second = (
        front.own(al.Pipeline(shuffled(transform=uneven, num_workers=3, in_order=False)).map(same))
        for _ in range(2)
    )
    seen = front.take(first, 2)
    second.load_state_dict(saved(first))
    assert sorted(seen + front.take(second)) == sorted(epoch(0))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        lambda: shuffled(in_order=False),
        lambda: al.Pipeline(range(12)).map(same, in_order=False),
        lambda: al.Pipeline(range(12)).batch(2, max_delay=0),
    ],
)
def test_a_place_that_depends_on_timing_twice_runs_but_cannot_be_saved(front, source, nested):
    pipeline = al.Pipeline(source()).map(same, in_order=False)
    pipeline = front.own(al.Pipeline(pipeline) if nested else pipeline)
    assert sorted(numbers(front.take(pipeline))) == list(range(12))
    with pytest.raises(al.LoaderError, match="Keep the map in order"):
        pipeline.state_dict()


def test_a_generator_cannot_go_back(front):
    pipeline = front.own(al.Pipeline(item for item in range(9)))
    front.take(pipeline, 1)
    with pytest.raises(al.LoaderError, match="generator has no state_dict"):
        pipeline.load_state_dict(saved(pipeline))


@pytest.mark.parametrize(
    ("source", "change", "message"),
    [
        ("list", {"version": 4}, "version 4"),
        ("list", {"position": -1}, "damaged"),
        ("list", {"position": "1"}, "damaged"),
        ("list", {"done": [[5, 4]]}, "damaged"),
        ("list", {"done": 3}, "damaged"),
        ("list", {"position": 41}, "item 41, but the source has 40"),
        ("list", {"done": [[30, 50]]}, "item 50, but the source has 40"),
        ("list", {"source": {"next": 1}}, "had a state of its own"),
        ("stream", {"source": None}, "had no state of its own"),
        ("loader", {"source": {"next": 1}}, "lacks version"),
        ("pipeline", {"source": {"next": 1}}, "not a pipeline's state"),
    ],
)
def test_a_refused_state_changes_nothing(source, change, message):
    with al.Pipeline(SOURCES[source](40)) as pipeline:
        first = next(items := iter(pipeline))
        with pytest.raises(al.LoaderError, match=message):
            pipeline.load_state_dict(unpack(saved(pipeline)) | change)
        assert numbers([first, *items]) == list(range(40))


STORED = json.loads(Path(__file__).with_name("states_v1.json").read_text())
STATES_V2 = json.loads(Path(__file__).with_name("states_v2.json").read_text())
STORED_PIPELINES = {
    "sequence": lambda: al.Pipeline(range(8)).batch(3),
    "stream": lambda: al.Pipeline(Stream(8)).batch(3),
    "loader": lambda: al.Pipeline(al.DataLoader(np.arange(8), 3)).map(same),
    "out of order": lambda: al.Pipeline(range(8)).map(same, in_order=False),
}


@pytest.mark.parametrize("name", STORED_PIPELINES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_still_loads(front, name, version):
    pipeline = front.own(STORED_PIPELINES[name]())
    pipeline.load_state_dict(STORED[name]["state"] if version == 1 else STATES_V2[name])
    assert front.take(pipeline) == STORED[name]["rest"]


@pytest.mark.parametrize("name", ["sequence", "stream", "loader"])
def test_a_state_is_written_as_version_2(front, name):
    pipeline = front.own(STORED_PIPELINES[name]())
    front.take(pipeline, 1)
    assert saved(pipeline) == STATES_V2[name]


def test_items_that_overtook_are_written_as_ranges(front):
    with Gate(1) as gate:
        pipeline = front.own(al.Pipeline(range(8)).map(gate, concurrency=2, in_order=False))
        assert sorted(front.take(pipeline, 4)) == [0, 2, 3, 4]
        assert saved(pipeline) == STATES_V2["out of order"]
