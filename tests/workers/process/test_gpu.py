"""The tests for a real card, on the simulator, which copies as late as CUDA may."""

import pytest

from tests.gpu import test_workers
from tests.gpu.test_workers import *  # noqa: F403
from tests.placement.cuda.rigs import RIGS, simulated


@pytest.fixture(params=["cupy", "torch"])
def streamed(request, monkeypatch, executor):
    monkeypatch.setitem(test_workers.WORKERS, "executor", executor)
    with simulated(monkeypatch) as simulator:
        yield RIGS[request.param](simulator, monkeypatch)
