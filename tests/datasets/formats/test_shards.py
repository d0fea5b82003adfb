"""Shards whose dtypes differ, in each format that has them."""

import h5py
import numpy as np
import pytest

import asyncloader as al
from asyncloader.errors import DataError
from tests.datasets.support import read_all


def _hdf5(**options):
    def save(stream, array):
        with h5py.File(stream, "w") as file:
            file.create_dataset("x", data=array, **options)

    return save


WRITERS = {
    "npy": np.save,
    "HDF5": _hdf5(),
    "HDF5 in chunks": _hdf5(chunks=True),
    "HDF5 in gzip chunks": _hdf5(compression="gzip"),
}


@pytest.fixture(params=WRITERS)
def shards(request, tmp_path):
    def write(*arrays):
        for number, array in enumerate(arrays):
            with open(tmp_path / str(number), "w+b") as stream:
                WRITERS[request.param](stream, array)
        return al.datasets.open(tmp_path / "*")

    return write


def extremes(dtype):
    limits = np.finfo(dtype) if np.dtype(dtype).kind == "f" else np.iinfo(dtype)
    return np.array([[limits.min, 1], [2, limits.max]], dtype)


@pytest.mark.parametrize(
    ("stored", "merged"),
    [("i4 i8", "i8"), ("i8 >i4", "i8"), ("u1 i1 u2", "i4"), ("f4 f8", "f8"), ("i4 f4", "f8")],
)
def test_numbers_widen_to_a_dtype_that_holds_them_all(shards, stored, merged):
    arrays = [extremes(dtype) for dtype in stored.split()]
    rows = [row for array in arrays for row in array.tolist()]
    dataset = shards(*arrays)
    assert read_all(dataset) == rows
    with al.DataLoader(dataset, 1) as loader:
        assert {row.dtype for row in (*dataset, *loader)} == {np.dtype(merged)}


def test_the_members_of_records_widen_one_by_one(shards):
    one = np.array([(1, [2**40, 3])], [("a", "i4"), ("b", "i8", (2,))])
    other = np.array([(2**41, [4, 5])], [("a", "i8"), ("b", "u1", (2,))])
    assert read_all(shards(one, other)) == [{"a": 1, "b": [2**40, 3]}, {"a": 2**41, "b": [4, 5]}]


@pytest.mark.parametrize("stored", ["i8 u1 f8", "u8 u1 i1", "i4 i4 S4"])
def test_shards_that_no_dtype_holds_are_refused_by_name(shards, stored):
    with pytest.raises(DataError, match=r"/0' but .*/2'.*Concat"):
        shards(*(np.ones(2, dtype) for dtype in stored.split()))
