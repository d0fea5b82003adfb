import jax
import numpy as np
import pytest
import torch

import asyncloader as al
from asyncloader.transforms import Normalize
from tests.placement.support import PATHS, as_numpy, collate, first, identity, same

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def images(shape, dtype="uint8"):
    return np.random.default_rng(0).integers(0, 256, shape).astype(dtype)


def test_normalize_gives_the_values_of_libtorch():
    ones = np.ones((2, 3, 4, 4), "f4")
    batch = collate(list(ones), batch_transform=Normalize([0.5, 1.5, -1.5], [0.1, 0.2, 0.2]))
    assert same(batch, ones * np.reshape([5, -2.5, 12.5], (3, 1, 1)), "float32")
    assert same(Normalize(0.5, 0.1)(ones), 5 * ones, "float32")


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("stored", ["uint8", "int32", "float32"])
@pytest.mark.parametrize(("shape", "axis"), [((5, 3, 6, 7), 1), ((5, 6, 7, 3), -1), ((5, 3), 1)])
def test_fused_and_unfused_values_are_identical(shape, axis, stored, dtype):
    x, y = images(shape, stored), np.arange(5)
    normalize = Normalize(MEAN, STD, axis=axis, dtype=dtype)
    alone, _ = normalize((x, y))
    scaled = np.moveaxis(x, axis, -1).astype("f8") / (255 if stored == "uint8" else 1)
    exact = np.moveaxis((scaled - MEAN) / STD, -1, axis)
    tolerance = {"float32": 1e-6, "float64": 1e-14, "float16": 1e-3, "bfloat16": 1e-2}[dtype]
    np.testing.assert_allclose(alone.astype("f8"), exact, rtol=tolerance, atol=tolerance)
    for path in PATHS:
        for functions in ([normalize], [identity, normalize], [normalize, identity]):
            got, labels = first(path, (x, y), batch_transform=functions)
            assert same(got, alone, dtype) and same(labels, y, "int64"), path


@pytest.mark.parametrize(("shape", "axis"), [((9, 3, 128, 128), 1), ((9, 128, 128, 3), 3)])
def test_a_batch_larger_than_the_cache_equals_its_samples_done_singly(shape, axis):
    x = images(shape)
    (fused,) = first("read_into", (x,), batch_transform=Normalize(MEAN, STD, axis=axis))
    (singly,) = first("samples", (x,), transform=Normalize(MEAN, STD, axis=axis - 1))
    assert same(fused, singly, "float32")


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_a_chain_and_a_later_dtype_round_as_they_do_unfused(backend):
    x, chain = images((4, 3, 5, 5)), [Normalize(MEAN, STD, dtype="f2"), Normalize(0.1, 3)]
    expected = chain[1](chain[0](x)).astype("bfloat16")
    for functions in (chain, [*chain, identity]):
        (got,) = first("read_into", (x,), batch_transform=functions, dtype="bf16", backend=backend)
        assert same(got, expected, "bfloat16")


@pytest.mark.parametrize("dtype", ["int8", "uint16", "float32"])
def test_only_uint8_is_scaled(dtype):
    assert Normalize(0, 1)(np.array([51], dtype)).tolist() == [51]
    assert Normalize(0, 1)(np.array([0, 255], "uint8")).tolist() == [0, 1]


@pytest.mark.parametrize("field", ["in/image", ("in", "image"), "in", -1])
@pytest.mark.parametrize("after", [[], [identity]])
def test_field_chooses_what_is_normalized(field, after):
    samples = [{"label": 4, "in": {"image": np.array([4.0])}}]
    batch = collate(samples, batch_transform=[Normalize(2, 2, field=field), *after])
    assert same(batch["in"]["image"], [[1]], "float32") and same(batch["label"], [4], "int64")


@pytest.mark.parametrize(
    ("make", "kind"), [(torch.ones, torch.Tensor), (jax.numpy.ones, jax.Array)]
)
@pytest.mark.parametrize("after", [[], [identity]])
def test_the_framework_is_kept_and_the_input_is_not_changed(make, kind, after):
    source = make(2)
    batch = collate([0], collate_fn=lambda _: source, batch_transform=[Normalize(3, 2), *after])
    assert isinstance(batch, kind) and batch.tolist() == [-1, -1]
    assert as_numpy(source).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((0, 0), {}, "std must not be zero"),
        (([1, 2], [1, 2, 3]), {}, "mean has 2 values but std has 3"),
        ((np.nan, 1), {}, "mean must be finite"),
        (("0.5", 1), {}, "mean must be a number"),
        ((0, 1), {"dtype": "int32"}, "floating dtype"),
    ],
)
def test_bad_constants_are_refused_at_once(arguments, options, message):
    with pytest.raises(al.LoaderError, match=message):
        Normalize(*arguments, **options)


@pytest.mark.parametrize("after", [[], [identity]])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"3 values for axis 1, but field 0 has shape \(1, 5, 5, 3\).*-1 for HWC"),
        ({"field": 1}, "field 1 is not one"),
        ({"field": "image"}, "only field 0, field 1"),
    ],
)
def test_a_batch_that_does_not_suit_is_explained(options, message, after):
    with pytest.raises(al.LoaderError, match=message):
        collate(
            [(images((5, 5, 3)), "a")], batch_transform=[Normalize(MEAN, STD, **options), *after]
        )
