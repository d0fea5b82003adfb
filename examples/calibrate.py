"""Quantise a model with ONNX Runtime, calibrated on a file in Samsung ONE's layout.

It builds a small model and its calibration data, and writes both and the result to a folder.

    pip install ".[hdf5,models]" onnxruntime
    python examples/calibrate.py [FOLDER]
"""

import argparse
import os
import tempfile
from pathlib import Path

# ONNX Runtime sends usage reports unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import h5py
import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import asyncloader as al

NETWORK = """
<ir_version: 9, opset_import: ["" : 19]>
network (float[batch, 3, 16, 16] image) => (float[batch, 8, 14, 14] features) {
    edges = Conv(image, kernel)
    features = Relu(edges)
}
"""


def write_model(path, rng):
    model = onnx.parser.parse_model(NETWORK)
    kernel = rng.normal(0, 0.2, (8, 3, 3, 3)).astype("float32")
    model.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "kernel"))
    onnx.save(model, path)


def write_samples(path, images):
    """Raw bytes, as `one-create-quant-dataset` stores them. The model gives them a meaning."""
    with h5py.File(path, "w") as file:
        file.create_group("value").attrs["rawData"] = "1"
        for number, image in enumerate(images):
            file[f"value/{number}/0"] = np.frombuffer(image.tobytes(), "uint8")


class Feed(quantization.CalibrationDataReader):
    def __init__(self, loader):
        self.samples = iter(loader)

    def get_next(self):
        sample = next(self.samples, None)
        return None if sample is None else {"image": sample[0]}


def run(model, images):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return session.run(None, {"image": images})[0]


def main(folder):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(80, 3, 16, 16)).astype("float32")
    model, prepared = folder / "float.onnx", folder / "prepared.onnx"
    quantised, samples = folder / "int8.onnx", folder / "calibration.h5"
    write_model(model, rng)
    write_samples(samples, images[:64])
    quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)

    dataset = al.datasets.CalibrationDataset(samples, model)
    print(dataset)
    # Each sample has the model's own batch axis, so the loader adds none.
    with al.DataLoader(dataset, batch_size=None) as loader:
        quantization.quantize_static(prepared, quantised, Feed(loader))

    exact, rounded = run(model, images[64:]), run(quantised, images[64:])
    error = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
    print(f"On unseen images, the int8 model differs from the float one by {error:.1%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="a new folder to keep the files in")
    if (kept := parser.parse_args().folder) is None:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
    else:
        try:
            kept.mkdir(parents=True)
        except OSError as error:
            parser.exit(1, f"Cannot make the folder {str(kept)!r}: {error.strerror}.\n")
        main(kept)
