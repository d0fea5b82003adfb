"""Errors in the source and in the steps."""

import asyncio
import gc
import weakref

import pytest

import asyncloader as al
from tests.loader.support import failing, notes, saved
from tests.pipeline.support import STEPS, AsyncStream, Stream, numbers, same, same_async


class Abort(BaseException):
    pass


class Empty(Exception):
    def __len__(self):
        return 0


class Listed(list):
    def __init__(self, length, read):
        super().__init__(range(length))
        self.read = read

    def __getitem__(self, index):
        return self.read(index)


def awaiting(read):
    async def call(item):
        return read(item)

    return call


PLACES = {
    "sequence": lambda read: al.Pipeline(Listed(20, read)),
    "stream": lambda read: al.Pipeline(Stream(20, read)),
    "async stream": lambda read: al.Pipeline(AsyncStream(20, read)),
    "loader": lambda read: al.Pipeline(al.DataLoader(range(20), None, transform=read)),
    "map": lambda read: al.Pipeline(range(20)).map(read, concurrency=3),
    "async map": lambda read: al.Pipeline(range(20)).map(awaiting(read), concurrency=3),
    "filter": lambda read: al.Pipeline(range(20)).filter(lambda item: read(item) >= 0),
}


@pytest.mark.parametrize("kind", [ValueError, TimeoutError, Empty, Abort, SystemExit])
@pytest.mark.parametrize("place", PLACES)
def test_an_error_arrives_as_itself_after_all_earlier_items(front, place, kind):
    pipeline = front.own(PLACES[place](failing(7, kind)).batch(3, max_delay=3600).map(same))
    seen, error = front.until_error(pipeline, kind)
    assert seen == [[0, 1, 2], [3, 4, 5], [6]]
    assert type(error) is kind
    assert notes(error).count("at item 7 of its source") == 1


@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
@pytest.mark.parametrize("place", PLACES)
def test_an_error_that_looks_like_the_end_is_a_runtime_error(front, place, kind):
    seen, _ = front.until_error(front.own(PLACES[place](failing(4, kind)).batch(2)), RuntimeError)
    assert seen == [[0, 1], [2, 3]]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("place", PLACES)
def test_a_state_saved_after_an_error_goes_on_from_the_failed_item(place, step):
    with STEPS[step](PLACES[place](failing(7, OSError, times=1))) as pipeline:
        seen = []
        with pytest.raises(OSError):
            seen.extend(pipeline)
        assert sorted(numbers(seen)) == list(range(7))
        pipeline.load_state_dict(saved(pipeline))
        assert sorted(numbers(list(pipeline))) == list(range(7, 20))


def test_out_of_order_an_error_still_follows_the_earlier_items(front):
    read = failing(7, OSError, times=1)
    pipeline = front.own(al.Pipeline(range(30)).map(read, concurrency=4, in_order=False).batch(2))
    seen, _ = front.until_error(pipeline, OSError)
    assert set(range(7)) <= set(numbers(seen))
    pipeline.load_state_dict(saved(pipeline))
    assert sorted(numbers(seen + front.take(pipeline))) == list(range(30))


def test_drop_last_keeps_the_items_before_an_error_for_the_resume(front):
    pipeline = al.Pipeline(range(7)).map(failing(4, OSError, times=1)).batch(3, drop_last=True)
    assert front.until_error(front.own(pipeline), OSError)[0] == [[0, 1, 2]]
    pipeline.load_state_dict(saved(pipeline))
    assert front.take(pipeline) == [[3, 4, 5]]


def test_after_an_error_the_iterator_is_closed_and_a_new_loop_starts_afresh(front):
    pipeline = front.own(al.Pipeline(range(3)).map(failing(0, OSError, times=1)))
    items = front.iter(pipeline)
    with pytest.raises(OSError, match=r"step 1, map\(read\), at item 0"):
        next(items)
    with pytest.raises(al.LoaderError, match="it raised an error"):
        next(items)
    assert front.take(pipeline) == [0, 1, 2]


def test_a_lambda_that_returns_a_coroutine_is_told_the_fix(front):
    pipeline = front.own(al.Pipeline([1]).map(lambda item: same_async(item)))
    assert "async def" in str(front.until_error(pipeline, TypeError)[1])


@pytest.mark.parametrize("place", PLACES)
def test_an_error_does_not_keep_the_pipeline_alive(place):
    def fail():
        pipeline = PLACES[place](failing(1, OSError)).batch(2)
        try:
            list(pipeline)
        except OSError:
            return weakref.ref(pipeline)

    reference = fail()
    gc.collect()
    assert reference() is None
