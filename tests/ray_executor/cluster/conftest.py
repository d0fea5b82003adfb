"""One Ray for the folder. Each actor costs a start of Python, so tests share loaders' work."""

import pytest

from asyncloader._engine import lanes
from tests.loader.conftest import no_thread_outlives_the_test, sync  # noqa: F401
from tests.ray_executor.local import local_ray


@pytest.fixture(scope="package", autouse=True)
def ray_home():
    with local_ray() as home:
        yield home


@pytest.fixture(autouse=True)
def _patient_closing(monkeypatch):
    """On a loaded machine, Ray can take longer to kill an actor than closing waits."""
    monkeypatch.setattr(lanes, "GRACE", 30)
