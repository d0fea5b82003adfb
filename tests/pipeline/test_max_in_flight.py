import asyncio
import itertools
import threading

import pytest

import asyncloader as al
from asyncloader._pipeline.checkpoint import Checkpoint
from tests.loader.support import PATIENCE
from tests.pipeline.chains import SKIP
from tests.pipeline.support import AsyncStream, numbers, same, uneven, uneven_async


def fail_on_odd(number):
    return 0 // (1 - number % 2) + number


class Source:
    """Notes the most items that it had given and the consumer had not finished with."""

    def __init__(self, counts=lambda _: True):
        self.counts, self.taken, self.finished, self.peak = counts, 0, 0, 0

    def items(self):
        for number in range(120):
            self.taken += self.counts(number)
            self.peak = max(self.peak, self.taken - self.finished)
            yield number

    async def items_async(self):
        for number in self.items():
            yield number


@pytest.mark.parametrize("kind", ["items", "items_async"])
@pytest.mark.parametrize(
    ("steps", "drops"),
    [
        (lambda p: p.map(uneven, concurrency=16), False),
        (lambda p: p.map(uneven_async, concurrency=16, in_order=False).batch(6), False),
        (lambda p: p.batch(2).batch(3), False),
        (lambda p: p.flat_map(lambda n: [n], concurrency=8).batch(6), False),
        (lambda p: p.filter(lambda n: n % 2 == 0).batch(6), True),
        (lambda p: p.map(fail_on_odd, on_error=SKIP).batch(6), True),
        (lambda p: p.flat_map(lambda n: [n] * (1 - n % 2)).batch(6), True),
    ],
)
def test_the_bound_holds_and_every_item_arrives(front, kind, steps, drops):
    source, seen = Source(lambda number: not (drops and number % 2)), []
    for item in front.iter(front.own(steps(al.Pipeline(getattr(source, kind)(), 6)))):
        seen += numbers(item)
        source.finished = len(seen)
    assert sorted(seen) == list(range(0, 120, 1 + drops))
    assert source.peak <= 6


def test_the_whole_allowance_is_used(front):
    together = threading.Barrier(4, timeout=PATIENCE)
    pipeline = al.Pipeline(range(12), 4).map(lambda _: together.wait(), concurrency=8)
    assert len(front.take(front.own(pipeline))) == 12


def test_an_item_is_in_flight_until_its_last_piece_is_done_with(front):
    source = Source()
    pipeline = front.own(al.Pipeline(source.items(), 1).flat_map(lambda n: [n] * 3, concurrency=4))
    for count, _ in enumerate(front.iter(pipeline), 1):
        source.finished = count // 3
    assert (count, source.peak) == (360, 1)


def test_a_limit_of_one_batch_keeps_rollouts_on_policy(front):
    policy = [0]
    pipeline = al.Pipeline(itertools.count(), 4).map(lambda _: policy[0], concurrency=4).batch(4)
    for batch in itertools.islice(front.iter(front.own(pipeline)), 50):
        assert batch.tolist() == policy * 4
        policy[0] += 1


async def test_reading_goes_on_while_the_consumer_holds_an_item():
    reached = threading.Event()
    pipeline = al.Pipeline(range(9), 2).map(lambda n: reached.set() if n == 2 else n)
    async with pipeline:
        items = aiter(pipeline)
        assert [await anext(items), await anext(items)] == [0, 1]
        await asyncio.to_thread(reached.wait, PATIENCE)
        assert reached.is_set()


async def test_requests_that_wait_together_are_all_served():
    async with al.Pipeline(range(9), 1).map(same) as pipeline, asyncio.timeout(PATIENCE):
        items = aiter(pipeline)
        assert sorted(await asyncio.gather(*(anext(items) for _ in range(5)))) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: al.Pipeline([], 0), "max_in_flight"),
        (lambda: al.Pipeline([], 7).map(same).batch(8), "Raise it to 8"),
        (lambda: al.Pipeline([], 7).batch(2).batch(4), "Raise it to 8"),
        (lambda: al.Pipeline([], 7).batch(8).flat_map(list).batch(2), "Raise it to 8"),
    ],
)
def test_a_limit_that_cannot_fill_a_batch_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def steps_of(lengths):
    return lambda episode: [episode] * lengths[episode]


@pytest.mark.parametrize("kind", ["items", "items_async"])
def test_a_few_long_episodes_fill_a_large_batch(front, kind):
    source, seen = Source(), []
    pipeline = al.Pipeline(getattr(source, kind)(), 3).flat_map(lambda n: [n] * 16).batch(32)
    for batch in front.iter(front.own(pipeline)):
        seen += numbers(batch)
        source.finished = len(seen) // 16
    assert seen == [n for n in range(120) for _ in range(16)]
    assert source.peak <= 3


@pytest.mark.parametrize("make", [list, iter, lambda items: AsyncStream(len(items))])
def test_a_source_that_ends_at_the_limit_gives_its_short_batch(front, make):
    pipeline = al.Pipeline(make(range(3)), 2).flat_map(steps_of([8, 2, 3])).batch(8)
    assert list(map(numbers, front.take(front.own(pipeline)))) == [[0] * 8, [1, 1, 2, 2, 2]]


@pytest.mark.parametrize(
    "batching",
    [
        lambda p: p.batch(8),
        lambda p: p.map(uneven, concurrency=2, in_order=False).batch(8),
        lambda p: p.batch(2).batch(4, collate_fn=list),
        lambda p: p.batch(2).flat_map(list).batch(8),
        lambda p: p.flat_map(lambda n: [n, -1]).filter(lambda n: n >= 0).batch(8),
    ],
)
def test_episodes_too_short_for_a_batch_are_an_error_and_a_state_goes_on(front, batching):
    lengths, seen = [16, 2, 3, 9], []

    def make(limit):
        return front.own(batching(al.Pipeline(range(4), limit).flat_map(steps_of(lengths))))

    pipeline, resumed = make(2), make(4)
    with pytest.raises(al.errors.OptionError, match=r"max_in_flight is 2.*did not fill a batch"):
        seen.extend(map(numbers, front.iter(pipeline)))
    resumed.load_state_dict(pipeline.state_dict())
    seen += front.take(resumed)
    assert sorted(numbers(seen)) == [n for n in range(4) for _ in range(lengths[n])]


def test_a_batch_with_a_delay_never_blocks_the_limit(front):
    pipeline = al.Pipeline(range(3), 1).flat_map(lambda n: [n, n]).batch(8, max_delay=0.05)
    assert numbers(front.take(front.own(pipeline))) == [0, 0, 1, 1, 2, 2]


def test_an_iterable_that_is_still_open_is_no_deadlock(front, monkeypatch):
    looked, all_within = threading.Semaphore(0), Checkpoint.all_within

    def look(self, groups, count):
        found = all_within(self, groups, count)
        if any(groups):
            looked.release()
        return found

    def slow(episode):
        yield episode
        assert looked.acquire(timeout=PATIENCE)
        yield episode

    monkeypatch.setattr(Checkpoint, "all_within", look)
    pipeline = al.Pipeline(range(2), 1).flat_map(slow).batch(2)
    assert numbers(front.take(front.own(pipeline))) == [0, 0, 1, 1]
