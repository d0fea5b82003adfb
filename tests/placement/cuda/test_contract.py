"""The contract, for each backend under each schedule of the simulator."""

import pytest

from tests.placement.cuda.contract import *  # noqa: F403
from tests.placement.cuda.rigs import RIGS
from tests.placement.cuda.simulator import MODES

pytestmark = [pytest.mark.parametrize("mode", MODES), pytest.mark.parametrize("backend", RIGS)]
