"""Each way to ask for a GPU wrongly names the cause and the fix. None falls back to the CPU."""

import sys

import numpy as np
import pytest
import torch  # now, since its import looks through CuPy, which a test hides

import asyncloader as al
from asyncloader.memory import (
    DeviceMemory,
    HostMemory,
    ManagedMemory,
    PinnedMemory,
    TorchMemory,
    _driver,
)
from tests.placement.cuda.contract import BATCH_BYTES, each_its_own, numbered, on_gpu

DATA = np.zeros((4, 2), np.float32)


def loader(device="cuda", **options):
    return al.DataLoader(DATA, 2, device=device, **options)


each_user = pytest.mark.parametrize(
    "use", [loader, PinnedMemory, DeviceMemory, ManagedMemory, TorchMemory]
)


@each_user
def test_no_cupy(monkeypatch, use):
    monkeypatch.setattr(_driver, "_driver", None)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"needs CuPy.*pip install cupy-cuda13x"):
        use()


@each_user
def test_no_driver(use):
    if pytest.importorskip("cupy").cuda.runtime.driverGetVersion():
        pytest.skip("this machine has a CUDA driver")
    with pytest.raises(al.LoaderError, match=r"InsufficientDriver.*nvidia-smi.*device=\"cpu\""):
        use()


@each_user
@pytest.mark.parametrize("device", ["cuda:2", "cuda:-1", 7])
def test_an_index_out_of_range(simulator, use, device):
    with pytest.raises(al.LoaderError, match=r"no cuda:-?\d: .* 2 GPUs.*CUDA_VISIBLE_DEVICES"):
        use(device)


@each_user
@pytest.mark.parametrize("device", ["mps", "metal", "cuda:x", ""])
def test_a_device_that_we_do_not_support(use, device):
    with pytest.raises(al.LoaderError, match=f'{device!r} is not supported. Use "cpu", "cuda"'):
        use(device)


def test_torchs_own_name_for_metal():
    with pytest.raises(al.LoaderError, match=r"mps.* is not supported"):
        loader(torch.device("mps"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: loader(memory=DeviceMemory()), "host cannot write.*Pass it as device_memory="),
        (lambda: loader(device_memory=HostMemory()), "is host memory. Pass it as memory="),
        (lambda: loader(device_memory=PinnedMemory()), "is host memory. Pass it as memory="),
        (lambda: loader(device_memory=DeviceMemory), "must be an instance"),
        (lambda: loader(device_memory=DeviceMemory(1)), 'go to cuda:0. Pass device="cuda:1"'),
        (lambda: loader("cpu", device_memory=DeviceMemory()), "go to the CPU. Pass device="),
        (lambda: loader((0, 1), device_memory=DeviceMemory()), "go to cuda:0, cuda:1"),
        (lambda: DeviceMemory("cpu"), "needs a GPU, not 'cpu'"),
        (lambda: loader(backend="numpy"), "holds host arrays.*Choose"),
        (lambda: loader("cpu", backend="cupy"), "needs a GPU.*Set device="),
        (lambda: list(al.DataLoader(["a"], device="cuda")), "no numeric array"),
        (lambda: al.record_stream(DATA, "side"), "must be a CuPy or torch stream"),
    ],
)
def test_options_that_do_not_fit_together(simulator, make, message):
    with pytest.raises(al.LoaderError, match=message):
        make()


def test_a_torch_without_cuda(simulator):
    if torch.cuda.device_count():
        pytest.skip("this torch has a GPU")
    with pytest.raises(al.LoaderError, match="Install a CUDA build of torch"):
        loader(backend="torch")


def test_a_jax_without_cuda(simulator):
    if pytest.importorskip("jax").default_backend() == "gpu":
        pytest.skip("this JAX has a GPU")
    with pytest.raises(al.LoaderError, match=r"pip install 'jax\[cuda13\]'"):
        loader(backend="jax")


@pytest.mark.parametrize(
    ("backend", "kind"), [("cupy", "pinned"), ("cupy", "device"), ("torch", "device")]
)
def test_exhausted_memory_gives_the_size_and_the_loader_recovers(gpu, simulator, kind):
    simulator.capacity[kind] = BATCH_BYTES - 1
    with on_gpu(gpu, numbered(3), timeout=10) as batches:
        with pytest.raises(al.OutOfMemory, match=f"{BATCH_BYTES:,} bytes.*Lower batch_size"):
            list(batches)
        simulator.capacity[kind] = 1 << 30
        assert [np.unique(gpu.read(batch)).tolist() for batch in batches] == each_its_own(3)
