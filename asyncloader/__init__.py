"""Feed models with `async for`."""

from asyncloader import collate, datasets, memory, samplers, testing, transforms
from asyncloader._batcher import Batcher
from asyncloader._cuda.leases import record_stream
from asyncloader._errors import LoaderError, OutOfMemory, Overloaded
from asyncloader._loader import DataLoader
from asyncloader._pipeline import Pipeline
from asyncloader._random import rng
from asyncloader._ray_executor import RayExecutor
from asyncloader._shard import Shard
from asyncloader._skip import Skip
from asyncloader.datasets import Dataset

__all__ = [
    "Batcher",
    "DataLoader",
    "Dataset",
    "LoaderError",
    "OutOfMemory",
    "Overloaded",
    "Pipeline",
    "RayExecutor",
    "Shard",
    "Skip",
    "collate",
    "datasets",
    "memory",
    "record_stream",
    "rng",
    "samplers",
    "testing",
    "transforms",
]
