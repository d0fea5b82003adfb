import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import asyncloader as al
from tests.placement.support import collate

SPELLINGS = {
    "float32": [
        "float32",
        "FP32",
        "f4",
        ">f4",
        "torch.float",
        torch.float,
        np.float32,
        jnp.float32,
    ],
    "float64": ["double", "fp64", float, torch.double, np.dtype("f8")],
    "float16": ["half", "FP16", "torch.half", torch.float16],
    "bfloat16": ["bfloat16", "BF16", torch.bfloat16, ml_dtypes.bfloat16, jnp.bfloat16],
    "float8_e4m3fn": ["FP8_E4M3", torch.float8_e4m3fn, ml_dtypes.float8_e4m3fn],
    "float8_e5m2": ["FP8_E5M2", "torch.float8_e5m2", jnp.float8_e5m2],
    "float4_e2m1fn": ["FP4_E2M1", "float4_e2m1fn", ml_dtypes.float4_e2m1fn],
    "int32": ["INT32", "torch.int", torch.int],
    "int64": ["long", int, torch.long],
    "uint8": ["u1", torch.uint8],
    "bool": ["bool", bool, torch.bool],
    "complex64": ["torch.cfloat", torch.cfloat],
}


@pytest.mark.parametrize(("name", "spellings"), SPELLINGS.items())
def test_every_spelling_gives_the_dtype(name, spellings):
    for spelling in spellings:
        batch = collate([0.0, 1.0], dtype=spelling)
        assert batch.dtype == np.dtype(name) and batch.tolist() == [0, 1], spelling


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("float", 'Say "float32" or "float64"'),
        ("int", 'Say "int32" or "int64"'),
        ("FP4_E3M0", "float4_e2m1fn"),
        ("flaot32", "unknown"),
        ("f4,,", "unknown"),
        (32, "unknown"),
        (torch.qint8, "unknown"),
        (torch.float4_e2m1fn_x2, "unknown"),
        (str, "not a numeric type"),
        ("U2", "not a numeric type"),
        (object, "not a numeric type"),
    ],
)
def test_a_bad_dtype_is_refused_by_the_constructor(spelling, message):
    with pytest.raises(al.LoaderError, match=message):
        al.DataLoader([1.0], dtype=spelling)
