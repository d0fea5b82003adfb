"""Where a loader stands, and what moves it."""

import asyncio

import pytest

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import Front, Log, chunks, flat, plain, with_draw

OPTIONS = {"shuffle": True, "transform": with_draw}


@pytest.fixture(scope="module")
def epochs():
    """The first epochs of an undisturbed `shuffled` loader."""
    with Front("plain") as driver:
        loader = shuffled(driver)
        return [driver.take(loader) for _ in range(5)]


def shuffled(front):
    return front.loader(kinds.Indexed(10), 3, **OPTIONS)


@pytest.mark.parametrize(
    ("kind", "length"),
    [*((k, 5) for k in kinds.ALL), *((k, 6) for k in [*kinds.INDEXED, *kinds.RESUMABLE_STREAMS])],
)
def test_position_counts_delivered_batches_and_the_last_ends_the_epoch(front, kind, length):
    loader = front.loader(kind(length), 2)
    assert loader.position == (0, 0)
    assert [loader.position for _ in front.iter(loader)] == [(0, 1), (0, 2), (1, 0)]
    assert loader.position == (1, 0)
    assert [loader.position for _ in front.iter(loader)] == [(1, 1), (1, 2), (2, 0)]


def test_a_loop_after_a_break_is_the_next_epoch(front, epochs):
    loader = shuffled(front)
    assert front.take(loader, 2) == epochs[0][:2]
    assert front.take(loader, 4) == epochs[1]
    assert front.take(loader) == epochs[2]


def test_making_an_iterator_moves_and_reads_nothing(front):
    reads = Log()
    loader = front.loader(kinds.Indexed(6, reads), 2)
    for _ in range(3):
        front.iter(loader), front.iter(loader.epoch())
    assert (reads, loader.position) == ([], (0, 0))
    batches = front.iter(loader)
    next(batches)
    front.iter(loader)
    assert loader.position == (0, 1)


def test_a_new_loop_closes_the_one_before(front, epochs):
    loader = shuffled(front)
    old = front.iter(loader)
    next(old)
    new = front.iter(loader)
    first = next(new)
    for _ in range(2):
        with pytest.raises(al.LoaderError, match=r"peek\(\)"):
            next(old)
    assert plain([first, *new]) == epochs[1]


async def test_a_new_loop_fails_a_wait_in_the_old_one():
    reached, opened = asyncio.Event(), asyncio.Event()

    async def read(index):
        reached.set()
        await opened.wait()
        return index

    async with al.DataLoader(kinds.Awaiting(4, read), 2) as loader:
        old = asyncio.ensure_future(anext(aiter(loader)))
        await reached.wait()
        new = asyncio.ensure_future(anext(aiter(loader)))
        with pytest.raises(al.LoaderError, match=r"peek\(\)"):
            await old
        opened.set()
        assert (await new).tolist() == [0, 1]


@pytest.mark.parametrize("kind", [kinds.Indexed, kinds.Stream])
def test_a_finished_iterator_stays_finished(front, kind):
    loader = front.loader(kind(4), 2)
    batches = front.iter(loader)
    assert len(list(batches)) == 2
    assert list(batches) == []
    assert len(front.take(loader)) == 2
    assert list(batches) == []
    assert loader.position == (2, 0)


def test_a_for_loop_continues_an_iterator(sync):
    batches = iter(sync.loader(range(6), 2))
    next(batches)
    assert plain(list(batches)) == [[2, 3], [4, 5]]


async def test_tasks_that_share_an_iterator_get_each_batch_once():
    async def consume():
        return [batch.tolist() async for batch in batches]

    async with al.DataLoader(kinds.Indexed(60), 2) as loader:
        batches = aiter(loader)
        shares = await asyncio.gather(consume(), consume(), consume())
        assert sorted(flat(shares)) == chunks(range(60), 2)
        assert loader.position == (1, 0)


def test_epoch_numbers_the_batches_and_ends_where_asked(front, epochs):
    loader = shuffled(front)
    assert front.take(loader.epoch()) == list(enumerate(epochs[0]))
    assert front.take(loader.epoch(2)) == list(enumerate(epochs[1][:2]))
    assert loader.position == (2, 0)
    assert front.take(loader.epoch(4)) == list(enumerate(epochs[2]))


@pytest.mark.parametrize("kind", kinds.ALL)
def test_a_short_epoch_reads_no_further(front, kind):
    reads = Log()
    loader = front.loader(kind(100, reads), 2)
    assert front.take(loader.epoch(2)) == [(0, [0, 1]), (1, [2, 3])]
    assert loader.position == (1, 0)
    assert sorted(reads) == [0, 1, 2, 3]


@pytest.mark.parametrize("count", [5, -1, 1.5, "2"])
def test_an_impossible_number_of_batches_is_refused_at_the_call(count):
    with pytest.raises(al.LoaderError, match="num_batches"):
        al.DataLoader(range(10), 3).epoch(count)


def test_set_epoch_chooses_the_next_loop(front, epochs):
    loader = shuffled(front)
    for epoch, count in [(3, None), (3, 2), (3, None), (0, 1), (1, None)]:
        loader.set_epoch(epoch)
        assert loader.position == (epoch, 0)
        assert front.take(loader, count) == epochs[epoch][:count]
    assert front.take(loader) == epochs[2]


@pytest.mark.parametrize("epoch", [-1, 1.0, None, 2**64])
def test_a_bad_epoch_is_refused(epoch):
    with pytest.raises(al.LoaderError, match="epoch"):
        al.DataLoader(range(3)).set_epoch(epoch)


def test_reset_goes_back_to_the_start_of_the_present_epoch(front, epochs):
    loader = shuffled(front)
    front.take(loader)
    old = front.iter(loader)
    next(old)
    loader.reset()
    assert loader.position == (1, 0)
    with pytest.raises(al.LoaderError, match="reset"):
        next(old)
    assert front.take(loader) == epochs[1]


@pytest.mark.parametrize("kind", kinds.INDEXED)
def test_peek_moves_nothing(front, epochs, kind):
    loader = front.loader(kind(10), 3, **OPTIONS)
    assert plain(front.run(loader.peek())) == epochs[0][0]
    assert plain(front.run(loader.peek(5))) == flat(epochs[0])[:5]
    assert plain(front.run(loader.peek(99))) == flat(epochs[0])
    assert loader.position == (0, 0)
    batches = front.iter(loader)
    first = next(batches)
    state = loader.state_dict()
    front.run(loader.peek())
    assert loader.state_dict() == state
    assert plain([first, *batches]) == epochs[0]


@pytest.mark.parametrize("kind", [*kinds.STREAMS, *kinds.RESUMABLE_STREAMS])
def test_peek_takes_nothing_from_a_stream(front, kind):
    loader = front.loader(kind(7), 2)
    assert front.run(loader.peek(3)).tolist() == [0, 1, 2]
    assert front.take(loader) == chunks(range(7), 2)


async def test_peek_at_nothing_is_an_error():
    async with al.DataLoader([], 2) as loader:
        with pytest.raises(al.LoaderError, match="no batch"):
            await loader.peek()
