"""The contract, for each backend under each schedule of the simulator."""

import pytest

from tests.cuda.contract import *  # noqa: F403
from tests.cuda.rigs import RIGS
from tests.cuda.simulator import MODES

pytestmark = [pytest.mark.parametrize("mode", MODES), pytest.mark.parametrize("backend", RIGS)]
