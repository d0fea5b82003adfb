"""The suite that the simulator passes, on a real card."""

from tests.placement.cuda.contract import *  # noqa: F403
