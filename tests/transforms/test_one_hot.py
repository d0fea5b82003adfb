import jax.numpy as jnp
import numpy as np
import pytest
import torch

import asyncloader as al
from asyncloader.errors import DataError, OptionError
from asyncloader.transforms import OneHot


@pytest.mark.parametrize("option", ["transform", "batch_transform"])
def test_the_last_field_is_encoded_in_a_sample_or_a_batch(option):
    dataset = al.datasets.ArrayDataset(np.arange(2), np.array([2, 0]))
    with al.DataLoader(dataset, 2, **{option: OneHot(3)}) as loader:
        [(inputs, targets)] = loader
    assert (inputs.tolist(), targets.tolist()) == ([0, 1], [[0, 0, 1], [1, 0, 0]])
    assert targets.dtype == np.float32


@pytest.mark.parametrize("shape", [(), (0,), (4,), (2, 3)])
def test_the_new_axis_comes_last(shape):
    labels = np.random.default_rng(0).integers(200, size=shape, dtype=np.uint8)
    encoded = OneHot(300, dtype="int8")(labels)
    np.testing.assert_array_equal(encoded, np.eye(300, dtype=np.int8)[labels], strict=True)


@pytest.mark.parametrize("make", [torch.tensor, jnp.array])
def test_a_framework_array_stays_in_its_framework(make):
    batch = {"y": {"digit": make([1, 0])}, "name": ["a", "b"]}
    encoded = OneHot(2, field="y/digit", dtype="bfloat16")(batch)["y"]["digit"]
    assert type(encoded) is type(batch["y"]["digit"])
    assert (encoded.tolist(), "bfloat16" in str(encoded.dtype)) == ([[0, 1], [1, 0]], True)


@pytest.mark.parametrize("label", [-1, 3])
def test_a_class_out_of_range_is_named(label):
    with pytest.raises(DataError, match=f"field 1 holds the class {label}"):
        OneHot(3)((None, np.array([0, label])))


@pytest.mark.parametrize("labels", [[0.5], ["cat"], [None]])
def test_only_integers_are_classes(labels):
    with pytest.raises(OptionError, match="integer class numbers"):
        OneHot(3)(labels)
