import enum

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import asyncloader as al
from asyncloader.collate import Pad
from tests.placement.support import collate, identity, load, same

BF16 = ml_dtypes.bfloat16
Colour = enum.IntEnum("Colour", "RED")


@pytest.mark.parametrize(
    ("samples", "values", "dtype"),
    [
        ([1, 2], [1, 2], "int64"),
        ([True, False], [1, 0], "bool"),
        ([True, 2], [1, 2], "int64"),
        ([1, 2.5], [1, 2.5], "float64"),
        ([1, 2j], [1, 2j], "complex128"),
        ([Colour.RED, 5], [1, 5], "int64"),
        ([np.uint8(200), np.int8(-1)], [200, -1], "int16"),
        ([np.uint64(2**53 + 1), -1], [2**53 + 1, -1], "int64"),
        ([2**64 - 1, 1], np.array([2**64 - 1, 1], "u8"), "uint64"),
        ([BF16(1.5), BF16(2)], [1.5, 2], BF16),
        ([np.array(1.5, BF16), np.array(2, BF16)], [1.5, 2], BF16),
        ([np.array(1, "i4"), 2.5], [1, 2.5], "float64"),
        ([np.array([1], "u1"), np.array([0.5], "f4")], [[1], [0.5]], "float32"),
        ([np.ones(1, BF16), np.ones(1, "f4")], [[1], [1]], "float32"),
        ([np.array([1, 2], ">i2")] * 2, [[1, 2]] * 2, "int16"),
        ([np.arange(6).reshape(2, 3).T], [[[0, 3], [1, 4], [2, 5]]], "int64"),
        ([np.ones((0, 4), "f4")] * 2, np.ones((2, 0, 4)), "float32"),
        ([[1, 2], [3, 4]], [[1, 2], [3, 4]], "int64"),
        ([[[1], [2]], np.array([[3], [4.5]])], [[[1], [2]], [[3], [4.5]]], "float64"),
        ([[], []], [[], []], "int64"),
        ([jnp.ones(2), jnp.zeros(2)], [[1, 1], [0, 0]], "float32"),
        ([np.datetime64("2020-01-01")], ["2020-01-01"], "M8[D]"),
        ([np.array(["a"]), np.array(["bcd"])], [["a"], ["bcd"]], "U3"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"batch_transform": identity}])
def test_numbers_are_stacked_and_promoted(samples, values, dtype, options):
    batch = collate(samples, **options)
    assert type(batch) is np.ndarray and same(batch, values, dtype)


@pytest.mark.parametrize(
    "samples",
    [
        ["a", "bc"],
        [b"a", b"b"],
        [None, None],
        ["a", None],
        [["a", "b"], [], ["c"]],
        [[{"id": 1}], [{"id": 2}, {"id": 3}]],
        [{1}, {2}],
    ],
)
def test_the_rest_is_gathered_into_lists(samples):
    assert collate([{"x": sample} for sample in samples]) == {"x": samples}


@pytest.mark.parametrize(
    ("samples", "dtype"),
    [
        ([torch.tensor(1), torch.tensor(2)], torch.int64),
        ([1, torch.tensor(2)], torch.int64),
        ([torch.tensor(1), 2.0], torch.float64),
        ([torch.tensor(1, dtype=torch.uint8), torch.tensor(2.0)], torch.float32),
        ([torch.tensor(v, dtype=torch.bfloat16) for v in (1, 2)], torch.bfloat16),
        ([torch.tensor(v).to(torch.float8_e5m2) for v in (1, 2)], torch.float8_e5m2),
        ([torch.tensor(v, requires_grad=True) for v in (1.0, 2.0)], torch.float32),
    ],
)
def test_tensors_stay_tensors(samples, dtype):
    batch = collate(samples)
    assert batch.dtype == dtype and batch.tolist() == [1, 2]


