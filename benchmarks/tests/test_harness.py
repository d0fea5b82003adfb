"""The harness must notice a wrong loader and a missed target. No speed is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.harness.case import Result, faster
from benchmarks.harness.consumer import Tally, WrongOutput

VALUES = np.random.default_rng(0).random((64, 16), np.float32)
LABELS = np.arange(64) % 10
ORDER = np.random.default_rng(1).permutation(64)


def check(values, labels):
    expected, got = Tally(thorough=True), Tally(thorough=True)
    expected.add((VALUES, LABELS))
    got.add((values[:32], labels[:32]))
    got.add([values[32:], labels[32:]])
    got.check(expected)
    return got


def test_a_shuffle_in_other_batches_passes():
    assert check(VALUES[ORDER], LABELS[ORDER]).count == 64


@pytest.mark.parametrize(
    ("values", "labels", "message"),
    [
        (VALUES[ORDER[1:]], LABELS[ORDER[1:]], "63 samples"),
        (VALUES[ORDER.clip(1)], LABELS[ORDER.clip(1)], "checksum"),
        (VALUES[ORDER], LABELS, "checksum"),
        (VALUES[ORDER] * (np.arange(16) > 0), LABELS[ORDER], "checksum"),
        (VALUES[ORDER].astype(np.float64), LABELS[ORDER], "float64"),
        (VALUES, LABELS, "not shuffled"),
    ],
    ids=["dropped", "repeated", "mislabelled", "partly unread", "other dtype", "in order"],
)
def test_wrong_output_is_refused(values, labels, message):
    with pytest.raises(WrongOutput, match=message):
        check(values, labels)


def test_every_field_of_a_dict_is_checked():
    expected, right, wrong = Tally(), Tally(), Tally()
    expected.add((VALUES, LABELS, VALUES[:, 0]))
    right.add({"x": VALUES[ORDER], "y": LABELS[ORDER], "weight": VALUES[ORDER, 0]})
    wrong.add({"x": VALUES[ORDER], "y": LABELS[ORDER], "weight": VALUES[:, 0]})
    right.check(expected)
    with pytest.raises(WrongOutput, match="checksum"):
        wrong.check(expected)


def test_a_target_is_judged_against_the_fastest_rival():
    results = {
        "asyncloader": Result(1, [1, 30, 31]),
        "slow": Result(1, [10]),
        "fast": Result(1, [20]),
        "broken": Result(1, error="its process died"),
    }
    assert faster("", 2, ["slow"]).judge(results) == (3, "met")
    assert faster("", 2, ["slow", "fast"]).judge(results) == (1.5, "MISSED")
    assert faster("", 2, ["slow", "absent"]).judge(results) == (None, "not run")
    assert faster("", 2, ["slow", "broken"]).judge(results) == (None, "FAILED")


def bench(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--only", "asyncloader,bound", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@linux_only
def test_a_run_reports_in_markdown_and_json(tmp_path):
    done = bench("overlap", "--quick", "--json", tmp_path / "run.json")
    assert done.returncode == 0, done.stderr
    assert "| asyncloader |" in done.stdout
    (case,) = json.loads((tmp_path / "run.json").read_text())["cases"]
    rounds = {name: len(result["rates"]) for name, result in case["results"].items()}
    assert rounds == {"bound": 1, "asyncloader": 1}


@linux_only
def test_missing_fashion_mnist_says_how_to_get_it(tmp_path):
    done = bench("arrays", "--fashion-mnist", tmp_path)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "apt install dataset-fashion-mnist" in line
