"""The promises of `decoder="cuda"`, on the simulator and nvImageCodec's CPU backend."""

import pytest

from tests.placement.cuda.decoding import *  # noqa: F403

pytestmark = pytest.mark.parametrize(
    ("backend", "mode"), [("cupy", "lazy"), ("torch", "random"), ("jax", "eager")]
)
