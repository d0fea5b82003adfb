"""Fixtures for every test. `tests/gpu` loads this file with only pytest installed."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
    settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def public_data():
    """The folder of files written by other projects, named by ASYNCLOADER_TEST_DATA."""
    folder = os.environ.get("ASYNCLOADER_TEST_DATA")
    if not folder:
        pytest.skip("set ASYNCLOADER_TEST_DATA to the folder of public test files")
    if not Path(folder).is_dir():
        pytest.fail(f"ASYNCLOADER_TEST_DATA is {folder!r}, which is not a folder", pytrace=False)
    return Path(folder).resolve()
