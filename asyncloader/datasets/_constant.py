"""Which datasets cannot change once they are made."""

from typing import Any

from asyncloader import datasets
from asyncloader.datasets._dataset import Mapped

# Not their subclasses, and not `ArrayDataset`, whose arrays are the user's.
_CONSTANT = {
    datasets.ArrowDataset,
    datasets.AudioFolder,
    datasets.CIFAR10,
    datasets.CIFAR100,
    datasets.CSVDataset,
    datasets.CalibrationDataset,
    datasets.FashionMNIST,
    datasets.FileDataset,
    datasets.HDF5Dataset,
    datasets.IDXDataset,
    datasets.ImageFolder,
    datasets.JSONLDataset,
    datasets.MNIST,
    datasets.MegatronDataset,
    datasets.NpyDataset,
    datasets.ParquetDataset,
    datasets.TarDataset,
    datasets.TextDataset,
    datasets.TokenDataset,
    datasets.VideoFolder,
}


def functions_over_constants(dataset: Any) -> list[Any] | None:
    """The functions that a dataset maps, or None if anything else in it can change."""
    functions, waiting = [], [dataset]
    while waiting:
        kind = type(part := waiting.pop())
        if kind is Mapped:
            functions.append(part._function)
        if kind in (Mapped, datasets.Subset, datasets.Enumerate):
            waiting.append(part._dataset)
        elif kind in (datasets.Concat, datasets.Mix):
            waiting += part.datasets
        elif kind not in _CONSTANT:
            return None
    return functions
