import asyncio
import itertools
import json
import threading
from pathlib import Path

import numpy as np
import pytest

import asyncloader as al
from asyncloader._order.state_packing import unpack
from asyncloader._pipeline.flatten import AHEAD
from asyncloader.errors import StateError
from tests.loader.support import PATIENCE, saved
from tests.pipeline.support import same

STATES_V3 = json.loads(Path(__file__).with_name("states_v3.json").read_text())


def asynchronous(generate):
    async def generate_async(item):
        generator = generate(item)
        try:
            for piece in generator:
                yield piece
        finally:
            generator.close()

    return generate_async


def awaited(function):
    async def call(item):
        return function(item)

    return call


@pytest.fixture(params=["plain", "async", "async from plain", "plain from async", "both async"])
def form(request):
    """Turns a generator function into each kind of function that `flat_map` takes."""
    return {
        "plain": same,
        "async": asynchronous,
        "async from plain": lambda generate: lambda item: asynchronous(generate)(item),
        "plain from async": awaited,
        "both async": lambda generate: awaited(asynchronous(generate)),
    }[request.param]


def test_an_endless_iterable_is_read_lazily_resumed_and_closed(front, form):
    made, opened, closed = [], [], []

    def endless(start):
        opened.append(start)
        try:
            for number in itertools.count(start):
                made.append(number)
                yield number
        finally:
            closed.append(start)

    pipeline = front.own(
        al.Pipeline([0, -(10**6), -(10**7)]).flat_map(form(endless), concurrency=2)
    )
    assert front.take(pipeline, 50) == list(range(50))
    assert len(made) <= 50 + 2 * AHEAD
    pipeline.load_state_dict(saved(pipeline))
    assert front.take(pipeline, 3) == [50, 51, 52]
    front.close(pipeline)
    assert sorted(closed) == sorted(opened) and -(10**7) not in opened


def test_an_error_comes_after_the_earlier_pieces_and_a_resume_goes_on_there(front, form):
    faults = [KeyError("once")]

    def generate(item):
        yield from (item, item + 1)
        if item == 10 and faults:
            raise faults.pop()
        yield item + 2

    pipeline = front.own(al.Pipeline([0, 10, 20]).flat_map(form(generate), concurrency=3))
    seen, error = front.until_error(pipeline, KeyError)
    assert seen == [0, 1, 2, 10, 11]
    assert "step 1, flat_map(" in error.__notes__[0] and "at item 1 " in error.__notes__[0]
    pipeline.load_state_dict(saved(pipeline))
    assert front.take(pipeline) == [12, 20, 21, 22]


def test_a_reused_buffer_is_copied(front, form):
    def generate(buffer):
        for _ in range(3):
            buffer += 1
            yield buffer

    pipeline = front.own(al.Pipeline([np.zeros(1, int)]).flat_map(form(generate)))
    assert [piece.tolist() for piece in list(front.iter(pipeline))] == [[1], [2], [3]]


def draw(_):
    return int(al.rng().integers(2**50))


def test_random_pieces_are_drawn_again_on_a_resume(front, form):
    def generate(_):
        for _ in range(al.rng().integers(2, 6)):
            yield al.rng().random()

    whole, first, second = (
        front.own(al.Pipeline(range(4)).flat_map(form(generate))) for _ in range(3)
    )
    whole.load_state_dict(saved(first))
    seen = front.take(first, 1)
    second.load_state_dict(saved(first))
    assert seen + front.take(second) == front.take(whole)


def test_the_draws_of_a_source_pipeline_are_repeated_too(front):
    whole, first, second = (
        front.own(al.Pipeline(al.Pipeline(range(4)).map(draw)).flat_map(lambda n: [n, n]))
        for _ in range(3)
    )
    whole.load_state_dict(saved(first))
    seen = front.take(first, 3)
    second.load_state_dict(saved(first))
    assert seen + front.take(second) == front.take(whole)


def test_new_pipelines_and_a_resume_without_a_seed_draw_new_numbers(front):
    first, second = (front.own(al.Pipeline(range(4)).map(draw)) for _ in range(2))
    drawn = front.take(first) + front.take(second)
    first.load_state_dict(saved(first))
    assert len({*drawn, *front.take(first)}) == 12


def test_iterables_are_drawn_side_by_side(front):
    together = threading.Barrier(3, timeout=PATIENCE)

    def generate(item):
        together.wait()
        yield item

    pipeline = front.own(al.Pipeline(range(6)).flat_map(generate, concurrency=3))
    assert front.take(pipeline) == list(range(6))