@pytest.mark.parametrize("options", [{}, {"batch_transform": identity}, {"collate_fn": Pad()}])
def test_one_tensor_field_makes_the_others_tensors_as_in_torch(options):
    samples = [(torch.full((2,), i), i, i / 2, np.ones(1, "f4"), "t") for i in range(3)]
    *ours, text = collate(samples, **options)
    for got, expected in zip(ours, torch.utils.data.default_collate(samples), strict=False):
        assert got.dtype == expected.dtype and torch.equal(got, expected)
    assert text == ["t"] * 3


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (np.ones((3, 2)), np.ones((2, 3)), r"shape \(3, 2\) in sample 2 but \(2, 3\) in sample 3"),
        (torch.ones(2), torch.ones(3), r"shape \(2,\) in sample 2 but \(3,\) in sample 3.*Pad"),
        (torch.ones(0), torch.ones(3), r"shape \(0,\) in sample 2 but \(3,\) in sample 3"),
        ([1, 2], [1], r"shape \(2,\) in sample 2 but \(1,\) in sample 3.*Pad"),
        (1, [1], r"shape \(\) in sample 2 but \(1,\) in sample 3"),
        (1, None, "numeric in sample 2 but None in sample 3"),
        ("?", np.ones(2), "numeric in sample 3 but of type str in sample 2"),
        ((1, 2), (1,), "a tuple of 2 in sample 2 but a tuple of 1 in sample 3"),
        ((1, 2), None, "a tuple of 2 in sample 2 but None in sample 3"),
        (None, (1, 2), "None in sample 2 but a tuple of 2 in sample 3"),
        ({"a": 1}, {"b": 1}, r"\['a'\] in sample 2 but a dict of \['b'\] in sample 3"),
        ({"a": 1}, {"a": 1, "b": 1}, r"\['a', 'b'\] in sample 3"),
        (np.ones(1), np.array(["a"]), "float64 in sample 2 but <U1 in sample 3"),
        (np.datetime64("2020"), 1, "in sample 2 but int64 in sample 3"),
        ([1, 2], [1, None], "in sample 3 is a list that starts with numbers"),
        ([[1], [2]], [[1], [2, 3]], "in sample 3 is a list .* ragged"),
        (np.ones(1), np.ma.array([1], mask=True), "masked values in sample 3"),
        (-1, 2**63, "is 9223372036854775808 in sample 3"),
        (0.5, 2**70, "is 1180591620717411303424 in sample 3"),
    ],
)
def test_samples_that_do_not_fit_together_are_named(one, other, message):
    samples = [{"in": {"x": value}} for value in (0, 0, one, other)]
    with pytest.raises(al.LoaderError, match=f'field "in/x" .*{message}'):
        load(samples, 2)


def test_the_dtypes_that_clash_are_named_and_not_the_first_that_differ():
    with pytest.raises(ValueError, match="int64 in sample 0 but <U1 in sample 2"):
        collate([np.array([1]), np.array([1.5]), np.array(["a"])])


def test_a_ragged_batch_names_both_files(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"12")
    (tmp_path / "b.bin").write_bytes(b"123")
    files = al.datasets.FileDataset(str(tmp_path / "*.bin"))
    with pytest.raises(
        ValueError, match=r"\(2,\) in sample 0 .*a\.bin.*\(3,\) in sample 1 .*b\.bin"
    ):
        load(files, 2, transform=list)


