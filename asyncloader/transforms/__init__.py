"""Functions for a loader's `transform` and `batch_transform`."""

from asyncloader.transforms._audio import DecodeAudio
from asyncloader.transforms._images import DecodeImage, RandomFlip
from asyncloader.transforms._normalize import Normalize
from asyncloader.transforms._one_hot import OneHot
from asyncloader.transforms._torchvision import Torchvision
from asyncloader.transforms._video import DecodeVideo

__all__ = [
    "DecodeAudio",
    "DecodeImage",
    "DecodeVideo",
    "Normalize",
    "OneHot",
    "RandomFlip",
    "Torchvision",
]