async def test_a_piece_does_not_wait_for_the_next_and_a_cancelled_wait_loses_none():
    inbox = asyncio.Queue()

    async def relay(_):
        while True:
            yield await inbox.get()

    async with al.Pipeline([0]).flat_map(relay) as pipeline:
        pieces = aiter(pipeline)
        for number in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(pieces), 0.002)
            inbox.put_nowait(number)
            assert await asyncio.wait_for(anext(pieces), PATIENCE) == number


def test_a_result_that_is_no_iterable_is_refused(front):
    _, error = front.until_error(front.own(al.Pipeline([1]).flat_map(same)), TypeError)
    assert "flat_map(same) needs an iterable" in str(error)


def test_a_later_error_names_the_piece(front):
    pipeline = front.own(al.Pipeline([[1], [2, 0]]).flat_map(same).map(lambda n: 1 // n))
    _, error = front.until_error(pipeline, ZeroDivisionError)
    assert "piece 1 of item 1" in error.__notes__[0]


def unbatched(size=4, **options):
    return al.Pipeline(range(8)).batch(size, collate_fn=list, **options).flat_map(same)


@pytest.mark.parametrize(
    "make",
    [
        lambda: unbatched(max_delay=0),
        lambda: al.Pipeline(range(8)).map(same, in_order=False).batch(4).flat_map(same),
        lambda: al.Pipeline(al.DataLoader(np.arange(8), 4, in_order=False)).flat_map(same),
    ],
)
def test_batches_that_depend_on_timing_are_split_but_no_state_is_saved(front, make):
    pipeline = front.own(make())
    assert sorted(front.take(pipeline)) == list(range(8))
    with pytest.raises(StateError, match="depends on timing"):
        pipeline.state_dict()


def test_a_state_from_inside_a_batch_needs_the_same_steps(front):
    front.take(first := front.own(unbatched()), 1)
    with pytest.raises(StateError, match="this pipeline has none"):
        al.Pipeline(range(8)).load_state_dict(saved(first))
    with pytest.raises(StateError, match="generator has no state_dict"):
        al.Pipeline(n for n in range(8)).flat_map(same).load_state_dict(saved(first))
    (other := front.own(unbatched(3))).load_state_dict(saved(first))
    assert "same steps and batch sizes" in str(front.until_error(other, StateError)[1])


@pytest.mark.parametrize("pieces", [3, [[[], [[0, 1]]]], [[[0], [[2, 1]]]], [[["0"], [[0, 1]]]]])
def test_damaged_pieces_are_refused(pieces):
    with pytest.raises(StateError, match="damaged"):
        unbatched().load_state_dict(unpack(saved(unbatched()), 3) | {"pieces": pieces})


def test_a_list_of_states_from_inside_an_iterable_is_refused(front):
    pipeline = front.own(al.Pipeline(al.DataLoader(np.arange(8), 4)).flat_map(same))
    front.take(pipeline, 1)
    with pytest.raises(StateError, match="inside an iterable"):
        pipeline.load_state_dict([saved(pipeline)])


def test_a_state_inside_an_iterable_is_stored_as_version_3(front, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda _: 7)
    front.take(first := front.own(unbatched()), 5)
    assert saved(first) == STATES_V3["inside"]["state"]
    (second := front.own(unbatched())).load_state_dict(STATES_V3["inside"]["state"])
    assert front.take(second) == STATES_V3["inside"]["rest"]


def test_a_stored_state_of_a_later_pass_draws_the_same(front):
    pipeline = front.own(al.Pipeline(range(4)).flat_map(lambda n: [draw(n)]))
    pipeline.load_state_dict(STATES_V3["second pass"]["state"])
    assert front.take(pipeline) == STATES_V3["second pass"]["rest"]


def test_a_dict_is_not_taken_for_a_list_of_its_keys(front):
    pipeline = al.Pipeline(range(2)).flat_map(lambda n: {"action": [n], "reward": [n]})
    with pytest.raises(TypeError, match="only its keys"):
        front.take(front.own(pipeline))


def test_a_dict_that_is_changed_and_yielded_again_arrives_as_it_was(front):
    def documents():
        document = {}
        for number in range(3):
            document["id"] = number
            yield document

    def chunks(document):
        for chunk in "ab":
            document["chunk"] = chunk
            yield document

    found = front.take(front.own(al.Pipeline(documents()).flat_map(chunks)))
    assert found == [{"id": number, "chunk": chunk} for number in range(3) for chunk in "ab"]
