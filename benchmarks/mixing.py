"""How well a block shuffle mixes data that is sorted by label.

    python -m benchmarks.mixing

Fashion-MNIST is sorted by label and stored as gzip chunks in HDF5. For each order this prints the
labels in a batch, and the test accuracy of a small network that was trained in that order.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch

import asyncloader as al

BATCH_SIZE = 256
EPOCHS = 3
SEEDS = 3
LAYOUTS = {64: (1, 8, 32, 128, 512), 2000: (2, 8, 16)}  # rows in a block: windows


def arrays(root, train):
    dataset = al.datasets.FashionMNIST(root, train)
    images, labels = dataset.get_batch(np.arange(len(dataset)))
    order = labels.argsort(kind="stable")
    return images[order].reshape(len(order), -1), labels[order]


def stored(path, images, labels, rows):
    with h5py.File(path, "w") as file:
        for key, array in (("images", images), ("labels", labels)):
            chunks = (rows, *array.shape[1:])
            file.create_dataset(key, data=array, chunks=chunks, compression="gzip")
    return al.datasets.HDF5Dataset(path, ["images", "labels"])


def train(dataset, options, seed, test):
    """Return the mean labels in a batch, the mean share of its commonest, and the accuracy."""
    torch.manual_seed(seed)
    layers = torch.nn.Linear(784, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    model = torch.nn.Sequential(*layers)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    distinct, commonest = [], []
    with al.DataLoader(dataset, BATCH_SIZE, seed=seed, backend="torch", **options) as loader:
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, EPOCHS * len(loader))
        for _ in range(EPOCHS):
            for images, labels in loader:
                counts = labels.bincount()
                distinct.append(counts.count_nonzero().item())
                commonest.append(counts.max().item() / len(labels))
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(model(images / 255), labels).backward()
                optimiser.step()
                schedule.step()
    images, labels = map(torch.from_numpy, test)
    accuracy = (model(images / 255).argmax(1) == labels).float().mean().item()
    return statistics.mean(distinct), statistics.mean(commonest), accuracy


def report(name, dataset, options, test):
    runs = [train(dataset, options, seed, test) for seed in range(SEEDS)]
    distinct, commonest, accuracy = zip(*runs, strict=True)
    print(
        f"| {name} | {statistics.mean(distinct):.1f} | {statistics.mean(commonest):.0%} | "
        f"{statistics.mean(accuracy):.1%} ({min(accuracy):.1%} to {max(accuracy):.1%}) |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--fashion-mnist", type=Path, metavar="FOLDER", default="/usr/share/datasets/fashion-mnist"
    )
    root = parser.parse_args().fashion_mnist
    torch.set_num_threads(1)
    data, test = arrays(root, True), arrays(root, False)
    print("| order | labels in a batch | commonest label | accuracy |\n|---|---|---|---|")
    report("file order", al.datasets.ArrayDataset(*data), {}, test)
    with tempfile.TemporaryDirectory() as folder:
        for rows, windows in LAYOUTS.items():
            dataset = stored(Path(folder, f"{rows}.h5"), *data, rows)
            for window in windows:
                sampler = al.samplers.BlockShuffle(dataset, window=window)
                name = f"blocks of {rows:,} rows, `window={window}`"
                report(name, dataset, {"sampler": sampler}, test)
    report("full shuffle", al.datasets.ArrayDataset(*data), {"shuffle": True}, test)


if __name__ == "__main__":
    main()
