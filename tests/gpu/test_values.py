"""Kernels, resources and errors on a real card."""

import re
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest

import asyncloader as al
from asyncloader import memory
from tests import ROOT
from tests.placement.cuda.contract import each_its_own, numbered, on_gpu

TARGETS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def hard_values(source):
    """Every 16-bit float, and for wider types every rounding tie with its neighbours."""
    dtype = np.dtype(source)
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    if dtype.kind == "i":
        return np.random.default_rng(0).integers(-(2**31), 2**31, 1 << 18).astype(dtype) | 1
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    near = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
    return near if source == "float32" else near.astype(np.float64) * (1 + 2.0**-40)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "source", ["uint8", "int8", "int16", "int64", "float16", "bfloat16", "float32", "float64"]
)
def test_a_cast_gives_the_bits_of_numpy(card, source, target):
    gpu = card.rig("torch")
    with np.errstate(all="ignore"):
        values = hard_values(source)
        if values.dtype.kind == "i":
            values = values[np.abs(values / 1.0) <= float(ml_dtypes.finfo(target).max)]
            values = np.append(values, values.dtype.type(1))
        wanted = values.astype(target)
    with pytest.MonkeyPatch.context() as patch, on_gpu(gpu, values[None], dtype=target) as loader:
        patch.setattr("warnings.filters", [("ignore", None, RuntimeWarning, None, 0)])
        got = gpu.read(next(iter(loader)))[0]
    bits = f"u{wanted.itemsize}"
    with np.errstate(all="ignore"):
        same = (got.view(bits) == wanted.view(bits)) | (np.isnan(got) & np.isnan(wanted))
    assert same.all(), f"{values[~same][:5]} gave {got[~same][:5]}, not {wanted[~same][:5]}"


@pytest.mark.parametrize("source", ["int32", "float16", "float32", "float64"])
@pytest.mark.parametrize("target", ["float32", "float64", "bfloat16"])
def test_normalize_gives_the_bits_of_the_cpu_from_any_source(card, source, target):
    gpu = card.rig("torch")
    values = (np.random.default_rng(0).standard_normal((4096, 5)) * 100).astype(source)
    normalize = al.transforms.Normalize(np.arange(5) / 3, [0.1, 3, 1e41, 7, -2], dtype=target)
    with on_gpu(gpu, values, 4096, batch_transform=normalize) as loader:
        (batch,) = loader
    assert gpu.read(batch).tobytes() == normalize(values).tobytes()


@pytest.mark.parametrize(
    "kind", [memory.PinnedMemory, memory.DeviceMemory, memory.ManagedMemory, memory.TorchMemory]
)
@pytest.mark.parametrize("adaptor", [lambda r: r, memory.Pooled, memory.Tracked])
def test_each_resource_keeps_the_contract(kind, adaptor):
    al.testing.check_memory_resource(adaptor(kind()))


def test_pinned_memory_is_pinned():
    from cupy.cuda.pinned_memory import is_memory_pinned

    with al.DataLoader(numbered(1), 8, memory=memory.PinnedMemory()) as loader:
        assert is_memory_pinned(next(iter(loader)).ctypes.data)


@pytest.mark.parametrize("kind", [memory.DeviceMemory, memory.TorchMemory])
def test_exhaustion_is_named_and_the_card_goes_on(gpu, kind):
    with pytest.raises(al.OutOfMemory, match="batch_size"):
        kind().allocate(1 << 46)
    with on_gpu(gpu, numbered(2), device_memory=memory.Tracked(kind())) as loader:
        assert [np.unique(gpu.read(batch)).tolist() for batch in loader] == each_its_own(2)


def test_a_device_is_found_by_any_spelling(card):
    import cupy

    torch, jax = card.rig("torch").torch, card.rig("jax").jax
    for device in ("CUDA:0", 0, torch.device("cuda"), cupy.cuda.Device(0), jax.devices()[0]):
        assert str(al.DataLoader([1], device=device).options.device) == "cuda:0"
    with pytest.raises(al.LoaderError, match="no cuda:99"):
        al.DataLoader([1], device="cuda:99")


def test_torch_samples_stay_torch_and_fields_are_independent_for_autograd(card):
    torch = card.rig("torch").torch
    dataset = torch.utils.data.TensorDataset(torch.ones(4, 2), torch.ones(4, 2))
    with al.DataLoader(dataset, 4, device="cuda") as loader:
        ((inputs, targets),) = loader
    weight = torch.ones(2, device="cuda", requires_grad=True)
    loss = (inputs * weight).sum()
    targets += 1
    loss.backward()
    assert weight.grad.tolist() == [4, 4]


def run_script(code):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)


def test_a_failed_kernel_reaches_the_consumer():
    done = run_script("""
        import cupy, numpy, asyncloader as al
        fail = cupy.RawKernel('extern "C" __global__ void fail() { asm("trap;"); }', "fail")
        try:
            for batch in al.DataLoader(numpy.zeros((1000, 8)), device="cuda", timeout=20):
                if "failed" not in dir():
                    failed = fail((1,), (1,), ())
        except al.LoaderError as error:
            print(type(error).__name__, error)
    """)
    assert "DeviceError CUDA failed on cuda:0" in done.stdout, done.stderr


@pytest.mark.parametrize("backend", ["cupy", "torch", "jax"])
def test_exit_in_the_middle_of_an_epoch_is_silent(card, backend):
    card.rig(backend)
    done = run_script(f"""
        import numpy, asyncloader as al
        loader = al.DataLoader(numpy.zeros((999, 9999)), 9, device="cuda", backend={backend!r})
        batches = iter(loader)
        kept = next(batches)
    """)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_the_training_example_learns(card):
    pytest.importorskip("sklearn")
    card.rig("torch")
    done = run_script("""
        import runpy, sys
        sys.path.insert(0, "examples")
        runpy.run_path("examples/train_gpu.py", run_name="__main__")
    """)
    assert float(re.findall(r"accuracy ([\d.]+)%", done.stdout)[-1]) > 94, done.stderr
    assert "cuda:0" in done.stdout
