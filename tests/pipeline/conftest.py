import pytest

from tests.cuda.conftest import backend, gpu, mode, simulator  # noqa: F401
from tests.loader.conftest import no_collector, no_thread_outlives_the_test  # noqa: F401
from tests.pipeline.support import FRONTS, Driver


@pytest.fixture(params=FRONTS)
def front(request):
    """Each way to iterate a pipeline in turn."""
    with Driver(request.param) as driver:
        yield driver
