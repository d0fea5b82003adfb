"""Built-in datasets, and views of other datasets."""

from asyncloader.datasets._array import ArrayDataset
from asyncloader.datasets._dataset import Concat, Dataset, Enumerate, Subset

__all__ = ["ArrayDataset", "Concat", "Dataset", "Enumerate", "Subset"]
