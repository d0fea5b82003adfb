"""The GPU report runs on the simulated GPU, and survives its parts. No speed is asserted."""

import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import __main__ as report
from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.resnet import resnet50
from tests import ROOT

MISBEHAVING = """
import os, sys, threading
from benchmarks.gpu import __main__, h2d, parts, workers

def crash(card):
    print("a first row")
    os.abort()

h2d.cached, h2d.cold = crash, lambda card: threading.Event().wait()
workers.workers = lambda card: print("a last row")
parts.PARTS["cold"] = parts.PARTS["cold"]._replace(seconds=0.1)
__main__.main(["h2d", "cold", "workers", *sys.argv[1:]])
"""


def run(folder, *arguments, **environment):
    command = [sys.executable, *arguments, "--quick", "--out", folder, "--cache", folder / "files"]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def test_every_part_runs_and_every_table_says_that_it_is_simulated(tmp_path):
    done = run(tmp_path, "-m", "benchmarks.gpu", "--simulate", "--stats")
    assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "report.md").read_text()
    assert text.split() == done.stdout.split()
    assert text.startswith("# asyncloader on a simulated GPU")
    assert all(f"## {part.title} (simulated)" in text for part in PARTS.values())
    lines = text.splitlines()
    headers = [lines[n - 1] for n, line in enumerate(lines) if line.startswith("|---")]
    assert len(headers) == 15 and all("(simulated)" in header for header in headers)
    assert " passed" in text
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event["ph"] == "X"]
    assert [names.count(name) for name in ("copy", "Normalize", "model")] == [8, 4, 4]
    assert "fetch" in names
    assert not list((tmp_path / "files").iterdir())


def test_a_crash_and_a_hang_lose_only_their_own_parts(tmp_path):
    done = run(tmp_path, "-c", MISBEHAVING, "--simulate")
    assert done.returncode == 1
    for words in ("a first row", "status -6", "was stopped", "a last row", "FAILED: h2d, cold."):
        assert words in done.stdout


def test_no_card_is_an_error(tmp_path):
    pytest.importorskip("cupy")
    done = run(tmp_path, "-m", "benchmarks.gpu", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (1, "")
    assert "No CUDA GPU" in done.stderr and "--simulate" in done.stderr


def test_missing_packages_are_named(monkeypatch):
    monkeypatch.setattr(report, "find_spec", lambda name: name not in ("anyio", "cupy"))
    with pytest.raises(SystemExit, match=r"lacks anyio, cupy. Run: pip install anyio cupy-cuda13x"):
        report.main(["--check"])


def test_the_model_has_the_parameters_of_resnet_50():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in resnet50().parameters()) == 25_557_032
