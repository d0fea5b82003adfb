"""The tests, as a part of the report."""

import os
import subprocess
import sys

from tests import ROOT


def run_tests(card):
    simulated = [f"tests/placement/cuda/test_{part}contract.py" for part in ("", "decoding_")]
    chosen = simulated if card.simulated else ["tests/gpu"]
    if card.options.quick:
        chosen += ["-k", "slow_consumer and cupy"]
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", *chosen]
    environment = os.environ | {"ASYNCLOADER_REQUIRE_GPU": "1", "PYTHONUNBUFFERED": "1"}
    print("```")
    status = subprocess.run(command, cwd=ROOT, env=environment).returncode
    print("```")
    if status:
        sys.exit(f"pytest ended with status {status}.")
