"""What only streams and one-shot iterators need."""

import asyncio
import contextvars

import anyio
import numpy as np
import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import PATIENCE, Log, chunks, failing, other_tasks, soon


def one_shot(kind, length, read=kinds.same):
    stream = kind(length, read)
    return iter(stream) if kind is kinds.Stream else aiter(stream)


@pytest.mark.parametrize("kind", kinds.STREAMS)
def test_a_used_up_iterator_is_an_error_and_not_an_empty_epoch(front, kind):
    loader = front.loader(one_shot(kind, 3), 2)
    assert front.take(loader) == [[0, 1], [2]]
    assert "used up" in str(front.until_error(loader, al.LoaderError)[1])


@pytest.mark.parametrize("kind", kinds.STREAMS)
def test_short_epochs_go_on_through_an_iterator(front, kind):
    loader = front.loader(one_shot(kind, 99), 2)
    batches = [batch for _ in range(3) for _, batch in front.take(loader.epoch(2))]
    assert batches == chunks(range(12), 2)


@pytest.mark.parametrize("kind", kinds.STREAMS)
@pytest.mark.parametrize("then", ["nothing", "set_epoch", "failure"])
async def test_peek_takes_nothing_from_an_iterator(kind, then):
    transform = failing(1, OSError, times=then == "failure")
    async with al.DataLoader(one_shot(kind, 5), 2, transform=transform) as loader:
        if then == "failure":
            with pytest.raises(OSError, match="bad sample"):
                await loader.peek()
        assert (await loader.peek(3)).tolist() == [0, 1, 2]
        if then == "set_epoch":
            loader.set_epoch(4)
        assert [batch.tolist() async for batch in loader] == chunks(range(5), 2)


async def test_peek_takes_nothing_from_a_generator_of_indices():
    async with al.DataLoader(range(5), 2, sampler=(i for i in range(5))) as loader:
        assert (await loader.peek()).tolist() == [0, 1]
        assert [batch.tolist() async for batch in loader] == chunks(range(5), 2)


@pytest.mark.parametrize("in_a_loop", [False, True])
async def test_a_cancelled_peek_does_not_harm_the_stream(in_a_loop):
    reached, opened = asyncio.Event(), asyncio.Event()

    async def feed():
        for index in range(8):
            if index == 5:
                reached.set()
                await opened.wait()
            yield index

    async with al.DataLoader(feed(), 2, prefetch=1) as loader:
        batches = aiter(loader)
        seen = [(await anext(batches)).tolist()] if in_a_loop else []
        peek = asyncio.create_task(loader.peek(6))
        await reached.wait()
        peek.cancel()
        await asyncio.wait([peek])
        for _ in range(20):
            await asyncio.sleep(0)
        opened.set()
        assert seen + [batch.tolist() async for batch in batches] == chunks(range(8), 2)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("count", [None, 2])
async def test_one_task_enters_and_leaves_an_async_streams_scopes(background, count, caplog):
    connection, tasks, left = contextvars.ContextVar("connection"), set(), Log()

    class Feed:
        async def __aiter__(self):
            token = connection.set("open")
            try:
                async with anyio.create_task_group():
                    for index in range(12):
                        tasks.add((asyncio.current_task(), connection.get()))
                        yield index
            finally:
                connection.reset(token)
                left(True)

    async with al.DataLoader(Feed(), 2, prefetch=1, background=background) as loader:
        await loader.peek()
        seen = [batch.tolist() async for _, batch in loader.epoch(count)]
    assert seen == chunks(range(12), 2)[:count]
    assert (len(tasks), left, caplog.records) == (1, [True], [])


async def test_a_task_group_that_fails_inside_an_idle_stream_fails_the_loop():
    opened, failed = asyncio.Event(), asyncio.Event()

    async def heartbeat():
        await opened.wait()
        failed.set()
        raise ConnectionError("heartbeat lost")

    class Feed:
        async def __aiter__(self):
            async with asyncio.TaskGroup() as group:
                group.create_task(heartbeat())
                for index in range(99):
                    yield index

    async with al.DataLoader(Feed(), 2, prefetch=1) as loader:
        with pytest.RaisesGroup(ConnectionError):
            async for _ in loader:
                opened.set()
                await failed.wait()
                for _ in range(20):
                    await asyncio.sleep(0)


def test_a_pass_over_an_async_stream_ends_before_the_next_begins(front):
    events = Log()

    class Feed:
        async def __aiter__(self):
            events("open")
            try:
                for index in range(99):
                    await asyncio.sleep(0)
                    yield index
            finally:
                await asyncio.sleep(0.002)
                events("close")

    loader = front.loader(Feed(), 2)
    for _ in range(3):
        front.take(loader, 1)
    front.close(loader)
    assert events == ["open", "close"] * 3


