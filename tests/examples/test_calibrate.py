import os
import re
import subprocess
import sys

import h5py
import numpy as np
import onnx
import pytest

from tests import ROOT


def calibrate(folder):
    return subprocess.run(
        [sys.executable, ROOT / "examples" / "calibrate.py", folder],
        env=os.environ | {"PYTHONPATH": str(ROOT), "ORT_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
    )


def test_the_runtime_calibrates_on_the_range_of_the_whole_file(tmp_path):
    folder = tmp_path / "out"
    done = calibrate(folder)
    assert done.returncode == 0, done.stderr
    assert 0 < float(re.search(r"by ([\d.]+)%", done.stdout)[1]) < 5
    with h5py.File(folder / "calibration.h5") as file:
        values = np.concatenate([sample["0"][()] for sample in file["value"].values()])
    weights = {tensor.name: tensor for tensor in onnx.load(folder / "int8.onnx").graph.initializer}
    scale = onnx.numpy_helper.to_array(weights["image_scale"])
    assert scale == pytest.approx(np.ptp(values.view("float32")) / 255, rel=1e-5)


def test_a_folder_that_exists_is_left_alone(tmp_path):
    (tmp_path / "float.onnx").write_text("mine")
    done = calibrate(tmp_path)
    assert done.returncode == 1
    assert "Cannot make the folder" in done.stderr
    assert (tmp_path / "float.onnx").read_text() == "mine"
