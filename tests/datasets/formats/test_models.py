import sys

import numpy as np
import onnx
import pytest

import asyncloader as al
from asyncloader.datasets import open_files
from asyncloader.datasets._formats.hdf5.models import read_model
from asyncloader.errors import DataError, OptionError
from tests.datasets.formats.calibration_files import (
    as_bytes,
    onnx_bytes,
    write_model,
    write_samples,
)

each_format = pytest.mark.parametrize("suffix", [".circle", ".tflite", ".onnx"])


def inputs_of(path):
    return [str(each) for each in read_model(*open_files(path)).inputs]


@each_format
def test_inputs_come_in_order_with_their_dynamic_dimensions(tmp_path, suffix):
    declared = [("float32", (-1, 3)), ("bool", ()), ("bfloat16", (2,)), ("int8", (1, 0))]
    path = write_model(tmp_path / f"m{suffix}", *declared)
    assert inputs_of(path) == ["float32[?, 3]", "bool[]", "bfloat16[2]", "int8[1, 0]"]


@each_format
@pytest.mark.parametrize("dtype", ["string", "int4"])
def test_a_type_without_whole_byte_numbers_is_refused_by_name(tmp_path, suffix, dtype):
    with pytest.raises(DataError, match=f"'in0' .* has type {dtype.upper()}"):
        inputs_of(write_model(tmp_path / f"m{suffix}", (dtype, (2,))))


@each_format
def test_a_model_without_inputs_is_refused(tmp_path, suffix):
    with pytest.raises(DataError, match="no inputs"):
        inputs_of(write_model(tmp_path / f"m{suffix}"))


@each_format
def test_a_model_cut_anywhere_is_an_error_or_gives_the_same_inputs(tmp_path, suffix):
    path = write_model(tmp_path / f"m{suffix}", ("int16", (-1, 3)), ("int64", (7,)))
    whole, refused = path.read_bytes(), 0
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        try:
            assert inputs_of(path) == ["int16[?, 3]", "int64[7]"]
        except DataError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > len(whole) * 0.8


@each_format
def test_a_changed_byte_raises_nothing_but_our_error(tmp_path, suffix):
    path = write_model(tmp_path / f"m{suffix}", ("int16", (-1, 3)), ("int64", (7,)))
    whole, refused = path.read_bytes(), 0
    for at in range(len(whole)):
        for byte in (b"\0", b"\x7f", b"\xff"):
            path.write_bytes(whole[:at] + byte + whole[at + 1 :])
            try:
                inputs_of(path)
            except DataError:
                refused += 1
    assert refused > len(whole) / 2


@pytest.mark.parametrize(
    ("real", "named", "message"),
    [
        (".tflite", ".circle", "holds a .tflite model"),
        (".circle", ".tflite", "holds a .circle model"),
        (".circle", ".onnx", "holds a .circle model"),
        (".onnx", ".tflite", "is not a .tflite model"),
    ],
)
def test_a_mislabelled_model_is_refused(tmp_path, real, named, message):
    path = write_model(tmp_path / f"m{real}", ("int8", (1,))).rename(tmp_path / f"m{named}")
    with pytest.raises(DataError, match=message):
        inputs_of(path)


@each_format
def test_a_git_lfs_pointer_is_recognised(tmp_path, suffix):
    path = tmp_path / f"m{suffix}"
    path.write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    with pytest.raises(DataError, match="git lfs pull"):
        inputs_of(path)


def test_the_suffix_must_be_known_but_may_be_in_capitals(tmp_path):
    path = write_model(tmp_path / "m.onnx", ("int8", (1,))).rename(tmp_path / "M.ONNX")
    assert inputs_of(path) == ["int8[1]"]
    with pytest.raises(OptionError, match=r"\.circle, \.tflite or \.onnx"):
        inputs_of(path.rename(tmp_path / "m.pt"))


def test_initializers_are_not_inputs_and_external_data_is_not_loaded(tmp_path):
    weight = onnx.TensorProto(name="w", data_type=1, dims=[2], data_location="EXTERNAL")
    weight.external_data.add(key="location", value="absent.bin")
    sparse = onnx.SparseTensorProto(values=onnx.TensorProto(name="s"))
    inputs = [onnx.helper.make_tensor_value_info(name, 1, [2]) for name in "wxs"]
    path = tmp_path / "m.onnx"
    path.write_bytes(onnx_bytes(inputs, initializer=[weight], sparse_initializer=[sparse]))
    assert [each.name for each in read_model(*open_files(path)).inputs] == ["x"]


def test_an_onnx_input_that_is_no_tensor_is_refused(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(onnx_bytes([onnx.helper.make_tensor_sequence_value_info("x", 1, [2])]))
    with pytest.raises(DataError, match="sequence_type"):
        inputs_of(path)


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    path = write_model(tmp_path / "m.tflite", ("int8", (1,)))
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(ImportError, match="pip install onnx tflite circle-schema"):
        inputs_of(path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("one-vscode/test_onnx.circle", ["float32[1, 3, 224, 224]"]),
        ("one-vscode/model.tflite", ["float32[1, 1, 1, 32]"] * 2),
        ("tflite-micro/simple_add_model.tflite", ["int8[?, 128, 128, 1]"] * 2),
        ("tflite-micro/hello_world_float.tflite", ["float32[?, 1]"]),
        ("tflite-micro/hello_world_int8.tflite", ["int8[?, 1]"]),
        ("tflite-micro/person_detect.tflite", ["int8[1, 96, 96, 1]"]),
        ("tflite-micro/micro_speech_quantized.tflite", ["int8[1, 1960]"]),
        ("tflite-micro/audio_preprocessor_int8.tflite", ["int16[1, 480]"]),
        ("tflite-micro/trained_lstm.tflite", ["float32[1, 28, 28]"]),
        ("tflite-micro/trained_lstm_int8.tflite", ["int8[1, 28, 28]"]),
        ("tflite-micro/micro_speech_lstm.tflite", ["int8[1, 49, 257]"]),
    ],
)
def test_public_models_shape_raw_bytes_and_fail_when_halved(public_data, tmp_path, name, expected):
    model = public_data / name
    assert inputs_of(model) == expected
    rng = np.random.default_rng(0)
    arrays = [
        rng.integers(100, size=[size or 3 for size in each.shape]).astype(each.dtype)
        for each in read_model(*open_files(model)).inputs
    ]
    path = write_samples(tmp_path / "raw.h5", [map(as_bytes, arrays)], raw="1")
    for found, array in zip(al.datasets.CalibrationDataset(path, model)[0], arrays, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)
    half = tmp_path / model.name
    half.write_bytes(model.read_bytes()[: model.stat().st_size // 2])
    with pytest.raises(DataError, match="truncated or damaged"):
        inputs_of(half)
