"""Fixtures for every test. `tests/gpu` loads this file with only pytest installed."""

import functools
import gc
import os
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

from asyncloader._workers.process import forkserver
from tests import ROOT
from tests.loader.support import FRONTS, Front, our_threads

pytest.register_assert_rewrite("tests.placement.cuda.contract")

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # for shardings; JAX reads it when it is imported

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
    settings.load_profile("repeatable")

# These start first, so that a parallel run does not end with one process still busy on them.
_SLOWEST = ["workers/ray", "examples/trainers", "frameworks", "examples", "workers"]


@functools.cache
def _is_under(file, path):
    return file.is_relative_to(ROOT / "tests" / path)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not _is_under(item.path, path) for path in _SLOWEST])


def pytest_make_parametrize_id(val, argname):
    """Parallel processes must agree on every test's name, and a gzip header holds the time."""
    return argname if isinstance(val, bytes) and not val.isascii() else None


def pytest_runtest_setup():
    """Keep older objects out of the test's garbage collections.

    With torch, JAX and the other frameworks imported, one full collection takes half a second.
    """
    gc.collect()
    gc.freeze()


def pytest_runtest_teardown():
    """Accelerate's state is global, and every later `al.DataLoader` would warn of it."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(scope="session")
def public_data():
    """The folder of files written by other projects, named by ASYNCLOADER_TEST_DATA."""
    folder = os.environ.get("ASYNCLOADER_TEST_DATA")
    if not folder:
        pytest.skip("set ASYNCLOADER_TEST_DATA to the folder of public test files")
    if not Path(folder).is_dir():
        pytest.fail(f"ASYNCLOADER_TEST_DATA is {folder!r}, which is not a folder", pytrace=False)
    return Path(folder).resolve()


# Each fixture here applies to every test under the paths beside it.
_APPLIES_TO = {
    "no_thread_outlives_the_test": [
        "batcher",
        "datasets/test_chunks.py",
        "engine",
        "examples/server",
        "loader",
        "order",
        "pipeline",
        "stats",
        "steps",
        "workers",
    ],
    "no_ambient_settings": ["cli", "datasets"],
}


@pytest.fixture(autouse=True)
def _fixtures_of_the_folder(request):
    for name, paths in _APPLIES_TO.items():
        if any(_is_under(request.path, path) for path in paths):
            request.getfixturevalue(name)


@pytest.fixture(scope="module", autouse=True)
def _no_preloading(request):
    """Workers import torch if this process has it, which costs seconds at each start.

    A module that wants them to sets `PRELOADS = True`. The tests on a real GPU always do.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not (getattr(request.module, "PRELOADS", False) or _is_under(request.path, "gpu")):
            patch.setattr(forkserver, "PRELOADED", ())
        yield


@pytest.fixture
def no_thread_outlives_the_test():
    before = our_threads()
    yield
    for thread in our_threads() - before:
        thread.join(0.2)
        if thread.is_alive():
            gc.collect()
            thread.join(5)
        assert not thread.is_alive(), thread.name


@pytest.fixture
def no_ambient_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(params=FRONTS)
def front(request):
    """Each way to iterate a loader in turn."""
    with Front(request.param) as driver:
        yield driver


@pytest.fixture
def sync():
    """The plain `for` alone, for behaviour that does not depend on the front."""
    with Front("plain") as driver:
        yield driver


@pytest.fixture
def no_collector():
    """What is freed in the test was freed by its last reference, and so at once."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def server():
    """An HTTP server on loopback."""
    from tests.datasets.io.remote.server import Server

    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def mode():
    """The GPU simulator's schedule. A test chooses others by parametrizing `mode`."""
    return "lazy"


@pytest.fixture
def backend():
    """The framework of `gpu`. A test chooses others by parametrizing `backend`."""
    return "cupy"


@pytest.fixture
def simulator(monkeypatch, mode):
    from tests.placement.cuda.rigs import simulated

    with simulated(monkeypatch, mode) as simulator:
        yield simulator


@pytest.fixture
def gpu(simulator, backend, monkeypatch):
    """A simulated GPU. `tests/gpu` replaces it with a real one."""
    from tests.placement.cuda.rigs import RIGS

    return RIGS[backend](simulator, monkeypatch)
