import pytest

from tests.cuda.rigs import RIGS, simulated

pytest.register_assert_rewrite("tests.cuda.contract")


@pytest.fixture
def mode():
    """A test chooses others by parametrizing `mode`, and likewise `backend`."""
    return "lazy"


@pytest.fixture
def backend():
    return "cupy"


@pytest.fixture
def simulator(monkeypatch, mode):
    with simulated(monkeypatch, mode) as simulator:
        yield simulator


@pytest.fixture
def gpu(simulator, backend, monkeypatch):
    return RIGS[backend](simulator, monkeypatch)
