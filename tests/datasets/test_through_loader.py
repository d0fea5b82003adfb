import threading

import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets import ArrayDataset, Enumerate, FileDataset, NpyDataset
from tests.datasets.support import AsyncSquares, Squares, open_under


async def test_shuffled_rows_of_many_files_arrive_once_and_the_files_close(tmp_path):
    rows = np.arange(600, dtype=">i4").reshape(200, 3)
    for number, part in enumerate(np.split(rows, [10, 150])):
        np.save(tmp_path / f"{number}.npy", part)
    dataset = Enumerate(NpyDataset(tmp_path / "*.npy"))
    async with al.DataLoader(dataset, 32, shuffle=True) as loader:
        indices, values = map(np.concatenate, zip(*[batch async for batch in loader], strict=True))
    assert sorted(indices) == list(range(200)) != indices.tolist()
    assert np.array_equal(values, rows[indices])
    assert open_under(tmp_path) == 0


async def test_files_arrive_as_lists_of_bytes_and_the_threads_end(tmp_path):
    for number in range(5):
        (tmp_path / str(number)).write_bytes(b"x" * number)
    async with al.DataLoader(FileDataset(tmp_path / "*"), 3) as loader:
        assert [batch async for batch in loader] == [[b"", b"x", b"xx"], [b"xxx", b"xxxx"]]
        threads = [thread for thread in threading.enumerate() if ".files." in thread.name]
    assert threads
    assert not any(thread.is_alive() for thread in threads)


def test_a_missing_file_arrives_after_the_earlier_batches(tmp_path):
    (tmp_path / "here").write_bytes(b"a")
    with al.DataLoader(FileDataset([tmp_path / "here", tmp_path / "gone"])) as loader:
        batches = iter(loader)
        assert next(batches) == [b"a"]
        with pytest.raises(FileNotFoundError, match="gone"):
            next(batches)


def test_a_mapped_function_draws_for_each_sample():
    def draws(dataset, batch_size):
        with al.DataLoader(dataset.map(lambda _: al.rng().random()), batch_size) as loader:
            return np.concatenate(list(loader)).tolist()

    expected = draws(Squares(), 4)
    assert len(set(expected)) == 10
    assert draws(AsyncSquares(), 3) == draws(ArrayDataset(np.arange(10)), 10) == expected


@pytest.mark.parametrize("dtype", [str, object])
def test_text_columns_arrive_as_lists(dtype):
    with al.DataLoader(ArrayDataset(word=np.array(["a", "bc"], dtype), n=[1, 2]), 2) as loader:
        (batch,) = loader
    assert (batch["word"], batch["n"].tolist()) == (["a", "bc"], [1, 2])
