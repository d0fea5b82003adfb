"""Train a small NumPy network with `async for`.

python examples/train_digits.py            scikit-learn's 8x8 digits, through files on disk
python examples/train_digits.py FOLDER     MNIST or Fashion-MNIST
"""

import argparse
import asyncio
import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import asyncloader as al

BATCH_SIZE = 128
HIDDEN_UNITS = 128
CLASSES = 10


class Network:
    """One hidden layer of ReLUs, trained on cross-entropy by SGD with momentum."""

    def __init__(self, inputs):
        rng = np.random.default_rng(0)
        self.parameters = []
        for shape in [(inputs, HIDDEN_UNITS), (HIDDEN_UNITS, CLASSES)]:
            weights = rng.standard_normal(shape, np.float32) * math.sqrt(2 / shape[0])
            self.parameters += [weights, np.zeros(shape[1], np.float32)]
        self.velocities = [np.zeros_like(parameter) for parameter in self.parameters]

    def forward(self, images):
        w1, b1, w2, b2 = self.parameters
        pixels = images.reshape(len(images), -1)
        hidden = np.maximum(pixels @ w1 + b1, 0)
        return pixels, hidden, hidden @ w2 + b2

    def predict(self, images):
        return self.forward(images)[-1].argmax(axis=1)

    def step(self, images, labels, rate):
        """Learn from one batch, and return its summed loss."""
        pixels, hidden, scores = self.forward(images)
        scores -= scores.max(axis=1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
        right = np.arange(len(labels)), labels

        d_scores = np.exp(scores)
        d_scores[right] -= 1
        d_scores /= len(labels)
        d_hidden = (d_scores @ self.parameters[2].T) * (hidden > 0)
        gradients = [pixels.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_scores, d_scores.sum(0)]
        for parameter, velocity, gradient in zip(
            self.parameters, self.velocities, gradients, strict=True
        ):
            velocity *= 0.9
            velocity -= rate * gradient
            parameter += velocity
        return -float(scores[right].sum())


async def train(train_set, test_set, epochs):
    scale = al.transforms.Normalize(0.3, 0.35)
    async with (
        al.DataLoader(train_set, BATCH_SIZE, shuffle=True, batch_transform=scale) as loader,
        al.DataLoader(test_set, 1000, batch_transform=scale) as test_loader,
    ):
        images, _ = await loader.peek()
        network = Network(inputs=images[0].size)
        for epoch in range(epochs):
            rate = 0.05 * (1 - epoch / epochs)
            loss, started = 0.0, time.perf_counter()
            async for images, labels in loader:
                loss += network.step(images, labels, rate)
            speed = len(train_set) / (time.perf_counter() - started)

            correct = 0
            async for images, labels in test_loader:
                correct += int((network.predict(images) == labels).sum())
            print(
                f"epoch {epoch + 1:2}/{epochs}  loss {loss / len(train_set):.3f}  "
                f"test accuracy {correct / len(test_set):.1%}  {speed:,.0f} samples/s",
                flush=True,
            )


def write_digits(folder):
    """Save scikit-learn's digits in `folder`, in MNIST's format, with every fifth kept to test."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    fields = {"images-idx3": digits.images * (255 / 16), "labels-idx1": digits.target}
    held_out = np.arange(len(digits.target)) % 5 == 0
    for split, rows in [("train", ~held_out), ("t10k", held_out)]:
        for name, field in fields.items():
            array = field[rows].astype(np.uint8)
            header = np.array([0x800 + array.ndim, *array.shape], ">u4")  # 0x08 means uint8
            (folder / f"{split}-{name}-ubyte").write_bytes(header.tobytes() + array.tobytes())


def open_mnist(folder):
    """Return the training and test sets in `folder`, or exit with one line that says why not."""
    if not folder.is_dir():
        sys.exit(f"{str(folder)!r} is not a folder. Give one that holds MNIST or Fashion-MNIST.")
    faults = []
    for kind in (al.datasets.MNIST, al.datasets.FashionMNIST):
        try:
            return kind(folder, train=True), kind(folder, train=False)
        except FileNotFoundError:
            pass
        except (al.LoaderError, OSError) as error:
            faults.append(f"As {kind.__name__}: {error}")
    sys.exit(
        " ".join(faults)
        or f"{str(folder)!r} does not hold the four IDX files of MNIST or Fashion-MNIST "
        "(train-images-idx3-ubyte.gz and the rest)."
    )


def main():
    parser = argparse.ArgumentParser(description="Train a small network with `async for`.")
    parser.add_argument("folder", nargs="?", type=Path, help="MNIST or Fashion-MNIST")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {options.epochs}")

    with tempfile.TemporaryDirectory() as scratch:
        if options.folder is None:
            write_digits(Path(scratch))
        train_set, test_set = open_mnist((options.folder or Path(scratch)).expanduser())
        name = type(train_set).__name__ if options.folder else "scikit-learn's digits"
        print(f"{name}: {len(train_set):,} images to train on, {len(test_set):,} to test")
        asyncio.run(train(train_set, test_set, options.epochs))


if __name__ == "__main__":
    main()
