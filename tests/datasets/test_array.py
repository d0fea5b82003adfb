import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
import torch

from asyncloader.datasets import ArrayDataset
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import DataError, LoaderError, OptionError, SampleIndexError
from tests.datasets.support import read, read_all

X = np.arange(12, dtype="float32").reshape(4, 3)
Y = np.array([7, 8, 9, 10])


def test_samples_are_tuples_or_dicts():
    assert read(ArrayDataset(X, Y), [3, 0]) == [([9, 10, 11], 10), ([0, 1, 2], 7)]
    assert read(ArrayDataset(Y), [1]) == [(8,)]
    assert read(ArrayDataset(x=X, self=Y), [1]) == [{"x": [3, 4, 5], "self": 8}]
    assert ArrayDataset(Y)[-1] == (10,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_tensors_stay_tensors(dtype):
    dataset = pickle.loads(pickle.dumps(ArrayDataset(torch.ones(4), torch.tensor(Y))))
    assert dataset[1][1] == torch.tensor(8)
    dataset = ArrayDataset(torch.tensor(X, requires_grad=True).to(dtype), torch.tensor(Y))
    assert dataset[1][0].dtype == dataset.get_batch([1])[0].dtype == dtype
    assert readers_of(dataset).tensors
    assert read(dataset, [1]) == [([3, 4, 5], 8)]


def test_arrays_and_tensors_mix():
    dataset = ArrayDataset(torch.tensor(X), Y)
    assert [type(leaf) for leaf in dataset.get_batch([0])] == [torch.Tensor, np.ndarray]
    assert read(dataset, [1]) == [([3, 4, 5], 8)]


@pytest.mark.parametrize("dtype", [None, str, object, np.dtypes.StringDType()])
def test_text_comes_as_str(dtype):
    words = ["a", "bcd", "", "é"]
    dataset = ArrayDataset(words if dtype is None else np.array(words, dtype), Y)
    assert type(dataset[1][0]) is str
    assert dataset.get_batch([3, 1])[0] == ["é", "bcd"]
    assert read_all(dataset) == list(zip(words, Y, strict=True))


@pytest.mark.parametrize("values", [[[1], [2, 3]], ["a", 1], [None, 2]])
def test_ragged_and_mixed_lists_keep_their_objects(values):
    assert read_all(ArrayDataset(values)) == [(value,) for value in values]


@pytest.mark.parametrize(
    "arrange",
    [np.asfortranarray, lambda a: a[::-1], lambda a: a[:, ::2], lambda a: a.astype(">f8"), np.copy],
)
def test_no_layout_is_copied_whole(arrange):
    array = arrange(np.arange(2.0**18).reshape(-1, 16))
    tracemalloc.start()
    try:
        dataset = ArrayDataset(array)
        (batch,) = dataset.get_batch([900, 5])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 10
    assert batch.dtype.isnative
    assert dataset[5][0].dtype.isnative
    assert read(dataset, [900, 5]) == [(row,) for row in array[[900, 5]].tolist()]


@pytest.mark.parametrize("make", [np.copy, torch.tensor])
def test_changing_a_sample_leaves_the_dataset_alone(make):
    dataset = ArrayDataset(make(X))
    dataset[0][0][:] = -1
    assert read(dataset, [0]) == [([0, 1, 2],)]


def test_read_into_fills_the_callers_arrays():
    out = np.empty((2, 3), "float32"), torch.empty(2, dtype=torch.int64)
    ArrayDataset(X, Y).read_into([-1, 0], out)
    assert (out[0].tolist(), out[1].tolist()) == ([[9, 10, 11], [0, 1, 2]], [10, 7])


@pytest.mark.parametrize(
    "out", [np.empty(2, int), (np.empty(3, int),), (np.empty(2),), (np.empty(4, int)[::2],)]
)
def test_read_into_refuses_arrays_that_do_not_fit(out):
    with pytest.raises(OptionError, match="out"):
        ArrayDataset(Y).read_into([0, 1], out)


@pytest.mark.parametrize("index", [4, -5, 2**63])
def test_an_index_out_of_range_is_never_clipped(index):
    dataset = ArrayDataset(Y)
    for call in (
        lambda: dataset[index],
        lambda: dataset.get_batch([index]),
        lambda: dataset.read_into([index], (np.empty(1, int),)),
    ):
        with pytest.raises(SampleIndexError, match=f"Index {index} .* 4 samples"):
            call()


def test_unequal_lengths_name_both_fields():
    with pytest.raises(DataError, match='"x" has 4 rows and field "y" has 3'):
        ArrayDataset(x=X, y=Y[:3])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (ArrayDataset, "at least one"),
        (lambda: ArrayDataset(X, y=Y), "all by name"),
        (lambda: ArrayDataset({"x": X}), "mapping"),
        (lambda: ArrayDataset(X, 3), "field 1 .* no first axis"),
        (lambda: ArrayDataset(np.ma.masked_array(Y)), "masked"),
        (lambda: ArrayDataset(torch.eye(2).to_sparse()), "dense CPU"),
        (lambda: ArrayDataset(Y)[1.0], "integer or a slice"),
        (lambda: ArrayDataset(Y).get_batch([0.5]), "must be integers"),
    ],
)
def test_bad_arguments_are_explained(call, words):
    with pytest.raises(LoaderError, match=words):
        call()


def test_reading_a_large_stored_array_into_memory_gives_a_warning(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        large = file.create_dataset("large", (16, 1 << 20), "u1", fillvalue=3)
        with pytest.warns(RuntimeWarning, match="all 16 MiB of field 0.*HDF5Dataset") as seen:
            dataset = ArrayDataset(large)
        small = ArrayDataset(file.create_dataset("small", data=Y))
    assert seen[0].filename == __file__
    assert dataset[5][0][0] == 3 and small[1] == (8,)
