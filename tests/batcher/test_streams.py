"""`stream`, with models that are plain and async generators."""

import asyncio
import contextlib
import itertools
import threading

import numpy as np
import pytest

import asyncloader as al
from asyncloader._batcher.replies import MAX_UNREAD
from asyncloader.errors import DataError, UsageError
from tests.batcher.support import as_async, counts, double, outcomes, read
from tests.loader.support import PATIENCE, other_tasks, our_threads, soon


@pytest.fixture(params=["plain", "async"])
def kind(request):
    """Turns a generator function into a model of either kind."""
    return as_async if request.param == "async" else lambda model: model


def count_up(batch):
    for step in itertools.count():
        yield [100 * n + step if step < n else StopIteration for n in batch.tolist()]


def streamed(run, model, samples, **options):
    async def main():
        async with al.Batcher(model, **options) as batcher:
            results = await outcomes(read(batcher.stream(sample)) for sample in samples)
        assert not other_tasks()
        return results, counts(batcher), batcher.stats().batch_sizes

    return run(main())


def test_each_stream_has_its_own_pieces_and_its_own_end(run, kind):
    results, counted, sizes = streamed(run, kind(count_up), [2, 0, 3])
    assert results == [[200, 201], [], [300, 301, 302]]
    assert (counted, sizes) == ({"answered": 3}, {3: 1})


def test_pieces_are_copied_and_may_have_fields(run, kind):
    def model(batch):
        buffer = np.zeros((len(batch), 1), int)
        for step in range(50):
            buffer[:, 0] = batch + step
            yield {"row": buffer, "text": ["a", StopIteration if step == 2 else "b"]}

    (first, second), *_ = streamed(run, kind(model), [0, 100])
    assert [piece["row"][0] for piece in first] == list(range(50))
    assert [(piece["row"][0], piece["text"]) for piece in second] == [(100, "b"), (101, "b")]


def test_a_function_that_returns_a_generator_streams_too(run):
    assert streamed(run, lambda batch: count_up(batch), [1])[0] == [[100]]


def test_an_error_before_the_first_piece_is_isolated(run, kind):
    def model(batch):
        yield [6 // n for n in batch.tolist()]

    (first, [error], third), *_ = streamed(run, kind(model), [1, 0, 2])
    assert (first, type(error), third) == ([6], ZeroDivisionError, [3])


def test_a_later_error_reaches_the_open_streams_after_their_pieces(run, kind):
    def model(batch):
        yield [1, StopIteration(), KeyError("mine"), 4]
        yield [1]

    results, counted, sizes = streamed(run, kind(model), range(4))
    assert [list(map(type, pieces)) for pieces in results] == [
        [int, DataError],
        [],
        [KeyError],
        [int, DataError],
    ]
    assert (counted, sizes) == ({"answered": 1, "failed": 3}, {4: 1})


async def test_the_wrong_kind_of_call_is_explained_and_harms_nobody(kind):
    async with al.Batcher(kind(count_up)) as batcher:
        error, pieces = await outcomes([batcher(1), read(batcher.stream(1))])
        assert type(error) is UsageError and "batcher.stream" in str(error) and pieces == [100]
    async with al.Batcher(double) as batcher:
        answer, [error] = await outcomes([batcher(1), read(batcher.stream(1))])
        assert type(error) is UsageError and "await batcher" in str(error) and answer == 2
    async with al.Batcher(lambda batch: as_async(count_up)(batch)) as batcher:
        assert "generator function itself" in str(*await read(batcher.stream(1)))


async def test_the_model_is_closed_when_the_last_caller_has_left(kind):
    closed = threading.Event()

    def model(batch):
        try:
            yield from count_up(batch)
        finally:
            closed.set()

    async with al.Batcher(kind(model)) as batcher:
        first, second = batcher.stream(10**6), batcher.stream(10**7)
        await outcomes([anext(first), anext(second)])
        await first.aclose()
        async for piece in second:
            if piece == 10**9 + 50:
                break
        assert not closed.is_set()
        del second
        await soon(closed.is_set)
    assert counts(batcher) == {"cancelled": 2}


async def test_an_async_model_is_cancelled_when_all_have_left_and_may_clean_up():
    events = []

    async def model(batch):
        try:
            events.append("began")
            await asyncio.Future()
            yield batch
        finally:
            await asyncio.sleep(0.001)
            events.append("cleaned")

    async with al.Batcher(model) as batcher:
        reader = asyncio.create_task(read(batcher.stream(1)))
        await soon(lambda: events)
        reader.cancel()
        await soon(lambda: events == ["began", "cleaned"])
    assert counts(batcher) == {"cancelled": 1}


async def test_a_slow_reader_is_cut_off_and_holds_up_nobody(kind):
    length = 3 * MAX_UNREAD
    async with al.Batcher(kind(count_up)) as batcher:
        slow = batcher.stream(length)
        first, quick = await outcomes([anext(slow), read(batcher.stream(length))])
        *pieces, error = await read(slow)
    assert quick == list(range(100 * length, 101 * length))
    assert [first, *pieces] == quick[: MAX_UNREAD + 1] and type(error) is al.Overloaded
    assert counts(batcher) == {"answered": 1, "rejected": 1}


async def test_closing_lets_a_stream_finish_or_fails_it(kind):
    before = our_threads()
    for timeout, length in [(None, 500), (PATIENCE, 500), (0, 10**6)]:
        batcher = al.Batcher(kind(count_up))
        async with contextlib.aclosing(batcher.stream(length)) as stream:
            await anext(stream)
            pieces, _ = await outcomes([read(stream), batcher.aclose(timeout)])
        assert type(pieces[-1]) is UsageError if timeout == 0 else len(pieces) == length - 1
        assert not other_tasks() and our_threads() <= before
