"""`dtype`, `device` and `backend` on the CPU."""

import asyncio
import collections

import jax
import numpy as np
import pytest
import torch

import asyncloader as al
from tests.placement.support import collate, first, identity, load, same, through

KINDS = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array}
X, Y = np.linspace(-3, 3, 12).reshape(4, 3).astype("f4"), np.arange(4, dtype="i4")


@pytest.mark.parametrize("backend", KINDS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_one_floating_dtype_rounds_as_torch_does_and_leaves_integers(path, backend, dtype):
    x, y = first(path, (X, Y), dtype=dtype, backend=backend)
    assert isinstance(x, KINDS[backend]) and isinstance(y, KINDS[backend])
    assert same(x, torch.from_numpy(X).to(getattr(torch, dtype)).float().numpy(), dtype)
    assert same(y, Y, "int32")


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_float4_has_its_values(backend):
    batch = collate([0.4, 1.5, -2.9, 6.0], dtype="FP4_E2M1", backend=backend)
    assert same(batch, [0.5, 1.5, -3, 6], "float4_e2m1fn")


@pytest.mark.parametrize(
    ("backend", "dtype"), [("torch", "float4_e2m1fn"), ("torch", "int4"), ("jax", "float6_e2m3fn")]
)
def test_a_dtype_that_the_backend_lacks_is_named(backend, dtype):
    with pytest.raises(al.LoaderError, match=f'field 0 is {dtype}, which backend="{backend}"'):
        collate([(1.0,)], dtype=(dtype,), backend=backend)


def test_each_field_has_its_own_options(path):
    x, y = first(
        path, (X, Y), dtype=(None, "float16"), backend=["torch", "jax"], device=("cpu", None)
    )
    assert isinstance(x, torch.Tensor) and same(x, X, "float32")
    assert isinstance(y, jax.Array) and same(y, Y, "float16")


def test_a_dict_may_be_partial_and_nested():
    pair = collections.namedtuple("Pair", "a b")
    samples = [{"in": pair(1.0, 2), "out": (1.0, 2), "rest": 1.0, "name": "n"}]
    batch = collate(samples, dtype={"in": {"b": "int8"}, "out": "float32"}, backend={"in": "torch"})
    assert [leaf.dtype for leaf in batch["in"]] == [torch.float64, torch.int8]
    assert [leaf.dtype for leaf in (*batch["out"], batch["rest"])] == ["f4", "i8", "f8"]
    assert batch["name"] == ["n"]


def test_one_integer_dtype_leaves_floats():
    x, y = first("read_into", (X, Y), dtype="int64")
    assert same(x, X, "float32") and same(y, Y, "int64")


@pytest.mark.parametrize("options", [{}, {"batch_transform": identity}])
def test_options_reach_arrays_in_lists(options):
    samples = [([np.ones(2), np.ones(3)], 1.0), ([np.ones(1)], 2.0)]
    parts, _ = collate(samples, dtype="float32", backend="torch", **options)
    assert [[(part.dtype, len(part)) for part in row] for row in parts] == [
        [(torch.float32, 2), (torch.float32, 3)],
        [(torch.float32, 1)],
    ]


def test_options_reach_a_list_that_collate_fn_returns():
    x, y = collate([0], collate_fn=lambda _: [torch.ones(2), Y], dtype=("bf16", "i8"))
    assert x.dtype == torch.bfloat16 and same(y, Y, "int64")


def test_unbatched_samples_are_placed_too():
    ((x, y, huge, name),) = load([(X, 3, 2**70, "n")], None, backend="torch")
    assert torch.is_tensor(x) and torch.equal(y, torch.tensor(3)) and (huge, name) == (2**70, "n")
    assert load([(3, "n")], None) == [(3, "n")]


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        ((1, 2), {"dtype": "f4"}, r"field 0 is int64.*dtype=\('float32', None\)"),
        ({"x": 1}, {"dtype": "f4"}, "dtype={'x': 'float32'}"),
        ((1, 2), {"dtype": ("f4",)}, "dtype has 1 entries, but the batch has 2 fields"),
        (1, {"backend": ("torch", None)}, "the batch is a single array"),
        ({"x": 1}, {"device": ("cpu",)}, r"Give a dict with keys from \['x'\]"),
        ({"x": {"a": 1}}, {"dtype": {"x": {"b": "f4"}}}, r"\['b'\], but field \"x\" has only"),
        ((1, "a"), {"dtype": (None, "i4")}, "field 1 is no array"),
        (1j, {"dtype": "f4"}, "complex"),
        (1, {"backend": "tensorflow"}, "backend must be one of"),
        (1, {"backend": "cupy"}, "needs a GPU"),
        (1, {"device": "mps"}, "not supported"),
        (1, {"memory": al.memory.HostMemory}, "must be an instance"),
        (1, {"device_memory": al.memory.HostMemory()}, "Pass it as memory="),
    ],
)
def test_an_option_that_does_not_suit_is_explained(sample, options, message):
    with pytest.raises(al.LoaderError, match=message):
        collate([sample], **options)


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu"), jax.devices("cpu")[0]])
def test_the_cpu_has_several_spellings(device):
    assert same(collate([1, 2], device=device), [1, 2], "int64")


