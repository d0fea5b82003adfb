"""One torch program, with `DataLoader` imported from asyncloader.torch and from torch."""

import functools
import importlib

import numpy as np

from .. import data, peers
from ..harness.case import BOUND, OURS, Case, Contestant, faster

TORCH = "torch usual"
RECORDS = 32_768
IMAGES = 4096
DISTINCT_IMAGES = 251  # about 150 MB, which no CPU cache holds


def _torch():
    return importlib.import_module("torch")


class Records:
    """Small samples, as of a table: a tensor of features, a label and a weight."""

    def __init__(self, size):
        rng = np.random.default_rng(0)
        self.values = _torch().from_numpy(rng.random((size, 32), np.float32))
        self.labels = rng.integers(10, size=size).tolist()
        self.weights = rng.random(size).tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"x": self.values[index], "y": self.labels[index], "weight": self.weights[index]}

    def reference(self):
        yield self.values, self.labels, self.weights


class Pictures:
    """Large samples that cost nothing to make, so that only moving them is measured."""

    def __init__(self, size):
        rng = np.random.default_rng(0)
        shape = (min(size, DISTINCT_IMAGES), 3, 224, 224)
        self.values = _torch().from_numpy(rng.random(shape, np.float32))
        self.labels = rng.integers(10, size=size).tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.values[index % len(self.values)], self.labels[index]

    def reference(self):
        for start in range(0, len(self), len(self.values)):
            labels = self.labels[start : start + len(self.values)]
            yield self.values[: len(labels)], labels


def tensor_dataset(images, labels):
    torch = _torch()
    return torch.utils.data.TensorDataset(torch.from_numpy(images) / 255, torch.from_numpy(labels))


def gathering(dataset, batch_size):
    arrays = [tensor.numpy() for tensor in dataset.tensors]
    batches = peers.IndexBatches(len(dataset), batch_size)
    return peers.Epochs(lambda: ([a.take(rows, axis=0) for a in arrays] for rows in batches))


def collating(dataset, batch_size):
    collate = _torch().utils.data.default_collate
    batches = peers.IndexBatches(len(dataset), batch_size)
    return peers.Epochs(lambda: (collate([dataset[i] for i in rows.tolist()]) for rows in batches))


def _case(name, text, size, load, batch_size, workers, target, *, reference=None, bound=collating):
    program = functools.partial(peers.torch_samples, batch_size=batch_size, workers=workers)
    return Case(
        f"drop-in, {name}",
        f"{size:,} {text}, shuffled, batch {batch_size}, with num_workers={workers} and a plain "
        "`for` on both classes. The bound is a bare loop in the consumer's process.",
        size,
        load,
        reference or load.reference,
        [
            Contestant(BOUND, lambda dataset: bound(dataset, batch_size)),
            Contestant(OURS, functools.partial(program, module="asyncloader.torch")),
            Contestant(TORCH, program),
        ],
        [faster(f"at least {target} times torch's class", target, [TORCH])],
        rounds=5,
    )


def cases(settings):
    read = data.fashion_mnist(settings)
    records = "dicts of 32 floats, a label and a weight", settings.size(RECORDS), Records, 64
    images = "float32 images of 3x224x224 in RAM", settings.size(IMAGES), Pictures, 32
    return [
        _case(
            "tensors",
            "float32 Fashion-MNIST images in a `TensorDataset`",
            settings.size(data.FASHION_MNIST_SIZE),
            lambda n: tensor_dataset(*read(n)),
            batch_size=256,
            workers=0,
            target=10,
            reference=lambda dataset: [dataset.tensors],
            bound=gathering,
        ),
        _case("dicts without workers", *records, workers=0, target=0.97),
        _case("dicts with workers", *records, workers=2, target=1.3),
        _case("images", *images, workers=2, target=1.5),
    ]
