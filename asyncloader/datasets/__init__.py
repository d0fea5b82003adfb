"""Built-in datasets, and views of other datasets."""

from asyncloader._util.layout import Field
from asyncloader.datasets._array import ArrayDataset
from asyncloader.datasets._audio_folder import AudioFolder
from asyncloader.datasets._chunks import ChunkDataset
from asyncloader.datasets._dataset import Concat, Dataset, Enumerate, Subset
from asyncloader.datasets._files import FileDataset
from asyncloader.datasets._formats.cifar import CIFAR10, CIFAR100
from asyncloader.datasets._formats.hdf5.calibration import CalibrationDataset
from asyncloader.datasets._formats.hdf5.dataset import HDF5Dataset
from asyncloader.datasets._formats.idx import IDXDataset
from asyncloader.datasets._formats.megatron.dataset import MegatronDataset
from asyncloader.datasets._formats.mnist import MNIST, FashionMNIST
from asyncloader.datasets._formats.npy import NpyDataset
from asyncloader.datasets._formats.tables.datasets import (
    ArrowDataset,
    CSVDataset,
    JSONLDataset,
    ParquetDataset,
)
from asyncloader.datasets._formats.tar.dataset import TarDataset
from asyncloader.datasets._formats.tokens import TokenDataset
from asyncloader.datasets._formats.zarr.dataset import ZarrDataset
from asyncloader.datasets._image_folder import ImageFolder
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.opening import open_files
from asyncloader.datasets._mix import Mix

# Not in __all__, so that a star import does not hide the built-in.
from asyncloader.datasets._open.choose import open as open
from asyncloader.datasets._pack.dataset import Pack
from asyncloader.datasets._protocol import BlockDataset, RowDataset
from asyncloader.datasets._sliding_windows import SlidingWindows
from asyncloader.datasets._streams.jsonl import JSONLStream
from asyncloader.datasets._text import TextDataset
from asyncloader.datasets._video_folder import VideoFolder

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "MNIST",
    "ArrayDataset",
    "ArrowDataset",
    "AudioFolder",
    "BlockDataset",
    "CSVDataset",
    "CalibrationDataset",
    "ChunkDataset",
    "Concat",
    "Dataset",
    "Enumerate",
    "FashionMNIST",
    "Field",
    "File",
    "FileDataset",
    "HDF5Dataset",
    "IDXDataset",
    "ImageFolder",
    "JSONLDataset",
    "JSONLStream",
    "MegatronDataset",
    "Mix",
    "NpyDataset",
    "Pack",
    "ParquetDataset",
    "RowDataset",
    "SlidingWindows",
    "Subset",
    "TarDataset",
    "TextDataset",
    "TokenDataset",
    "VideoFolder",
    "ZarrDataset",
    "open_files",
]
