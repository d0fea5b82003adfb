import errno
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

from asyncloader.datasets import NpyDataset
from asyncloader.datasets._formats.rows import FileRows
from asyncloader.datasets._io import local, readahead
from asyncloader.datasets._io.local import LocalFile
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import DataError, MissingFileError
from tests.datasets.support import open_under

pytestmark = pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="needs Linux")
ARRAY = np.arange(64 * 2048).reshape(64, 2048)


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "rows.npy", ARRAY)
    os.utime(tmp_path / "rows.npy", (1, 1))
    return tmp_path / "rows.npy"


@pytest.fixture
def advice(monkeypatch):
    given = []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, size, __: given.append((start, size)))
    monkeypatch.setattr(readahead, "major_faults", lambda: 0)
    return given


def replace(path):
    np.save(path.with_name("new.npy"), -ARRAY)
    path.with_name("new.npy").replace(path)


@pytest.mark.parametrize("indices", [[63], [63, 0, 5, 9]])
@pytest.mark.parametrize("was_open", [False, True])
@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda path: os.truncate(path, 200), DataError),
        (lambda path: np.save(path, -ARRAY), DataError),
        (replace, DataError),
        (os.unlink, MissingFileError),
    ],
)
def test_a_file_that_changes_is_an_error_that_names_it(path, change, kind, was_open, indices):
    dataset = NpyDataset(path)
    if was_open:
        dataset.get_batch(indices)
    change(path)
    with pytest.raises(kind, match=r"rows\.npy.*after the dataset was made"):
        dataset.get_batch(indices)


def test_files_are_open_only_between_a_read_and_release(path):
    dataset = NpyDataset(path)
    assert open_under(path.parent) == 0
    dataset.get_batch([1, 2, 3])
    assert open_under(path.parent) > 0
    copy = pickle.loads(pickle.dumps(dataset))
    readers_of(dataset[1:] + dataset).release()
    assert open_under(path.parent) == 0
    assert np.array_equal(dataset.get_batch([1, 2, 3]), copy.get_batch([1, 2, 3]))
    del dataset, copy
    assert open_under(path.parent) == 0


def test_a_read_in_flight_outlives_release(path, monkeypatch):
    dataset, started, released = NpyDataset(path), Event(), Event()

    def pause():
        started.set()
        return int(released.wait(10))

    monkeypatch.setattr(readahead, "major_faults", pause)
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(dataset.get_batch, [3, 2, 1])
        assert started.wait(10)
        readers_of(dataset).release()
        released.set()
    assert np.array_equal(batch.result(), ARRAY[[3, 2, 1]])
    assert open_under(path.parent) == 0


def test_open_files_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "most_open", lambda: 8)
    for number in range(200):
        np.save(tmp_path / f"{number}.npy", np.arange(4) + 4 * number)
    dataset = NpyDataset(tmp_path / "*.npy")
    batches = [np.random.default_rng(seed).permutation(800) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(dataset.get_batch, batches)), batches)
    assert 0 < open_under(tmp_path) <= 16


def cold(*_):
    raise BlockingIOError


def test_cold_rows_are_announced_with_neighbours_joined(path, advice, monkeypatch):
    monkeypatch.setattr(os, "preadv", cold)
    NpyDataset(path).get_batch([40, 3, 4, *range(10, 20)])
    row, rows = 16384, [(3, 2), (10, 8), (18, 2), (40, 1)]
    assert advice == [(128 + first * row, count * row) for first, count in rows]


@pytest.mark.skipif(
    not os.path.isdir("/sys/kernel/mm/transparent_hugepage"), reason="no huge pages"
)
@pytest.mark.parametrize(("spare", "advised"), [(0, 3), (-1, 9)])
def test_only_files_that_fit_in_memory_are_read_in_bulk(path, advice, monkeypatch, spare, advised):
    monkeypatch.setattr(os, "preadv", cold)
    monkeypatch.setattr(local, "_alive", {})
    monkeypatch.setattr(readahead, "bulk_limit", lambda: path.stat().st_size + spare)
    dataset = pickle.loads(pickle.dumps(NpyDataset(path)))
    for _ in range(3):
        assert np.array_equal(dataset.get_batch([0, 2, 4]), ARRAY[[0, 2, 4]])
    assert len(advice) == advised


def test_a_cached_batch_costs_one_probe(path, advice, monkeypatch):
    probes = []
    monkeypatch.setattr(os, "preadv", lambda *call: probes.append(call))
    assert np.array_equal(NpyDataset(path).get_batch(range(0, 64, 2)), ARRAY[::2])
    assert (len(probes), advice) == (1, [])


def test_page_faults_start_the_advice_where_probes_are_unsupported(path, advice, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "unsupported")

    monkeypatch.setattr(os, "preadv", unsupported)
    monkeypatch.setattr(readahead, "major_faults", iter(range(9)).__next__)
    dataset = NpyDataset(path)
    dataset.get_batch([0, 2, 4])
    assert advice == []
    assert np.array_equal(dataset.get_batch([0, 2, 4]), ARRAY[[0, 2, 4]])
    assert len(advice) == 3


def test_rows_may_overlap(tmp_path):
    (tmp_path / "tokens").write_bytes(b"x" + np.arange(10, dtype=">u2").tobytes())
    rows = FileRows(LocalFile(str(tmp_path / "tokens")), 1, (4, 3), np.dtype(">u2"), (4, 2))
    assert rows.read(np.array([3, 0, 1])).tolist() == [[6, 7, 8], [0, 1, 2], [2, 3, 4]]
    assert rows.row(2).tolist() == [4, 5, 6]
