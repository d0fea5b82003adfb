"""A progress bar around a loader shows its length, and takes nothing from it."""

import io

import pytest
import tqdm
import tqdm.asyncio

import asyncloader as al
from tests.loader import kinds

BARS = {
    "tqdm, for": (tqdm.tqdm, False),
    "tqdm.asyncio, for": (tqdm.asyncio.tqdm, False),
    "tqdm.asyncio, async for": (tqdm.asyncio.tqdm, True),
}
BATCHES = [[0, 1], [2, 3], [4]]


@pytest.fixture(autouse=True)
def no_monitor_thread(monkeypatch):
    monkeypatch.setattr(tqdm.tqdm, "monitor_interval", 0)


@pytest.fixture(params=BARS)
def watch(request):
    """Loop over an iterable in a bar. Gives the items, and the bar's last line."""
    bar, awaited = BARS[request.param]

    async def run(iterable, **options):
        with bar(iterable, file=(screen := io.StringIO()), **options) as wrapped:
            items = [item async for item in wrapped] if awaited else list(wrapped)
        return items, screen.getvalue().split("\r")[-1]

    return run


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("kind", [kinds.Indexed, kinds.AsyncIndexed])
async def test_each_bar_is_one_epoch_and_shows_the_total(watch, kind):
    with al.DataLoader(kind(21), 4, shuffle=True) as plain:
        epochs = [lists(plain) for _ in range(3)]
    async with al.DataLoader(kind(21), 4, shuffle=True) as loader:
        for number, expected in enumerate(epochs):
            batches, line = await watch(loader)
            assert lists(batches) == expected
            assert line.startswith("100%") and " 6/6 " in line
            assert loader.position == (number + 1, 0)


@pytest.mark.parametrize("kind", [*kinds.STREAMS, *kinds.RESUMABLE_STREAMS])
async def test_a_stream_of_unknown_length_is_counted(watch, kind):
    async with al.DataLoader(kind(5), 2) as loader:
        for number in range(2):
            batches, line = await watch(loader)
            assert lists(batches) == BATCHES
            assert line.startswith("3it ")
            assert loader.position == (number + 1, 0)


async def test_a_stream_with_a_length_shows_the_total(watch):
    class Sized(kinds.Stream):
        def __len__(self):
            return self.length

    async with al.DataLoader(Sized(5), 2) as loader:
        batches, line = await watch(loader)
    assert lists(batches) == BATCHES and " 3/3 " in line


async def test_an_iterator_loses_no_sample(watch):
    async with al.DataLoader(iter(range(5)), 2) as loader:
        assert lists((await watch(loader))[0]) == BATCHES


async def test_a_restored_place_is_kept(watch):
    with al.DataLoader(range(5), 2) as before:
        next(iter(before))
        state = before.state_dict()
    async with al.DataLoader(range(5), 2) as loader:
        loader.load_state_dict(state)
        batches, line = await watch(loader, initial=loader.position[1])
    assert lists(batches) == BATCHES[1:] and " 3/3 " in line


async def test_a_short_epoch_takes_its_total_from_the_caller(watch):
    async with al.DataLoader(range(5), 2) as loader:
        pairs, line = await watch(loader.epoch(2), total=2)
    assert [index for index, _ in pairs] == [0, 1] and " 2/2 " in line


@pytest.mark.parametrize("bar", [tqdm.tqdm, tqdm.asyncio.tqdm])
def test_a_bar_that_is_never_used_reads_and_moves_nothing(bar):
    reads = []
    with al.DataLoader(kinds.Indexed(5, reads.append), 2) as loader:
        bar(loader, file=io.StringIO()).close()
        assert (reads, loader.position) == ([], (0, 0))
        assert len(list(bar(loader, file=io.StringIO()))) == 3
        assert loader.position == (1, 0)
