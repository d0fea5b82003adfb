"""One Ray for the folder."""

import pytest

from asyncloader._engine import executors
from asyncloader._workers.ray import group
from tests.workers.ray.local import local_ray


def pytest_configure(config):
    """Ray 2.40 leaves its log files and a process's handle to the garbage collector."""
    for message in ("unclosed file .*/session_.*/logs/", "subprocess .* is still running"):
        config.addinivalue_line("filterwarnings", f"ignore:{message}:ResourceWarning")


@pytest.fixture(scope="package", autouse=True)
def ray_home():
    with local_ray() as home:
        yield home


@pytest.fixture(autouse=True)
def _patient_closing(monkeypatch):
    """On a loaded machine, Ray can take longer to start, answer or kill than we expect."""
    monkeypatch.setattr(group, "_PATIENCE", 100)
    monkeypatch.setattr(executors, "GRACE", 60)
    monkeypatch.setattr(group, "_GRACE", 30)


@pytest.fixture
def no_grace(_patient_closing, monkeypatch):
    monkeypatch.setattr(group, "_GRACE", 0)
