"""Feed models with `async for`."""

from asyncloader import collate, datasets, memory, samplers, testing, transforms
from asyncloader._cuda.leases import record_stream
from asyncloader._errors import LoaderError, OutOfMemory
from asyncloader._loader import DataLoader
from asyncloader._random import rng
from asyncloader._shard import Shard
from asyncloader.datasets import Dataset

__all__ = [
    "DataLoader",
    "Dataset",
    "LoaderError",
    "OutOfMemory",
    "Shard",
    "collate",
    "datasets",
    "memory",
    "record_stream",
    "rng",
    "samplers",
    "testing",
    "transforms",
]
