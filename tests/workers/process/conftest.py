import pytest

from asyncloader._workers import steps
from asyncloader._workers.pool import WorkerPool
from asyncloader._workers.process.pool import ProcessPool
from tests.loader.support import eventually
from tests.workers.process.support import WORKERS, children, processes


class SharedPool(WorkerPool):
    """Real workers, which outlast the loader that has them."""

    def __init__(self, pool):
        self.pool, self.count = pool, pool.count

    def open(self, spec, context):
        return self.pool.open(spec, context)

    def dismiss(self):
        return []


@pytest.fixture(scope="module")
def _pool(_no_preloading):
    pool = ProcessPool(2, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steps, "ProcessPool", lambda *_: SharedPool(pool))
        with processes([0], executor="process") as loader:
            list(loader)
    yield pool
    for thread in pool.dismiss():
        thread.join()


@pytest.fixture
def warm(_pool, monkeypatch):
    """Every loader of the test gets the module's two workers."""
    monkeypatch.setattr(steps, "ProcessPool", lambda *_: SharedPool(_pool))


@pytest.fixture(params=["process", "fork"])
def executor(request, monkeypatch):
    """Each way to start the workers of `processes` and `WORKERS` in turn."""
    monkeypatch.setitem(WORKERS, "executor", request.param)
    return request.param


@pytest.fixture(autouse=True)
def _no_process_outlives_the_test():
    before = children()
    yield
    eventually(lambda: children() <= before)
