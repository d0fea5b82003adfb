import os
import pickle
import subprocess
import sys
import threading

import h5py
import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets import CalibrationDataset, open_files
from asyncloader.datasets._formats.hdf5.file import H5File
from asyncloader.datasets._formats.spool import Spool
from asyncloader.errors import DataError
from tests.datasets.formats.calibration_files import write_samples
from tests.datasets.support import open_under


def h5_file(path):
    return H5File(*open_files(path), Spool())


@pytest.fixture
def path(tmp_path):
    return write_samples(tmp_path / "c.h5", [[np.full(64, i)] for i in range(20)])


def test_a_dataset_that_was_read_pickles(path):
    dataset = CalibrationDataset(path)
    assert dataset[3][0][0] == 3
    assert pickle.loads(pickle.dumps(dataset))[17][0][0] == 17


def test_forked_workers_read_the_right_rows_after_the_parent_has_read(path):
    code = """if True:
        import multiprocessing, sys, asyncloader as al
        dataset = al.datasets.CalibrationDataset(sys.argv[1])
        def first(i):
            return int(dataset[i][0][0])
        first(0)
        with multiprocessing.get_context("fork").Pool(4) as pool:
            print(pool.map(first, list(range(20)) * 5, 1))
    """
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert done.stdout.strip() == str(list(range(20)) * 5), done.stderr


async def test_a_loader_opens_reads_and_closes_off_the_loop(path, monkeypatch):
    dataset, calls = CalibrationDataset(path), []
    assert open_under(path.parent) == 0

    def watch(owner, name):
        real = getattr(owner, name)

        def watched(*args, **options):
            calls.append((name, threading.current_thread()))
            return real(*args, **options)

        monkeypatch.setattr(owner, name, watched)

    watch(h5py.File, "__init__")
    watch(h5py.Dataset, "read_direct")
    watch(h5py.File, "close")
    async with al.DataLoader(dataset, 4) as loader:
        assert [n async for (rows,) in loader for n in rows[:, 0]] == list(range(20))
    assert open_under(path.parent) == 0
    assert {name for name, _ in calls} == {"__init__", "read_direct", "close"}
    assert threading.current_thread() not in {thread for _, thread in calls}
    assert dataset[5][0][0] == 5


def test_release_does_not_wait_for_or_disturb_a_read_in_flight(path):
    file = h5_file(path)
    with file.reading() as root:
        (closer,) = file.release()
        assert root["value/7/0"][0] == 7
    closer.join()
    assert not root
    assert file.release() == []


@pytest.mark.parametrize("was_open", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, 3000), "went from"),
        (lambda path: os.utime(path, ns=(0, 0)), "rewritten or replaced"),
        (os.remove, "was removed"),
    ],
)
def test_a_changed_file_is_an_error(path, was_open, change, message):
    dataset = CalibrationDataset(path)
    if was_open:
        dataset[0]
    change(path)
    with pytest.raises(al.LoaderError, match=message):
        dataset[19]


def test_a_file_truncated_during_a_read_is_an_error(path):
    with pytest.raises(DataError, match="went from"), h5_file(path).reading():
        os.truncate(path, 3000)


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:6], "truncated"),
        (lambda data: data[:-100], "truncated"),
        (lambda data: data.replace(b"TREE", b"XXXX"), "damaged"),
        (lambda data: b"\x93NUMPY" + data, "not an HDF5 file. It looks like an npy file"),
    ],
)
def test_a_bad_file_is_named(path, keep, message):
    path.write_bytes(keep(path.read_bytes()))
    with pytest.raises(DataError, match=rf"c\.h5.*{message}"):
        CalibrationDataset(path)
    assert open_under(path.parent) == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("link", "link to another file"),
        ("link/0/0", "link to another file"),
        ("soft", "link to another file"),
        ("stored", "external storage"),
        ("virtual", "virtual dataset"),
        ("loop", "loop of soft links"),
    ],
)
def test_no_other_file_is_read(path, tmp_path, name, message):
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["link"] = h5py.ExternalLink(str(path), "/value")
        file["soft"] = h5py.SoftLink("/link/0/0")
        file["loop"] = h5py.SoftLink("loop")
        file.create_dataset("stored", (8,), "u1", external=[(str(path), 0, 8)])
        layout = h5py.VirtualLayout((64,), "i8")
        layout[:] = h5py.VirtualSource(str(path), "value/0/0", (64,))
        file.create_virtual_dataset("virtual", layout)
    file = h5_file(tmp_path / "links.h5")
    with pytest.raises(DataError, match=message), file.reading() as root:
        file.find(root, name)


def test_links_inside_the_file_are_followed(path):
    with h5py.File(path, "a") as file:
        file["value/20"] = h5py.SoftLink("./3")
        file["value/21/0"] = h5py.SoftLink("/value/20/0")
        file["value/22"] = file["value/4"]
    assert [array[0] for (array,) in CalibrationDataset(path)[20:]] == [3, 3, 4]


def test_a_missing_h5py_names_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="pip install h5py deflate"):
        CalibrationDataset(path)
