"""Functions for a loader's `transform` and `batch_transform`."""

from asyncloader._images.transforms import DecodeImage, RandomFlip
from asyncloader._normalize import Normalize
from asyncloader._one_hot import OneHot

__all__ = ["DecodeImage", "Normalize", "OneHot", "RandomFlip"]
