import re
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from examples import train_resnet


class Killed(Exception):
    pass


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(checkpoint):
        options = "--model resnet18 --size 16 --epochs 2 --batch-size 6 --save-every 2"
        paths = [str(tmp_path / "photos"), str(tmp_path / checkpoint)]
        monkeypatch.setattr(sys, "argv", ["train_resnet.py", *paths, *options.split()])
        train_resnet.main()
        return capsys.readouterr().out

    return run


def write(root, *classes):
    noise = np.random.default_rng(0)
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(10):
            pixels = noise.integers(0, 256, (30 + number, 40, 3), np.uint8)
            Image.fromarray(pixels).save(root / name / f"{number}.jpg")


def test_a_run_that_is_killed_within_an_epoch_ends_with_the_same_weights(tmp_path, run):
    write(tmp_path / "photos", "cats", "dogs")
    whole = run("whole.pt")
    assert "2 classes: 18 images to train on, 2 to evaluate" in whole
    assert len(set(re.findall(r"epoch \d: .* loss ([\d.]+)", whole))) == 2

    def save_and_die(parts, path, save=train_resnet.save):
        save(parts, path)
        raise Killed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train_resnet, "save", save_and_die)
        with pytest.raises(Killed):
            run("resumed.pt")
    resumed = run("resumed.pt")
    assert "resumed at epoch 0, step 2" in resumed
    assert resumed.splitlines()[-1] == whole.splitlines()[-1]
    weights = [torch.load(tmp_path / name)["model"] for name in ("whole.pt", "resumed.pt")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_splits_that_would_number_their_classes_differently_are_refused(tmp_path, run):
    write(tmp_path / "photos", "train/cats", "train/dogs", "val/dogs")
    with pytest.raises(SystemExit, match="cats"):
        run("resnet.pt")
