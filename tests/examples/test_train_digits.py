import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import ROOT

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def demo(*arguments):
    return subprocess.run(
        [sys.executable, ROOT / "examples" / "train_digits.py", *arguments],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )


def accuracies(done):
    assert (done.returncode, done.stderr) == (0, "")
    return [float(n) for n in re.findall(r"accuracy ([\d.]+)% +[\d,]+ samples/s", done.stdout)]


def complaint(done):
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


@pytest.fixture
def stripes(tmp_path):
    """A folder in MNIST's format, whose label is the bright row of each noisy image."""
    rng = np.random.default_rng(0)
    folder = tmp_path / "my data"
    folder.mkdir()
    for split, count in [("train", 1000), ("t10k", 100)]:
        labels = rng.integers(10, size=count, dtype=np.uint8)
        images = rng.integers(128, size=(count, 28, 28), dtype=np.uint8)
        images[np.arange(count), labels] = 255
        for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    return folder


def test_the_demo_learns_the_digits():
    by_epoch = accuracies(demo())
    assert len(by_epoch) == 10
    assert by_epoch[-1] > 94


def test_the_demo_learns_from_a_folder(stripes):
    assert accuracies(demo(stripes, "--epochs", "3"))[-1] == 100


@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_demo_passes_85_percent_on_fashion_mnist():
    done = demo(FASHION_MNIST, "--epochs", "3")
    assert done.stdout.startswith("FashionMNIST: 60,000 images")
    assert accuracies(done)[-1] > 85


def test_a_missing_folder_is_one_line(tmp_path):
    assert "nowhere' is not a folder" in complaint(demo(tmp_path / "nowhere"))


def test_a_folder_that_lacks_a_file_is_one_line(stripes):
    (stripes / "t10k-labels-idx1-ubyte").unlink()
    assert "my data' does not hold the four IDX files" in complaint(demo(stripes))


def test_a_truncated_file_is_named_in_one_line(stripes):
    os.truncate(stripes / "train-images-idx3-ubyte", 5000)
    assert "train-images-idx3-ubyte" in complaint(demo(stripes))


def test_the_custom_resource_is_checked_and_used():
    command = [sys.executable, "-W", "error", ROOT / "examples" / "custom_memory.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "keeps the contract" in done.stdout
    mappings = re.search(r"100 batches, summing to 1,638,400, took (\d+) mappings", done.stdout)
    assert 1 <= int(mappings[1]) < 20


def test_the_gpu_example_learns_on_the_cpu_too():
    command = [sys.executable, ROOT / "examples" / "train_gpu.py", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert accuracies(done)[-1] > 94
