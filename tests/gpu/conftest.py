"""The fixtures for a real card. Without one, the whole folder is skipped."""

import os

import pytest

import asyncloader as al

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session", autouse=True)
def _needs_a_card():
    try:
        al.memory.DeviceMemory()
    except al.LoaderError as error:
        if os.environ.get("ASYNCLOADER_REQUIRE_GPU"):
            pytest.fail(str(error), pytrace=False)
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def card(_needs_a_card):
    from tests.gpu.card import Card

    return Card()


@pytest.fixture(params=["cupy", "torch", "jax"])
def gpu(request, card):
    return card.rig(request.param)


@pytest.fixture(params=["cupy", "torch"])
def streamed(request, card):
    """`gpu` for the backends in which the user chooses the stream."""
    return card.rig(request.param)