@pytest.mark.parametrize("colour", ["plain", "async"])
@pytest.mark.parametrize("ending", ["close", "set_epoch", "drop"])
@pytest.mark.parametrize("background", [False, True])
async def test_a_pass_that_only_peek_began_is_closed(colour, ending, background):
    events = Log()

    def generate(self):
        events("open")
        try:
            yield from range(9)
        finally:
            events("close")

    async def agenerate(self):
        events("open")
        try:
            for index in range(9):
                yield index
        finally:
            await asyncio.sleep(0)
            events("close")

    methods = {"__iter__": generate} if colour == "plain" else {"__aiter__": agenerate}
    loader = al.DataLoader(type("Feed", (), methods)(), 2, background=background)
    await loader.peek()
    if ending == "set_epoch":
        loader.set_epoch(1)
        await loader.peek()
    if ending == "drop":
        del loader
        await soon(lambda: len(events) == 2 and not other_tasks())
    else:
        await loader.aclose()
    assert events == ["open", "close"] * (1 + (ending == "set_epoch"))
    assert not other_tasks()


@pytest.mark.parametrize("kind", kinds.STREAMS)
def test_a_stream_without_a_state_resumes_only_between_epochs(sync, kind):
    loader, resumed = sync.loader(kind(9), 2), sync.loader(kind(9), 2)
    sync.take(loader)
    resumed.load_state_dict(loader.state_dict())
    assert resumed.position == (1, 0)
    sync.take(loader, 1)
    with pytest.raises(al.LoaderError, match="load_state_dict"):
        resumed.load_state_dict(loader.state_dict())


async def test_a_full_batch_of_a_live_stream_does_not_wait_for_the_next_sample():
    feed = asyncio.Queue()

    async def live():
        while (sample := await feed.get()) is not None:
            yield sample

    async with al.DataLoader(live(), 1, timeout=PATIENCE) as loader:
        feed.put_nowait(1)
        async for batch in loader:
            feed.put_nowait(2 if batch[0] == 1 else None)
            assert loader.position == (0, batch[0])
        assert loader.position == (1, 0)


async def test_a_peek_that_outlasts_the_loop_shows_the_next_epoch():
    reached = asyncio.Event()

    class Feed:
        async def __aiter__(self):
            for index in range(8):
                if index == 5 and not reached.is_set():
                    reached.set()
                    await asyncio.Event().wait()
                yield index

    async with al.DataLoader(Feed(), 2, prefetch=1) as loader:
        async for _ in loader:
            peek = asyncio.create_task(loader.peek(4))
            await reached.wait()
            break
        assert (await peek).tolist() == [0, 1, 2, 3]


class Refilling(kinds.ResumableStream):
    """Writes every item into one array, and spoils it at the end."""

    def __iter__(self):
        buffer = np.zeros(2, np.int64)
        for buffer[:] in super().__iter__():
            yield {"values": buffer}
        buffer[:] = -1


class AsyncRefilling(kinds.AsyncResumableStream):
    async def __aiter__(self):
        for item in Refilling(self.length):
            yield item


@pytest.mark.parametrize("kind", [Refilling, AsyncRefilling])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"transform": dict, "num_workers": 2}, [0, 1, 2, 3, 4]),
        ({"shard": al.Shard(0, 2)}, [0, 2, 4]),
        ({"shard": al.Shard(1, 2)}, [1, 3, 4]),
    ],
)
def test_a_stream_of_whole_items_may_reuse_its_buffer(front, kind, options, expected):
    items = list(front.iter(front.loader(kind(5), None, **options)))
    assert [item["values"].tolist() for item in items] == [[n, n] for n in expected]


class Abort(BaseException):
    pass


class Chunks(kinds.Indexed):
    def read_chunk(self, number):
        return [self.read(number)]


class AsyncChunks(kinds.Indexed):
    async def read_chunk(self, number):
        return [self.read(number)]


def preprocessed(length, read):
    return al.datasets.ChunkDataset(AsyncChunks(length), preprocess=lambda one: [read(*one)])


@pytest.mark.parametrize(
    "kind",
    [
        *kinds.STREAMS,
        *kinds.RESUMABLE_STREAMS,
        lambda *arguments: al.datasets.ChunkDataset(Chunks(*arguments)),
        lambda *arguments: al.datasets.ChunkDataset(AsyncChunks(*arguments)),
        preprocessed,
    ],
)
@pytest.mark.parametrize(
    "error", [GeneratorExit, Abort, SystemExit, asyncio.CancelledError, StopAsyncIteration]
)
@pytest.mark.parametrize("front", ["async", "plain"], indirect=True)
def test_whatever_a_stream_raises_arrives_after_the_earlier_batches(front, kind, error):
    loader = front.loader(kind(9, failing(5, error, times=1)), 2, timeout=PATIENCE)
    expected = error if error in (Abort, SystemExit) else RuntimeError
    batches, raised = front.until_error(loader, expected)
    assert batches == [[0, 1], [2, 3]]
    assert error in (type(raised), type(raised.__cause__))
    assert front.take(loader) == chunks(range(9), 2)
