import ctypes

import h5py
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import asyncloader as al
from asyncloader.datasets import CalibrationDataset
from asyncloader.errors import DataError, OptionError, OptionTypeError
from tests.datasets.formats.calibration_files import as_bytes, write_model, write_samples

VALUES = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture
def make(tmp_path):
    def make(samples, *inputs, raw=None, suffix=".circle"):
        model = write_model(tmp_path / f"m{suffix}", *inputs) if inputs else None
        return CalibrationDataset(write_samples(tmp_path / "c.h5", samples, raw), model)

    return make


def test_samples_and_inputs_come_in_numeric_order(make):
    expected = [[100 * i + j for j in range(12)] for i in range(12)]
    dataset = make(expected)
    assert [list(sample) for sample in dataset] == expected
    assert (dataset.read_input(-1, -2), dataset[10:][0][11]) == (1110, 1011)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("code", ["?", "u1", "i1", "i2", "i4", "i8", "u8", "f2", "f4", "f8", "c8"])
def test_typed_inputs_come_in_native_byte_order(make, order, code):
    (found,) = make([[VALUES.astype(order + code)]])[0]
    assert_array_equal(found, VALUES.astype(code), strict=True)


def test_scalars_and_empty_inputs_keep_their_shapes(make):
    dataset = make([[np.int32(7), np.int32([7]), np.zeros((0, 2))], [1]])
    assert [array.shape for array in dataset[0]] == [(), (1,), (0, 2)]
    assert (dataset.num_inputs(0), dataset.num_inputs(1)) == (3, 1)


@pytest.mark.parametrize("suffix", [".circle", ".tflite", ".onnx"])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([("float32", (2, 3))] * 2, "has 1 input, but .* takes 2"),
        ([("int32", (6,))], "the dtypes differ"),
        ([("float32", (1, 2, 3))], "the ranks differ"),
        ([("float32", (-1, 4))], r"/0/0.*float32\[2, 3\].*'in0'.*\[\?, 4\]: dimension 1 differs"),
    ],
)
def test_a_sample_that_does_not_fit_the_model_says_how(make, suffix, inputs, message):
    dataset = make([[VALUES]], *inputs, suffix=suffix)
    with pytest.raises(DataError, match=message):
        dataset[0]
    with pytest.raises(DataError, match=message):
        dataset.read_input(0, 0)


def test_a_dynamic_dimension_matches_any_size(make):
    dataset = make([[VALUES], [VALUES[:1]]], ("float32", (-1, 3)))
    assert [array.shape for (array,) in dataset] == [(2, 3), (1, 3)]


def test_an_unknown_rank_matches_any_shape(make):
    assert_array_equal(make([[VALUES]], ("float32", None), suffix=".onnx")[0][0], VALUES)


@pytest.mark.parametrize("flag", ["1", "0"])
@pytest.mark.parametrize("shape", [(2, 3), (-1, 3), (2, -1)])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_raw_bytes_take_the_models_dtype_and_shape(make, flag, shape, dtype):
    values = VALUES.astype(dtype)
    (found,) = make([[as_bytes(values)]], (values.dtype.name, shape), raw=flag)[0]
    assert_array_equal(found, values, strict=True)


def test_raw_bytes_stay_bytes_without_a_model(make):
    assert_array_equal(make([[as_bytes(VALUES)]], raw="1")[0][0], as_bytes(VALUES), strict=True)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((5,), "takes 20 bytes"), ((-1, 4), "multiple of 16"), ((-1, -1), "only one dynamic")],
)
def test_raw_bytes_that_do_not_settle_the_shape_are_refused(make, shape, message):
    with pytest.raises(DataError, match=message):
        make([[as_bytes(VALUES)]], ("float32", shape), raw="1")[0]


def test_a_raw_file_with_typed_inputs_is_refused(make):
    with pytest.raises(DataError, match="promises uint8"):
        make([[VALUES]], raw="1")[0]


@pytest.mark.parametrize(
    "out",
    [
        np.zeros((2, 3), "float32"),
        np.zeros(24, "uint8"),
        bytearray(24),
        memoryview(bytearray(25))[1:],
        ctypes.create_string_buffer(24),
    ],
)
def test_an_input_is_read_into_the_callers_buffer(make, out):
    found = make([[VALUES.astype(">f4")]]).read_input(0, 0, out)
    assert bytes(out) == VALUES.tobytes()
    assert_array_equal(found, VALUES, strict=True)
    assert np.shares_memory(found, np.frombuffer(out, "uint8"))


def test_an_input_is_read_into_a_tensor(make):
    out = pytest.importorskip("torch").zeros(2, 3)
    make([[VALUES]]).read_input(0, 0, out)
    assert out.tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    "out",
    [
        np.zeros((2, 3), "int32"),
        np.zeros((2, 3), VALUES.dtype.newbyteorder()),
        np.zeros((3, 2), "float32"),
        np.zeros((3, 2), "float32").T,
        bytearray(25),
        bytes(24),
        [0] * 24,
    ],
)
def test_a_buffer_that_does_not_fit_is_refused_and_untouched(make, out):
    with pytest.raises((OptionError, OptionTypeError), match=r"^out "):
        make([[VALUES]]).read_input(0, 0, out)
    assert not any(bytes(out))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"value": 1}, "no group 'value'"),
        ({"value/0": 1}, "'/value/0' .* is not a group"),
        ({"value/0/0": 1, "value/2/0": 1}, "has '2' but no '1'"),
        ({"value/00/0": 1}, "has '00' but no '0'"),
        ({"value/0/image": 1}, "has 'image' but no '0'"),
        ({"value/0/0/0": 1}, "is not a dataset"),
        ({"value/0/0": "text"}, "not numbers"),
        ({"value/0/0": h5py.Empty("f4")}, "holds no value"),
    ],
)
def test_another_layout_is_explained(tmp_path, members, message):
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file.update(members)
    with pytest.raises(DataError, match=message):
        CalibrationDataset(tmp_path / "c.h5")[0]


@pytest.mark.parametrize(("samples", "message"), [([], "no samples"), ([[]], "no inputs")])
def test_nothing_to_read_is_an_error(make, samples, message):
    with pytest.raises(DataError, match=message):
        make(samples)[0]


def test_an_input_that_was_never_written_is_not_read_as_zeros(tmp_path):
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file.create_dataset("value/0/0", (2**40,), "f4", chunks=(8,))
    with pytest.raises(DataError, match="never written"):
        CalibrationDataset(tmp_path / "c.h5")[0]


async def test_a_loader_stacks_each_input(make):
    dataset = make([[VALUES + i, np.int64(i)] for i in range(11)])
    async with al.DataLoader(dataset, 11, shuffle=True, num_workers=4) as loader:
        ((values, numbers),) = [batch async for batch in loader]
    assert sorted(numbers) == list(range(11))
    assert_array_equal(values, VALUES + numbers[:, None, None])
