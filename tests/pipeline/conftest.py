import pytest

from tests.pipeline.support import FRONTS, Driver


@pytest.fixture(params=FRONTS)
def front(request):
    """Each way to iterate a pipeline in turn."""
    with Driver(request.param) as driver:
        yield driver
