"""examples/batch_inference.py and examples/live_training.py"""

import asyncio
import json
import os
import re
import runpy
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests import ROOT
from tests.loader.support import PATIENCE, other_tasks, soon

ROWS = 3000


def load(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def run(name, *arguments):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, "-W", "error", ROOT / "examples" / f"{name}.py", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def inference():
    return load("batch_inference")


@pytest.fixture(scope="module")
def expected(inference):
    rows = inference["made_up_rows"](ROWS)
    return [
        {"id": row["id"], "label": np.argmax(row["features"] @ inference["WEIGHTS"])}
        for row in map(rows.__getitem__, range(ROWS))
    ]


def results(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def interrupt(inference, folder, row):
    def model(batch):
        if 1000 + 7 * row in batch["id"]:
            raise MemoryError
        return inference["classify"](batch)

    with pytest.raises(MemoryError):
        asyncio.run(inference["infer"](inference["made_up_rows"](ROWS), model, folder))


def test_inference_gives_each_id_its_result_and_a_second_run_adds_nothing(tmp_path, expected):
    for before in ("0", "3,000"):
        done = run("batch_inference", tmp_path / "my results", "--rows", ROWS)
        assert (done.returncode, done.stderr) == (0, "")
        assert done.stdout.startswith(f"{before} of 3,000 rows were done before")
        assert results(tmp_path / "my results") == expected


def test_inference_resumes_with_nothing_lost_or_repeated(tmp_path, inference, expected):
    for row in (0, 600, 600, ROWS - 1):
        interrupt(inference, tmp_path, row)
        assert results(tmp_path) == expected[: row // 256 * 256]
        with (tmp_path / "results.jsonl").open("a") as output:
            output.write('{"id": 1, "label": 2}\n{"id": 8, "la')  # as a kill would leave it
    done = run("batch_inference", tmp_path, "--rows", ROWS)
    assert done.stdout.startswith("2,816 of 3,000 rows were done before")
    assert results(tmp_path) == expected


@pytest.mark.parametrize(
    ("remove", "rows", "message"),
    [
        ("checkpoint.json", ROWS, "no checkpoint"),
        ("results.jsonl", ROWS, "has lost lines"),
        (None, ROWS + 1, "length is 3000 there and 3001 here"),
    ],
)
def test_inference_leaves_a_folder_that_does_not_fit(tmp_path, inference, remove, rows, message):
    interrupt(inference, tmp_path, 600)
    if remove:
        (tmp_path / remove).unlink()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = run("batch_inference", tmp_path, "--rows", rows)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and message in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_live_training_learns():
    done = run("live_training", "--steps", 150)
    assert (done.returncode, done.stderr) == (0, "")
    assert float(re.search(r"step  150  reward ([\d.]+)", done.stdout)[1]) > 0.6  # chance is 0.25


async def test_the_health_check_answers_in_the_middle_of_a_step(capsys):
    example = load("live_training")
    entered, resume = [], threading.Event()

    class Slow(example["Policy"]):
        def learn(self, batch):
            entered.append(len(batch["reward"]))
            assert len(entered) < 3 or resume.wait(PATIENCE)

    training = asyncio.create_task(example["train"](Slow(), 3, 0))
    try:
        await soon(lambda: len(entered) == 3)
        port = int(re.search(r"127.0.0.1:(\d+)", capsys.readouterr().out)[1])
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        head, body = (await reader.read()).split(b"\r\n\r\n")
        writer.close()
    finally:
        resume.set()
        await training
    assert head.startswith(b"HTTP/1.0 200")
    assert (json.loads(body)["steps"], json.loads(body)["rollouts"]) == (2, sum(entered[:2]))
    assert not other_tasks()
