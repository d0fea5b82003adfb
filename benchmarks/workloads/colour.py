"""Small colour images in RAM, shuffled and normalised for each channel, as for CIFAR."""

import numpy as np

import asyncloader as al

from .. import data
from ..harness.case import BOUND, OURS, Case, Contestant, faster
from .arrays import BATCH, Images, bare, best_peers, usual_peers

SIZE = 50_000
MEAN, STD = np.array([0.49, 0.48, 0.45]), np.array([0.25, 0.24, 0.26])
SHIFT = (255 * MEAN).astype(np.float32).reshape(3, 1, 1)
SCALE = (1 / (255 * STD)).astype(np.float32).reshape(3, 1, 1)


class ColourImages(Images):
    def __getitem__(self, index):
        return (self.images[index] - SHIFT) * SCALE, self.labels[index]

    def gather(self, indices):
        images = self.images.take(indices, axis=0).astype(np.float32)
        images -= SHIFT
        images *= SCALE
        return images, self.labels.take(indices)


def fill(images):
    images[:] = np.random.default_rng(0).integers(256, size=images.shape, dtype=np.uint8)


def reference(dataset):
    for start in range(0, len(dataset), BATCH):
        yield dataset[start : start + BATCH]


def ours(dataset):
    in_ram = al.datasets.ArrayDataset(dataset.images, dataset.labels)
    normalize = al.transforms.Normalize(MEAN, STD)
    return al.DataLoader(in_ram, BATCH, shuffle=True, batch_transform=normalize)


def cases(settings):
    size = settings.size(SIZE)
    others = usual_peers(size)[:2] + best_peers(lambda dataset: dataset.gather)

    def load(count):
        images = np.load(data.cached_array(settings, "colour", (count, 3, 32, 32), np.uint8, fill))
        return ColourImages(images, np.arange(count) % 10)

    return [
        Case(
            "colour",
            f"{size:,} uint8 images of 3x32x32 in RAM, shuffled, batch {BATCH}, normalised for "
            "each channel. The bound is a bare NumPy loop.",
            size,
            load,
            reference,
            [Contestant(BOUND, bare), Contestant(OURS, ours, asynchronous=True), *others],
            [
                faster("at least 2.5 times the bound", 2.5, [BOUND]),
                faster("no peer ahead", 1, [c.name for c in others]),
            ],
            rounds=5,
        )
    ]
