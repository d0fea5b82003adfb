"""Damaged and changing files give our own errors. A crash would end only a child process."""

import io
import os
import random
import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest

import asyncloader as al
from asyncloader.errors import DataError, MissingFileError
from tests import ROOT
from tests.datasets.formats.tar_files import pairs, tar_bytes
from tests.datasets.io.remote.support import saved
from tests.datasets.support import idx_bytes

ROWS = np.arange(24, dtype="i4").reshape(8, 3)


def hdf5(**options):
    with h5py.File(stream := io.BytesIO(), "w") as file:
        file.create_dataset("x", data=ROWS, **options)
    return stream.getvalue()


FORMATS = {
    "npy": (al.datasets.NpyDataset, saved(np.save, ROWS)),
    "npz": (al.datasets.NpyDataset, saved(np.savez, x=ROWS)),
    "IDX": (al.datasets.IDXDataset, idx_bytes(ROWS)),
    "tokens": (lambda path: al.datasets.TokenDataset(path, 2), saved(np.save, ROWS.ravel())),
    "tar": (al.datasets.TarDataset, tar_bytes(pairs(range(8)), tarfile.GNU_FORMAT)),
    "HDF5": (al.datasets.HDF5Dataset, hdf5()),
    "gzip HDF5": (al.datasets.HDF5Dataset, hdf5(chunks=(4, 3), compression="gzip")),
    "lzf HDF5": (al.datasets.HDF5Dataset, hdf5(chunks=(4, 3), compression="lzf")),
}


def replace(path):
    os.replace(shutil.copy2(path, f"{path}.new"), path)


def read_damaged_files(folder):
    for name, (kind, sound) in FORMATS.items():
        places, draw = [at for at, byte in enumerate(sound) if byte], random.Random(0)
        for number in range(60):
            damaged = bytearray(sound)
            damaged[draw.choice(places)] ^= 1 << draw.randrange(8)
            (path := folder / f"{name} {number}").write_bytes(damaged)
            with suppress(al.LoaderError):
                dataset = kind(path)
                dataset.get_batch(range(len(dataset))[:9])


def read_changed_files(folder):
    for name, (kind, sound) in FORMATS.items():
        for change in (lambda path: os.truncate(path, 0), os.unlink, replace):
            (path := folder / name).write_bytes(sound)
            dataset = kind(path)
            dataset.get_batch([0, 1, 2])
            change(path)
            with pytest.raises((DataError, MissingFileError), match="after the dataset was made"):
                dataset.get_batch([5, 6, 7])
            dataset.release()
            path.unlink(missing_ok=True)


def read_damaged_types(folder):
    sequence = h5py.vlen_dtype("i8")
    for number, dtype in enumerate([sequence, [("a", "u1"), ("b", sequence)]]):
        with h5py.File(path := folder / f"type {number}", "w") as file:
            file.create_dataset("x", (2,), dtype)
        path.write_bytes(path.read_bytes().replace(b"\x19\0\0\0\x10", b"\x19\4\0\0\x10"))
        with pytest.raises(DataError, match="its type of variable length"):
            al.datasets.HDF5Dataset(path)[0]


def test_no_damage_or_change_ends_the_interpreter_or_gives_a_bare_error(tmp_path):
    subprocess.run([sys.executable, "-m", __name__, tmp_path], check=True, cwd=ROOT, timeout=100)


def test_a_system_error_of_h5py_names_the_file(tmp_path, monkeypatch):
    def visit(*_):
        raise SystemError("returned a result with an exception set")  # as on some damaged groups

    (tmp_path / "a").write_bytes(hdf5())
    monkeypatch.setattr(h5py.Group, "visititems_links", visit)
    with pytest.raises(DataError, match="/a' cannot be read"):
        al.datasets.HDF5Dataset(tmp_path / "a")


if __name__ == "__main__":
    read_damaged_files(Path(sys.argv[1]))
    read_damaged_types(Path(sys.argv[1]))
    read_changed_files(Path(sys.argv[1]))
