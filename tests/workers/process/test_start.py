"""What new workers take over from this process."""

import os
import resource
import sys
import types

import numpy as np
import psutil
import pytest

import asyncloader as al
from asyncloader._workers import pickling
from asyncloader._workers.process import forkserver
from tests.loader.support import eventually, plain
from tests.workers.process.support import FileGate, is_gone, processes


def asked(question):
    """The answer of a new loader's worker, and the server that it came from."""

    def ask(_):
        return question(), psutil.Process().parent().ppid()

    with processes([0], None, transform=ask, num_workers=1) as loader:
        [(answer, server)] = loader
    return answer, psutil.Process(server)


def test_a_later_loader_has_the_same_server_and_the_programs_present_state(
    monkeypatch, tmp_path, capfd
):
    def look():
        print("seen")
        variables = os.environ.get("OLD"), os.environ.get("NEW")
        return variables, os.getcwd(), sys.argv, sys.modules["late"].IMPORTER

    monkeypatch.setenv("OLD", "1")
    with capfd.disabled():
        _, server = asked(int)
    monkeypatch.delenv("OLD")
    monkeypatch.setenv("NEW", "2")
    monkeypatch.setattr(sys, "argv", ["later.py"])
    (tmp_path / "late.py").write_text("import os; IMPORTER = os.getpid()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(forkserver, "PRELOADED", ("late",))
    monkeypatch.setitem(sys.modules, "late", types.ModuleType("late"))
    assert asked(look) == (((None, "2"), os.getcwd(), ["later.py"], server.pid), server)
    assert capfd.readouterr().out == "seen\n"


def test_a_limit_that_the_server_lacks_starts_another_and_harms_no_worker(sync):
    earlier = sync.loader([0], transform=lambda _: os.getpid(), executor="process", num_workers=1)
    pids, (_, first) = sync.take(earlier), asked(int)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft - 1, hard))
    try:
        assert asked(lambda: resource.getrlimit(resource.RLIMIT_NOFILE)[0])[0] == soft - 1
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert sync.take(earlier) == pids
    earlier.close()
    eventually(lambda: is_gone(first))


def test_a_server_that_ended_when_idle_is_replaced(monkeypatch):
    monkeypatch.setattr(forkserver, "IDLE_SECONDS", 0.0)
    monkeypatch.setenv("PYTHON_OTHER", "1")
    for _ in range(2):
        with processes([7], num_workers=1) as loader:
            assert plain(list(loader)) == [[7]]
        eventually(lambda: forkserver._servers[-1].poll() == 0)


def test_a_loader_closes_while_the_server_is_importing(monkeypatch, tmp_path):
    gate = FileGate(tmp_path, 0)
    (tmp_path / "slow.py").write_text(
        f"import os, time\nopen({str(gate.reached)!r}, 'w').close()\n"
        f"while not os.path.exists({str(gate.opened)!r}): time.sleep(0.005)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(forkserver, "PRELOADED", ("slow",))
    monkeypatch.setitem(sys.modules, "slow", types.ModuleType("slow"))
    try:
        with processes([7], timeout=0.1) as loader:
            batches = iter(loader)
            with pytest.raises(TimeoutError):
                next(batches)
            eventually(gate.reached.exists)
    finally:
        gate.open()
    assert asked(lambda: "slow" in sys.modules)[0]


def test_workers_need_more_descriptors_than_one_message_holds(monkeypatch):
    monkeypatch.setattr(forkserver, "_AT_ONCE", 3)
    with processes(range(4), 2) as loader:
        assert plain(list(loader)) == [[0, 1], [2, 3]]


def test_a_built_in_dataset_is_pickled_again_only_if_a_function_changes(
    monkeypatch, tmp_path, warm
):
    np.save(tmp_path / "rows.npy", np.arange(3))
    rows, scale = al.datasets.NpyDataset(tmp_path / "rows.npy"), 1
    whole, pack = [], pickling.pack_apart

    def noting(spec, **options):
        whole.append(spec.dataset is dataset)
        return pack(spec, **options)

    monkeypatch.setattr(pickling, "pack_apart", noting)
    dataset = (rows[1:] + rows).map(lambda row: row * scale)
    with processes(dataset, 5) as loader:
        for scale, pickles in ((1, 1), (1, 1), (10, 2), (10, 2)):
            assert plain(list(loader)) == [[scale * row for row in (1, 2, 0, 1, 2)]]
            assert sum(whole) == pickles


def test_a_change_beneath_a_view_or_in_a_subclass_is_seen(tmp_path, warm):
    class Shifted(al.datasets.NpyDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) + self.shift

    np.save(tmp_path / "rows.npy", np.arange(1))
    array, items, shifted = np.zeros(1, int), [0], Shifted(tmp_path / "rows.npy")
    columns = al.datasets.ArrayDataset(array).map(lambda row: row[0])
    for dataset in (columns, al.datasets.Subset(items, [0]), shifted):
        with processes(dataset) as loader:
            for value in range(2):
                array[0] = items[0] = shifted.shift = value
                assert plain(list(loader)) == [[value]]


def test_workers_start_with_thousands_of_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", [f"/data/{'x' * 50}/{n}.tar" for n in range(3000)])
    with processes([0], transform=lambda _: sys.argv[-1], num_workers=1) as loader:
        assert list(loader) == [[sys.argv[-1]]]


def test_workers_have_the_hdf5_plugins_that_this_process_has(tmp_path, monkeypatch):
    h5py, hdf5plugin = pytest.importorskip("h5py"), pytest.importorskip("hdf5plugin")
    with h5py.File(tmp_path / "zstd.h5", "w") as file:
        file.create_dataset("x", data=np.arange(1000) // 100, **hdf5plugin.Zstd())
    dataset = al.datasets.HDF5Dataset(tmp_path / "zstd.h5", "x")
    with processes(dataset, 1000, num_workers=1) as loader:
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "hdf5plugin")
            with pytest.raises(al.LoaderError, match=r"needs filter 32015.*hdf5plugin"):
                list(loader)
        assert plain(list(loader)) == [[n // 100 for n in range(1000)]]
