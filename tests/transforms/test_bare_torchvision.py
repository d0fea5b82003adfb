"""A bare torchvision transform is not left to ignore or misread NumPy images in silence."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import asyncloader as al

CROP = v2.CenterCrop(2)
IMAGES = al.datasets.ArrayDataset(np.arange(180.0).reshape(2, 3, 5, 6), np.arange(2))


USES = {
    "transform": lambda data, f: al.DataLoader(data, transform=f),
    "batch_transform": lambda data, f: al.DataLoader(data, batch_transform=f),
    "map": lambda data, f: al.DataLoader(data.map(f)),
    "pipeline": lambda data, f: al.Pipeline(al.DataLoader(data)).map(f),
}


def first_image(use, dataset, function):
    with USES[use](dataset, function) as batches:
        return [images[0] for images, *_ in batches][0]  # noqa: RUF015


@pytest.mark.parametrize("use", USES)
def test_an_array_that_is_passed_over_gives_one_warning(use):
    with pytest.warns(RuntimeWarning, match=r"Crop left .*\.Torchvision") as seen:
        first_image(use, IMAGES, CROP)
    assert len(seen) == 1


def test_transforms_in_a_sequential_module_give_the_warning_too():
    with pytest.warns(RuntimeWarning, match=r"Sequential left .*\.Torchvision"):
        first_image("transform", IMAGES, torch.nn.Sequential(CROP))


def test_channels_that_are_taken_from_the_wrong_axis_give_a_warning():
    with pytest.warns(RuntimeWarning, match=r"last axis of the array of shape \(3, 5, 6\)"):
        first_image("transform", IMAGES, v2.ToImage())


def test_what_the_transform_understands_gives_no_warning():
    image = torch.arange(90.0).reshape(3, 5, 6)
    beside_an_array = al.datasets.ArrayDataset(image[None], np.zeros((1, 2, 2)))
    assert torch.equal(first_image("transform", beside_an_array, CROP), CROP(image))
    channels_last = al.datasets.ArrayDataset(image.permute(1, 2, 0)[None].numpy())
    assert torch.equal(first_image("transform", channels_last, v2.ToImage()), image)


@pytest.mark.parametrize("use", USES)
def test_an_error_about_arrays_points_to_the_wrapper(use):
    with pytest.raises(TypeError, match=r"(?s)No image.*\.Torchvision"):
        first_image(use, IMAGES, v2.RandomCrop(2))
