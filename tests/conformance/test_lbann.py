"""The values that LBANN's tests expect of its data packer, on its HRRL sample."""

import numpy as np
import pytest

import asyncloader as al
from asyncloader.collate import pack_field, pack_fields

SCALARS = {
    "Epmax": 15.2486634101312,
    "Etot": 0.0426354341969429,
    "N": 64037572840.4818,
    "T": 5.34505173275895,
    "alpha": 32.6826031770453,
}
# The first three pixels and the last are LBANN's.
IMAGE = np.array(
    [456.288777930614, 231.340700217946, 113.528447010204, *range(8), 123.587537036166]
)
FIELDS = {**SCALARS, "Image": IMAGE, "samples": IMAGE, "responses": list(SCALARS.values())}
SAMPLE = {"000000334": FIELDS}


def matrix(height, width=1):
    return np.zeros((height, width), np.float32, order="F")


@pytest.mark.parametrize("sample", [SAMPLE, FIELDS], ids=["under its id", "bare"])
@pytest.mark.parametrize(
    ("field", "height"),
    [*((name, 1) for name in SCALARS), ("Image", 12), ("samples", 12), ("responses", 5)],
)
def test_a_field_fills_its_column_and_reports_its_size(sample, field, height):
    out = matrix(height, 3)
    assert pack_field(sample, field, out, 1) == height
    assert out[:, 1] == pytest.approx(np.ravel(FIELDS[field]))
    assert not out[:, [0, 2]].any()


def test_several_fields_of_several_samples_are_packed_at_once():
    out = {"samples": matrix(12, 2), "responses": matrix(5, 2)}
    pack_fields([SAMPLE, {"000000335": {**FIELDS, "samples": -IMAGE}}], out)
    assert out["samples"].ravel(order="K") == pytest.approx([*IMAGE, *-IMAGE])
    assert out["responses"].ravel(order="K") == pytest.approx(2 * list(SCALARS.values()))


@pytest.mark.parametrize(
    ("field", "height", "text"),
    [
        ("labels", 1, "is missing"),
        ("foo", 1, "is missing"),
        ("responses", 12, "has 5 values, but its matrix has 12 rows"),
        ("samples", 5, "has 12 values, but its matrix has 5 rows"),
    ],
)
def test_an_absent_field_or_a_wrong_height_names_the_field_and_the_id(field, height, text):
    out = {"Epmax": matrix(1), field: matrix(height)}
    with pytest.raises(al.LoaderError, match=f"\"{field}\" of sample 0 .*'000000334'.* {text}"):
        pack_fields([SAMPLE], out)
    assert not any(written.any() for written in out.values())


def test_a_root_with_two_ids_is_an_error():
    with pytest.raises(al.LoaderError, match="is missing"):
        pack_field({**SAMPLE, "000000335": FIELDS}, "Epmax", matrix(1), 0)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint32", "uint64"])
def test_each_of_its_element_types_is_cast_from_a_nested_path(dtype):
    out = matrix(3)
    pack_field({"000000001": {"inputs": {"x": np.array([1, 2, 3], dtype)}}}, "inputs/x", out, 0)
    assert out[:, 0].tolist() == [1, 2, 3]


def test_the_leading_dimension_may_exceed_the_height():
    storage = matrix(4, 2)
    pack_fields([{"x": [1, 2, 3]}, {"x": [4, 5, 6]}], {"x": storage[:3]})
    assert storage.ravel(order="K").tolist() == [1, 2, 3, 0, 4, 5, 6, 0]
