import pytest

from tests.placement.support import PATHS


@pytest.fixture(params=PATHS)
def path(request):
    """Each way in which a batch can come together."""
    return request.param
