"""examples/train_distributed.py under the real torchrun."""

import json
import re
import signal
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy

import asyncloader as al
from examples import train_distributed as example
from tests.examples.trainers.jobs import finished, kill, started, torchrun

pytestmark = pytest.mark.timeout(600)

SCRIPT = "examples/train_distributed.py"
EPOCHS = 2
SAVED, KILLED = 5, 8  # steps


def watched(ranks, notes, hang_at, checkpoint):
    notes.mkdir()
    arguments = [notes, hang_at, checkpoint, "--epochs", EPOCHS, "--save-every", SAVED]
    return torchrun(ranks, "-m", "tests.examples.trainers.watched_torchrun", *arguments)


def steps(notes):
    """For each step, the (sample, weight) pairs of all ranks. Ranks must take equal steps."""
    ranks = [map(json.loads, file.read_text().splitlines()) for file in sorted(notes.iterdir())]
    return [[pair for share in step for pair in share] for step in zip(*ranks, strict=True)]


def trained(steps):
    return [sample for step in steps for sample, weight in step if weight]


def result(output):
    found = re.search(r"^result: (\d+) of (\d+) right, loss ([\d.]+)$", output, re.MULTILINE)
    return int(found[1]), int(found[2]), float(found[3])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Two ranks are killed three steps after a checkpoint, and three finish the training."""
    folder = tmp_path_factory.mktemp("job")
    checkpoint = folder / "digits.pt"
    with started(watched(2, folder / "before", KILLED, checkpoint)) as process:
        log = ""
        while log.count("hanging\n") < 2:
            line = process.stdout.readline()
            assert line, log
            log += line
        kill(process)
        process.stdout.read()  # ends when the ranks are gone
    assert process.returncode == -signal.SIGKILL
    output = finished(watched(3, folder / "after", -1, checkpoint))
    before, after = steps(folder / "before"), steps(folder / "after")
    return SimpleNamespace(checkpoint=checkpoint, output=output, before=before, after=after)


def test_each_sample_is_trained_on_once_an_epoch_across_a_kill(job):
    kept = job.before[:SAVED] + job.after
    length = len(kept) // EPOCHS
    first, second = trained(kept[:length]), trained(kept[length:])
    assert sorted(first) == sorted(second) == list(range(example.TRAIN_SIZE))
    assert first != second


def test_the_steps_that_died_with_the_model_are_taken_again(job):
    assert f"resumed at epoch 0, step {SAVED}" in job.output
    assert len(job.before) == KILLED
    assert trained(job.before[SAVED:]) == trained(job.after[: KILLED - SAVED])


def test_a_rank_with_only_padding_takes_the_last_step_without_weight(job):
    assert [weight for _, weight in job.after[-1]] == [0.75] * 4 + [0] * 2


def test_the_model_is_that_of_one_unbroken_process(job):
    model = example.network()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    samples = example.digits()[0]
    with al.DataLoader(samples, example.STEP_SIZE, shuffle=True, backend="torch") as loader:
        for _ in range(EPOCHS):
            for images, labels in loader:
                optimiser.zero_grad()
                cross_entropy(model(images), labels).backward()
                optimiser.step()
    saved = torch.load(job.checkpoint)
    torch.testing.assert_close(saved["model"], model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_evaluation_does_not_depend_on_the_ranks(job, ranks):
    model = example.network()
    model.load_state_dict(torch.load(job.checkpoint)["model"])
    tests = example.digits()[1]
    images, labels = map(torch.tensor, tests.get_batch(range(len(tests))))
    scores = model(images).detach()
    right, loss = int((scores.argmax(1) == labels).sum()), float(cross_entropy(scores, labels))

    # Nothing is left to train. Of two ranks, one takes a step fewer.
    again = torchrun(ranks, SCRIPT, job.checkpoint, "--epochs", EPOCHS)
    output = job.output if ranks == 3 else finished(again)
    assert result(output) == (right, len(tests), pytest.approx(loss, abs=1e-5))
    assert right > len(tests) / 3


def test_a_save_that_is_cut_short_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    path, model = tmp_path / "digits.pt", example.network()
    example.save({"model": model}, path)
    before = path.read_bytes()

    def half(_, file):
        file.write(before[:100])
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", half)
    with pytest.raises(OSError, match="No space"):
        example.save({"model": model}, path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["digits.pt"], "Start this with torchrun"),
        (["nowhere/digits.pt"], "'nowhere' is not a folder"),
        (["digits.pt", "--save-every", "0"], "at least 1, not 0"),
    ],
)
def test_a_wrong_start_is_explained(arguments, complaint, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [SCRIPT, *arguments])
    with pytest.raises(SystemExit) as exit:
        example.main()
    assert complaint in f"{exit.value}{capsys.readouterr().err}"
