"""The values that Samsung ONE's tests of HDF5Importer and H5FileDataProvider expect."""

import h5py
import numpy as np
import pytest

import asyncloader as al
from asyncloader.datasets import CalibrationDataset


def write(path, group):
    with h5py.File(path, "w") as file:
        file[f"{group}/0/0"] = np.arange(6, dtype=">f4").reshape(1, 2, 3)
    return path


@pytest.fixture
def dataset(tmp_path):
    return CalibrationDataset(write(tmp_path / "data.h5", "value"))


def test_big_endian_floats_are_read_in_native_order(dataset):
    buffer = bytearray(24)
    array = dataset.read_input(0, 0, buffer)
    assert (len(dataset), dataset.num_inputs(0)) == (1, 1)
    assert (array.dtype, array.shape) == (np.dtype("=f4"), (1, 2, 3))
    assert memoryview(buffer).cast("f").tolist() == [0, 1, 2, 3, 4, 5]


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.h5"):
        CalibrationDataset(tmp_path / "absent.h5")


def test_a_wrong_group_is_an_error(tmp_path):
    """ONE asks for a group that the file lacks. Ours is always `value`, so the file differs."""
    with pytest.raises(ValueError, match="no group 'value'"):
        CalibrationDataset(write(tmp_path / "data.h5", "wrong"))


def test_a_sample_out_of_range_is_an_error(dataset):
    with pytest.raises(IndexError, match="Index 1 is out of range"):
        dataset.read_input(1, 0)


def test_an_input_out_of_range_is_an_error(dataset):
    with pytest.raises(IndexError, match="Input 1 is out of range"):
        dataset.read_input(0, 1)


def test_a_buffer_of_one_byte_is_an_error(dataset):
    with pytest.raises(ValueError, match="24 flat bytes"):
        dataset.read_input(0, 0, bytearray(1))


def test_two_empty_paths_are_an_error():
    with pytest.raises(al.LoaderError, match="is a folder"):
        CalibrationDataset("", "")
