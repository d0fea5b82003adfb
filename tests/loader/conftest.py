import gc

import pytest

from tests.loader.support import FRONTS, Front, our_threads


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


@pytest.fixture(autouse=True)
def no_thread_outlives_the_test():
    before = our_threads()
    yield
    for thread in our_threads() - before:
        thread.join(0.2)
        if thread.is_alive():
            gc.collect()
            thread.join(5)
        assert not thread.is_alive(), thread.name
