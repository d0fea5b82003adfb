"""`device=` on the simulated GPU, and `pin_memory`."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from asyncloader.errors import LoaderError, OptionError
from asyncloader.torch import DataLoader
from tests.gpu.test_drop_in import test_batches_on_the_gpu_are_torchs  # noqa: F401
from tests.placement.cuda.rigs import TorchRig, simulated


@pytest.fixture
def rig(monkeypatch):
    with simulated(monkeypatch) as simulator:
        yield TorchRig(simulator, monkeypatch)


async def test_async_for_copies_too(rig):
    loader = DataLoader(torch.utils.data.TensorDataset(torch.arange(6)), 3, device="cuda")
    batches = [batch async for batch in loader]
    assert all(type(batch) is list and rig.is_on_device(batch[0]) for batch in batches)
    assert [rig.read(x).tolist() for (x,) in batches] == [[0, 1, 2], [3, 4, 5]]


def test_a_tensor_that_cannot_be_copied_is_an_error(rig):
    loader = DataLoader([torch.eye(2).to_sparse()], None, device="cuda")
    with pytest.raises(OptionError, match="dense"):
        next(iter(loader))


def test_a_device_that_is_not_supported_is_refused_at_once():
    with pytest.raises(LoaderError, match="mps"):
        DataLoader(range(4), device="mps")


@pytest.mark.skipif(torch.__version__ < "2.7", reason="older releases have no torch.accelerator")
def test_pin_memory_calls_each_objects_own_method(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    rows = [{"own": SimpleNamespace(pin_memory=lambda: "pinned")}]
    assert list(DataLoader(rows, None, pin_memory=True)) == [{"own": "pinned"}]
