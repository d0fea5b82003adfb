"""Feed models with `async for`."""

try:
    import resource as _resource  # noqa: F401
except ImportError as error:
    raise ImportError(
        "asyncloader needs a POSIX system, such as Linux. On Windows, run it under WSL."
    ) from error

from asyncloader import _moved, collate, datasets, errors, memory, samplers, testing, transforms  # noqa: F401
from asyncloader._batcher.batcher import Batcher
from asyncloader._loader.loader import DataLoader
from asyncloader._pipeline.pipeline import Pipeline
from asyncloader._placement.cuda.leases import record_stream
from asyncloader._steps.ray_executor import RayExecutor
from asyncloader._steps.skip_policy import Skip
from asyncloader._util.rng import rng
from asyncloader.datasets import Dataset
from asyncloader.errors import LoaderError, OutOfMemory, Overloaded
from asyncloader.samplers._shard import Shard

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
    "errors",
    "memory",
    "record_stream",
    "rng",
    "samplers",
    "testing",
    "transforms",
]
