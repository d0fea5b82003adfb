"""What new workers take over from this process."""

import sys

import numpy as np
import pytest

import asyncloader as al
from tests.loader.support import plain
from tests.workers.process.support import processes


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
