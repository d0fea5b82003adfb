"""The values that DiffSharp's own tests expect of its ImageDataset."""

import numpy as np

import asyncloader as al
from asyncloader.datasets import ImageFolder
from tests.codecs.support import RED, write

FILES = ["cat/1.png", "cat/2.png", "dog/1.png", "dog/2.png", "dog/3.png", "dog/4.jpg", "fox/1.jpg"]


def test_an_empty_root_has_no_samples_and_no_classes(tmp_path):
    data = ImageFolder(tmp_path)
    assert (len(data), data.classes) == (0, ())


def test_a_class_needs_a_file_with_the_extension(tmp_path):
    data = ImageFolder(write(tmp_path, FILES), (64, 64), extensions="png")
    assert (len(data), data.classes, data[0][0].shape) == (5, ("cat", "dog"), (3, 64, 64))
    assert [data[i][1] for i in range(5)] == [0, 0, 1, 1, 1]


def test_normalize_gives_its_floats_from_zero_to_one(tmp_path):
    data = ImageFolder(write(tmp_path, FILES), (4, 6))
    with al.DataLoader(data, 7, batch_transform=al.transforms.Normalize(0, 1)) as loader:
        ((images, targets),) = loader
    assert (images.shape, images.dtype, targets.shape) == ((7, 3, 4, 6), np.float32, (7,))
    assert np.allclose(images.transpose(0, 2, 3, 1), np.divide(RED, 255))
