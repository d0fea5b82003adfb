"""Ray takes over signals, hooks, logging and the environment, so its tests get a process."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests import ROOT


@pytest.mark.timeout(900)
@pytest.mark.skipif(not find_spec("ray"), reason="needs ray")
def test_on_a_local_ray(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["--basetemp", tmp_path / "child", "tests/workers/ray/cluster"]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=880)
    if child.returncode:
        pytest.fail(child.stdout + child.stderr, pytrace=False)
