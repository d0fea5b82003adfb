import asyncio
import gc
import os
import pickle
import threading
import tracemalloc
import warnings

import aiofiles
import pytest

from asyncloader._util.threads import ThreadPool
from asyncloader.datasets import FileDataset
from asyncloader.datasets._io import whole
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import MissingFileError, OptionError
from tests.datasets.support import open_under, read_all

CONTENTS = [b"x" * number for number in range(100)]


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "folder").mkdir()
    for number, content in enumerate(CONTENTS):
        (tmp_path / f"é{number}").write_bytes(content)
    return FileDataset(tmp_path / "**")


def test_samples_are_the_bytes_of_files_in_natural_order(dataset, tmp_path):
    assert read_all(pickle.loads(pickle.dumps(dataset))) == CONTENTS
    assert readers_of(dataset).locate(10) == str(tmp_path / "é10")


def test_indexing_is_plain_also_through_views(dataset):
    assert readers_of(dataset[1:]).is_async
    assert [dataset[2], dataset[1:][2], dataset.map(len)[4]] == [b"xx", b"xxx", 4]
    assert dataset.get_batch([1, 0]) == [b"x", b""]
    assert len(dataset.filter(bool)) == 99


async def test_a_batch_takes_few_trips_and_only_to_our_threads(dataset, monkeypatch):
    trips, post = [], ThreadPool.post
    monkeypatch.setattr(ThreadPool, "post", lambda pool, call: trips.append(post(pool, call)))
    reading, before = readers_of(dataset), set(threading.enumerate())
    assert await reading.get_items(list(range(100))) == CONTENTS
    assert 1 <= len(trips) <= 4
    started = set(threading.enumerate()) - before
    assert started == set(reading.release())
    for thread in started:
        await asyncio.to_thread(thread.join, 10)
        assert not thread.is_alive()


async def test_a_single_file_is_read_with_aiofiles_and_only_on_our_threads(dataset, monkeypatch):
    opened, original = [], aiofiles.open
    monkeypatch.setattr(aiofiles, "open", lambda *a, **k: opened.append(a[0]) or original(*a, **k))
    reading, before = readers_of(dataset), set(threading.enumerate())
    assert await reading.get_items([1, 2]) == CONTENTS[1:3]
    assert await reading.get_item(3) == CONTENTS[3]
    assert opened == [reading.locate(3)]
    assert set(threading.enumerate()) - before == set(reading.release())


@pytest.mark.parametrize("call", [0, 1, 2], ids=["open", "read", "close"])
async def test_a_cancelled_read_closes_its_file(tmp_path, call):
    (tmp_path / "a").write_bytes(b"a")
    loop, started, gate = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    numbers = iter(range(3))

    class Gated(ThreadPool):
        def submit(self, function):
            def gated():
                if next(numbers) == call:
                    loop.call_soon_threadsafe(started.set)
                    assert gate.wait(10)
                return function()

            return super().submit(gated)

    threads = Gated("test", 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        task = asyncio.create_task(whole.read_async(str(tmp_path / "a"), threads))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        gate.set()
        await asyncio.to_thread(threads.shutdown)
        assert task.cancelled()
        assert open_under(tmp_path) == 0
        gc.collect()
    assert [warning for warning in caught if str(tmp_path) in str(warning.message)] == []


def test_many_paths_take_little_more_than_their_text():
    tracemalloc.start()
    try:
        dataset = FileDataset(f"images/{number:08}.jpg" for number in range(20_000))
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < len(dataset) * 35
    assert readers_of(dataset).locate(19_999) == os.path.abspath("images/00019999.jpg")


def test_a_name_that_is_not_utf8_is_read(tmp_path):
    (tmp_path / os.fsdecode(b"\xff")).write_bytes(b"data")
    assert FileDataset(tmp_path / "*")[0] == b"data"


def test_what_is_no_file_is_named_when_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    dataset = FileDataset([tmp_path / "gone", tmp_path, tmp_path / "pipe"])
    with pytest.raises(MissingFileError, match="gone"):
        read_all(dataset[:1])
    with pytest.raises(OptionError, match="is a folder"):
        dataset[1]
    with pytest.raises(OptionError, match="is a pipe"):
        dataset[2]
    for index, words in enumerate(["no file .*gone", "is a folder", "is a pipe"]):
        reading = readers_of(dataset)
        with pytest.raises((MissingFileError, OptionError), match=words):
            asyncio.run(reading.get_item(index))
        reading.release()
