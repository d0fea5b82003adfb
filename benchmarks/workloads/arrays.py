"""Fashion-MNIST in RAM, shuffled and scaled to float32: the cost of the loader itself."""

import numpy as np

import asyncloader as al

from .. import data, peers
from ..harness.case import BOUND, OURS, Case, Contestant, faster

BATCH = 256
SCALE = np.float32(1 / 255)


class Images:
    """The dataset that a user writes: one scaled image and its label."""

    def __init__(self, images, labels):
        self.images = images
        self.labels = labels

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index] * SCALE, self.labels[index]

    def gather(self, indices):
        images = self.images.take(indices, axis=0).astype(np.float32)
        images *= SCALE
        return images, self.labels.take(indices)


def reference(dataset):
    for start in range(0, len(dataset), BATCH):
        part = slice(start, start + BATCH)
        yield dataset.images[part].astype(np.float32) / 255, dataset.labels[part]


def ours(dataset):
    in_ram = al.datasets.ArrayDataset(dataset.images, dataset.labels)
    return al.DataLoader(in_ram, BATCH, shuffle=True, batch_transform=al.transforms.Normalize(0, 1))


def bare(dataset):
    batches = peers.IndexBatches(len(dataset), BATCH)
    return peers.Epochs(lambda: map(dataset.gather, batches))


def usual_peers(size):
    return [
        Contestant("torch usual", lambda d: peers.torch_samples(d, BATCH)),
        Contestant("torch usual, 2 workers", lambda d: peers.torch_samples(d, BATCH, workers=2)),
        Contestant(
            "torchdata usual", lambda d: peers.nodes_samples(d, BATCH, 2), samples=size // 15
        ),
        Contestant("SPDL usual", lambda d: peers.spdl_samples(d, BATCH, 2), samples=size // 40),
        Contestant("Grain usual", lambda d: peers.grain_samples(d, BATCH), samples=size // 20),
    ]


def best_peers(batch_function):
    def best(name, build, workers):
        return Contestant(name, lambda d: build(batch_function(d), len(d), BATCH, workers))

    return [
        best("torch best", peers.torch_batches, 0),
        best("torchdata best", peers.nodes_batches, 0),
        best("SPDL best", peers.spdl_batches, 2),
        best("Grain best", peers.grain_batches, 0),
    ]


def cases(settings):
    size = settings.size(data.FASHION_MNIST_SIZE)
    read = data.fashion_mnist(settings)
    plain = f"{OURS}, plain for"
    others = usual_peers(size) + best_peers(lambda dataset: dataset.gather)
    return [
        Case(
            "arrays",
            f"{size:,} Fashion-MNIST images in RAM, shuffled, batch {BATCH}, scaled to float32. "
            "The bound is a bare NumPy loop.",
            size,
            lambda n: Images(*read(n)),
            reference,
            [
                Contestant(BOUND, bare),
                Contestant(OURS, ours, asynchronous=True),
                Contestant(plain, ours),
                *others,
            ],
            [
                faster("at least 1.5 times the bound", 1.5, [BOUND]),
                faster("no peer ahead", 1, [c.name for c in others]),
                faster(
                    "at least 15 times usual torch", 15, ["torch usual", "torch usual, 2 workers"]
                ),
                faster("at least 0.7 of the bound with a plain `for`", 0.7, [BOUND], plain),
            ],
            rounds=5,
        )
    ]
