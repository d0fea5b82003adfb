import gc

import pytest

from tests.placement.support import PATHS


@pytest.fixture(params=PATHS)
def path(request):
    """Each way in which a batch can come together."""
    return request.param


@pytest.fixture
def no_collector():
    """What is freed in the test was freed by its last reference."""
    gc.disable()
    yield
    gc.enable()