@pytest.mark.parametrize(
    ("value", "stored", "options"),
    [
        (256, "i8", {"dtype": ("uint8",)}),
        (-1, "i1", {"dtype": ("uint64",)}),
        (2**63, "u8", {"dtype": ("int64",)}),
        (2.0**63, "f8", {"dtype": ("int64",)}),
        (np.nan, "f4", {"dtype": ("int32",)}),
        (np.nan, "bfloat16", {"dtype": ("int32",)}),
        (70000, "i4", {"dtype": ("float16",)}),
        (8, "i1", {"dtype": ("int4",)}),
        (2**31, "i8", {"backend": "jax"}),
        (2**32, "u8", {"backend": "jax"}),
        (2**31, "i8", {"backend": "jax", "dtype": "int64"}),
    ],
)
def test_overflow_is_an_error_after_the_batches_that_fit(path, value, stored, options):
    with through(path, (np.array([1, 0, 0, value], stored),), 2, **options) as loader:
        batches = iter(loader)
        assert next(batches)[0].tolist() == [1, 0]
        with pytest.raises(OverflowError, match=r"field 0 holds .* does not fit"):
            next(batches)


def test_the_ends_of_a_range_fit():
    assert same(collate([-128, 127], dtype="int8"), [-128, 127], "int8")
    assert same(collate([-(2**31), 2**31 - 1], backend="jax"), [-(2**31), 2**31 - 1], "int32")


def test_following_the_advice_on_jax_mends_the_same_loader():
    with al.DataLoader(np.array([2**40]), backend="jax") as loader:
        with pytest.raises(OverflowError, match="jax_enable_x64"):
            list(loader)
        jax.config.update("jax_enable_x64", True)
        try:
            assert next(iter(loader)).tolist() == [2**40]
        finally:
            jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("path", ["read_into", "samples", "get_batch", "batch_transform"])
def test_torch_data_stays_torch_unless_told(path):
    arrays = (torch.ones(4, 2, dtype=torch.bfloat16), torch.arange(4))
    assert [leaf.dtype for leaf in first(path, arrays)] == [torch.bfloat16, torch.int64]
    assert [leaf.dtype for leaf in first(path, arrays, backend="numpy")] == ["bfloat16", "i8"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_editing_one_field_in_place_leaves_autograd_on_the_others(path, dtype):
    x, y = first(path, (X, X), backend="torch", dtype=dtype)
    weight = torch.ones(3, dtype=dtype, requires_grad=True)
    loss = (x.mul_(2).requires_grad_() * weight).sum()
    y.zero_()
    loss.backward()
    assert torch.equal(weight.grad, x.sum(0)) and x.grad.eq(1).all()


async def test_a_batch_prefetched_during_an_evaluation_can_be_trained_on():
    weight = torch.ones(3, requires_grad=True)
    async with al.DataLoader(X, 1, backend="torch", num_workers=0, prefetch=2) as loader:
        async for x in loader:
            (x * weight).sum().backward()
            with torch.inference_mode():
                for _ in range(10):
                    await asyncio.sleep(0)
    np.testing.assert_allclose(weight.grad, X.sum(0), atol=1e-6)


def test_a_jax_batch_may_be_donated():
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    results = [double(x) for x in load(X, 2, backend="jax")]
    assert same(np.concatenate(results), 2 * X, "float32")


def test_what_cannot_be_placed_passes_through_or_is_named():
    sparse = torch.eye(2).to_sparse()
    assert collate([0], collate_fn=lambda _: (sparse, X), dtype=(None, "f2"))[0] is sparse
    with pytest.raises(al.LoaderError, match="field 0 is a Tensor that is not one"):
        collate([0], collate_fn=lambda _: (sparse, X), dtype="f2")