TOKENS = [[1, 2, 3], [], [4]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 2, 3], [0, 0, 0], [4, 0, 0]]),
        ({"value": -1, "side": "left"}, [[1, 2, 3], [-1, -1, -1], [-1, -1, 4]]),
        ({"multiple_of": 2}, [[1, 2, 3, 0], [0, 0, 0, 0], [4, 0, 0, 0]]),
        ({"multiple_of": 4, "side": "left"}, [[0, 1, 2, 3], [0, 0, 0, 0], [0, 0, 0, 4]]),
    ],
)
@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_pad_fills_in_a_loader_and_alone(make, options, expected):
    samples, pad = list(map(make, TOKENS)), Pad(**options)
    for batch in (collate(samples, collate_fn=pad), pad(samples)):
        assert same(batch, expected, "int64")
        assert torch.is_tensor(batch) == (make is torch.tensor)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pad_gives_lengths_and_a_mask(side):
    samples = [{"ids": ids, "label": 7, "name": "n"} for ids in TOKENS]
    batch = collate(samples, collate_fn=Pad(side=side, multiple_of=4, lengths=True, mask=True))
    ids, lengths, mask = batch["ids"]
    assert same(lengths, [3, 0, 1], "int64") and same(mask, ids > 0, "bool")
    assert batch["label"].tolist() == [7] * 3 and batch["name"] == ["n"] * 3
    assert same(Pad(lengths=True)(TOKENS)[1], [3, 0, 1], "int64")
    assert same(Pad(mask=True)(TOKENS)[1].sum(1), [3, 0, 1], "int64")


def test_pad_fills_every_axis_and_describes_one():
    pad = Pad(axis=-1, side="left", lengths=True)
    padded, lengths = pad([np.ones((1, 3), "f4"), np.ones((2, 1), "f4"), []])
    assert same(padded, [[[1, 1, 1], [0, 0, 0]], [[0, 0, 1], [0, 0, 1]], [[0] * 3] * 2], "f4")
    assert lengths.tolist() == [3, 1, 0]


def test_pad_takes_a_value_for_each_field_and_leaves_fields_out():
    samples = [{"ids": ids, "labels": ids, "box": [1, 2]} for ids in TOKENS]
    batch = Pad({"labels": -100}, fields=["ids", "labels"], lengths=True)(samples)
    assert batch["ids"][0][2].tolist() == [4, 0, 0]
    assert batch["labels"][0][2].tolist() == [4, -100, -100]
    assert same(batch["box"], [[1, 2]] * 3, "int64")
    with pytest.raises(ValueError, match='field "labels" has shape'):
        Pad(fields="ids")(samples)


def test_pad_takes_a_batch_of_empty_lists():
    assert same(Pad(-100)([[], []]), [[], []], "int64")


def test_placement_reaches_what_pad_adds():
    ids, mask = collate(TOKENS, collate_fn=Pad(mask=True), dtype=("int32", "bf16"), backend="torch")
    assert (ids.dtype, mask.dtype) == (torch.int32, torch.bfloat16)
    assert mask.tolist() == [[1, 1, 1], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(-1, "u1"), (0.5, "i8"), (np.nan, "i8"), (2**70, "i8"), (2, "?"), (-1e9, "f2")],
)
def test_pad_refuses_a_value_that_the_field_cannot_hold(value, dtype):
    with pytest.raises(al.LoaderError, match=f"does not fit field 0, which is {np.dtype(dtype)}"):
        Pad(value)([(np.ones(1, dtype),)])


@pytest.mark.parametrize("value", [np.nan, -np.inf, 0.1])
@pytest.mark.parametrize("dtype", ["f4", BF16])
def test_pad_rounds_its_value_to_a_floating_field(value, dtype):
    padded = Pad(value)([np.ones(1, dtype), np.ones(2, dtype)])
    assert padded[0, 1].tobytes() == np.array(value).astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("options", "samples", "message"),
    [
        ({"value": "0"}, [], "must be a real number"),
        ({"side": "top"}, [], "side must be"),
        ({"multiple_of": 0}, [], "multiple_of must be at least 1"),
        ({"fields": 1.5}, [], "fields must be a list"),
        ({"mask": "no"}, [], "mask must be True or False"),
        ({}, [], "no samples"),
        ({"axis": 1}, [[1]], "does not exist in the data, of rank 1"),
        ({"fields": ["idz"]}, [{"ids": [1]}], "'idz'.* only field \"ids\""),
        ({}, [[1], [[1]]], "Padding cannot add an axis"),
    ],
)
def test_pad_explains_a_bad_option(options, samples, message):
    with pytest.raises(al.LoaderError, match=message):
        Pad(**options)(samples)
