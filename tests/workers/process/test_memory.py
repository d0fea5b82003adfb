"""Batches in shared memory, and what the workers' copies of a dataset cost."""

import gc
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import asyncloader as al
from asyncloader.memory import HostMemory, Limited, SharedMemory, Tracked
from tests.loader.kinds import Indexed
from tests.loader.support import chunks, flat, plain
from tests.workers.process.support import both, processes

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def filled(nbytes):
    return lambda index: np.full(nbytes // 4, index, np.int32)


def only(batch):
    assert batch.min() == batch.max()
    return int(batch.flat[0])


@pytest.mark.parametrize("nbytes", [16, 100_000, 2 * MIB])
@both
def test_what_is_held_is_never_overwritten(nbytes):
    with processes(range(30), transform=filled(nbytes)) as loader:
        held = [batch[0, -2:] for number, batch in enumerate(loader) if number % 2]
        held += [next(iter(loader)) for _ in range(5)]  # the rest of each loop is cancelled
        assert [only(batch) for batch in loader] == list(range(30))
    gc.collect()
    assert list(map(only, held)) == [*range(1, 30, 2), 0, 0, 0, 0, 0]
    assert all(batch.flags.writeable for batch in held)


@both
def test_sizes_that_jump_and_fields_that_come_and_go(warm):
    sizes = [4, 50 * MIB, 40_000, 3 * MIB, 0, 12 * MIB, 32_768, 32_764, MIB, 4]

    def fields(i):
        return [np.full(sizes[(i + k) % 10] // 4, i, np.int32) for k in range(1 + i % 3)]

    with processes(range(20), None, transform=fields) as loader:
        for index, batch in enumerate(loader):
            assert [field.nbytes for field in batch] == [f.nbytes for f in fields(index)]
            assert all((field == index).all() for field in batch)
    assert index == 19


@both
def test_a_worker_may_reuse_its_buffer(warm):
    buffer = np.zeros(MIB, np.uint8)

    def refill(index):
        buffer[:] = index
        return buffer

    with processes(range(20), None, transform=refill) as loader:
        assert list(map(only, list(loader))) == list(range(20))
    assert not buffer.any()


def test_a_streams_reader_may_reuse_its_buffer(warm):
    def stream(buffer):
        for index in range(20):
            buffer[:] = index
            yield buffer

    with processes(stream(np.zeros(1000)), None) as loader:
        assert list(map(only, list(loader))) == list(range(20))


@both
def test_batches_land_in_the_users_memory_and_keep_to_its_limit(warm):
    memory = Tracked(Limited(HostMemory(), 3 * MIB))
    with processes(range(20), transform=filled(MIB), memory=memory) as loader:
        assert [only(batch) for batch in loader] == list(range(20))
    assert memory.stats.total_bytes == 20 * MIB


@both
def test_slabs_are_reused(monkeypatch):
    sizes, allocate = [], SharedMemory.allocate

    def noting(self, nbytes, **options):
        sizes.append(nbytes)
        return allocate(self, nbytes, **options)

    monkeypatch.setattr(SharedMemory, "allocate", noting)
    with processes(range(50), transform=filled(MIB), prefetch=4) as loader:
        for _ in range(4):
            assert [only(batch) for batch in loader] == list(range(50))
    assert 1 <= sizes.count(MIB) <= 8


@pytest.mark.parametrize("error", [al.OutOfMemory, OSError])
def test_a_slab_that_cannot_be_had_is_an_error_that_harms_no_worker(warm, monkeypatch, error):
    allocate = SharedMemory.allocate

    def refusing(self, nbytes, **options):
        if nbytes > 60 * MIB:
            raise error("no room")
        return allocate(self, nbytes, **options)

    monkeypatch.setattr(SharedMemory, "allocate", refusing)
    seen = []
    with processes(range(9), transform=lambda i: filled(70 * MIB if i == 3 else 4)(i)) as loader:
        for _ in range(2):
            with pytest.raises(error, match="no room"):
                seen.extend(map(only, loader))
    assert seen == [0, 1, 2] * 2


def test_a_view_that_a_worker_kept_of_an_earlier_dataset_stays_as_it_was(sync):
    table = np.ones(MIB, np.uint8)

    def read(_):
        return [vars(os).setdefault("cached", table[-9:])[0], table[-1]]

    loader = sync.loader(range(1), transform=read, executor="process", num_workers=1)
    for value in range(1, 6):
        table[:] = value
        assert sync.take(loader) == [[[1, value]]]
        gc.collect()


def private_bytes():
    """A function for a worker: the memory that it shares with no file and no other process."""

    def anonymous(pid):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if "RssAnon" in line)

    def measure(_):
        return os.getpid(), anonymous(os.getpid()) - anonymous(os.getppid())

    return measure


@on_linux
def test_a_large_array_is_shared_and_not_copied_to_each_worker():
    rows, measure = np.ones((32, 4 * MIB), np.uint8), private_bytes()
    with processes(rows, transform=lambda row: (row.min(), measure(row)[1])) as loader:
        least, private = np.array(list(loader)).T[0]
    assert least.tolist() == [1] * 32
    assert private.max() < rows.nbytes


@on_linux
def test_memory_does_not_climb_through_an_epoch_of_paths():
    paths = [f"/data/{'x' * 60}/{index}.jpg" for index in range(400_000)]
    options = {"shuffle": True, "collate_fn": private_bytes(), "num_workers": 1}
    with processes(paths, 4000, **options) as loader:
        sizes = [size for _, size in loader]
    assert sizes[-1] - sizes[5] < 8 * MIB  # the paths take 50


@pytest.fixture
def matrix(tmp_path):
    np.save(tmp_path / "matrix.npy", np.arange(40_000.0).reshape(200, 200))
    return tmp_path / "matrix.npy"


def maps_of(path):
    """A function for a worker."""
    return lambda: Path("/proc/self/maps").read_text().count(str(path))


VIEWS = {
    "whole": lambda m: m,
    "strided": lambda m: m[150:20:-3, 5::7],
    "transposed": lambda m: m.T,
    "plain": lambda m: np.asarray(m)[1:].view(np.int32),
    "rows": list,
}


@on_linux
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("order", "CF")
def test_a_worker_maps_a_mapped_file_itself_and_once(warm, matrix, view, order):
    np.save(matrix, np.load(matrix).copy(order))
    if (view, order) == ("plain", "F"):
        view = "whole"  # NumPy cannot view its rows as another size
    rows, count = VIEWS[view](np.load(matrix, mmap_mode="r")), maps_of(matrix)
    with processes(Indexed(len(rows), lambda i: (rows[i], count())), 1000) as loader:
        ((values, counts),) = loader
    np.testing.assert_array_equal(values, np.asarray(rows), strict=True)
    assert set(counts) == {1}


def first_column(rows):
    return processes(Indexed(3, lambda i: rows[0][i, 0]), 3)


def test_a_map_that_differs_from_its_file_is_sent_as_it_is(warm, matrix):
    rows = np.load(matrix, mmap_mode="c")
    rows[1] = -1
    with first_column([rows]) as loader:
        assert plain(list(loader)) == [[0, -1, 400]]


@on_linux
def test_workers_read_the_file_that_is_mapped_here_when_another_takes_its_name(warm, matrix):
    rows = [np.load(matrix, mmap_mode="r")]
    with first_column(rows) as loader:
        assert plain(list(loader)) == [[0, 200, 400]]
        for sign in (-1, 2):
            np.save(matrix.with_name("new.npy"), sign * rows[0])
            matrix.with_name("new.npy").replace(matrix)
            if sign == -1:
                rows[0] = np.load(matrix, mmap_mode="r")
            assert plain(list(loader)) == [[0, -200, -400]]


def test_what_a_worker_writes_to_a_writable_map_reaches_the_file(warm, tmp_path):
    cache = np.memmap(tmp_path / "cache", np.int64, "w+", shape=10)

    def read(index):
        cache[index] = index
        return index

    with processes(Indexed(10, read), 3) as loader:
        assert plain(list(loader)) == chunks(range(10), 3)
    assert cache.tolist() == list(range(10))


@on_linux
def test_a_map_may_be_larger_than_memory(warm, tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(size - 1)
        file.write(b"\7")
    tokens = np.memmap(tmp_path / "sparse", mode="r")
    with processes(tokens, sampler=[0, size - 1]) as loader:
        assert flat(plain(list(loader))) == [0, 7]


@on_linux
def test_an_array_on_the_shared_memory_of_multiprocessing_is_shared(warm):
    marks = np.frombuffer(multiprocessing.RawArray("B", 4), np.uint8)
    with processes(range(4), transform=lambda i: marks.put(i, i + 1)) as loader:
        list(loader)
    assert marks.tolist() == [1, 2, 3, 4]
