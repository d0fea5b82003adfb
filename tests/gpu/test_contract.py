"""The suite that the simulator passes, on a real card."""

from tests.cuda.contract import *  # noqa: F403
