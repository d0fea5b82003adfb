"""torch's kind of loader with a GPU. `tests/torch` also runs the first test on the simulator."""

import numpy as np
import pytest


@pytest.fixture
def rig(card):
    return card.rig("torch")


def test_batches_on_the_gpu_are_torchs(rig):
    import torch

    from asyncloader.torch import DataLoader

    rows = [{"x": torch.full((300, 300), i), "y": i / 2, "name": str(i)} for i in range(30)]
    torch.manual_seed(0)
    expected = list(torch.utils.data.DataLoader(rows, 4, True))
    torch.manual_seed(0)
    loader, reads = DataLoader(rows, 4, True, device="cuda"), []
    with rig.using(rig.stream()):
        for batch in loader:  # each is dropped while its kernels are still queued
            assert rig.is_on_device(batch["x"])
            reads.append((rig.read_later(batch["x"]), rig.read_later(batch["y"]), batch["name"]))
    for (x, y, name), wanted in zip(reads, expected, strict=True):
        np.testing.assert_array_equal(x(), wanted["x"].numpy(), strict=True)
        np.testing.assert_array_equal(y(), wanted["y"].numpy(), strict=True)
        assert name == wanted["name"]
    assert loader.stats().plan.endswith("transfer (cuda:0)")


def test_pin_memory_pins(rig):
    from asyncloader.torch import DataLoader

    assert [batch.is_pinned() for batch in DataLoader(range(8), 4, pin_memory=True)] == [True] * 2
