"""CIFAR-10 and CIFAR-100, from their binary archives."""

from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from asyncloader._util import checks, filenames
from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats import unpack
from asyncloader.datasets._formats.download import chosen_mirrors, fetch, local_root
from asyncloader.datasets._formats.rows import ColumnDataset, LoadedRows
from asyncloader.datasets._io.opening import open_files
from asyncloader.errors import DataError, MissingFileError

_MIRRORS: tuple[str, ...] = ("https://www.cs.toronto.edu/~kriz/",)
_MAX_BYTES = 256 << 20  # This caps an archive, packed or not. The real ones unpack to 185 MB.
_PIXELS = 3 * 32 * 32


class _Source(NamedTuple):
    name: str
    archive: str
    md5: str
    folder: str  # The archive unpacks to this folder.
    files: dict[bool, tuple[str, ...]]  # The key is `train`.
    label_bytes: int  # These come before each image, and the last of them is its label.


class CIFAR10(ColumnDataset):
    """Small photographs, held in memory: a uint8 `(3, 32, 32)` image and an int64 label.

    `root` holds the `.bin` files, their folder, or the binary archive, which is then unpacked
    beside itself. `download=True` fetches the archive if need be, from `mirror` (the URL of a
    folder) if one is given, and blocks until it is there. `layout="HWC"` gives `(32, 32, 3)`.
    `classes` names the labels. `mean` and `std` are those of the training images, scaled to 0..1.
    """

    classes: ClassVar[tuple[str, ...]] = (
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    )
    mean: ClassVar[tuple[float, ...]] = (0.4914, 0.4822, 0.4465)
    std: ClassVar[tuple[float, ...]] = (0.247, 0.243, 0.261)
    _source = _Source(
        "CIFAR10",
        "cifar-10-binary.tar.gz",
        "c32a1d4ab5d03f1284b67883e8d87530",
        "cifar-10-batches-bin",
        {True: tuple(f"data_batch_{n}.bin" for n in range(1, 6)), False: ("test_batch.bin",)},
        label_bytes=1,
    )

    def __init__(
        self,
        root: filenames.PathLike,
        train: bool = True,
        *,
        download: bool = False,
        mirror: str | None = None,
        layout: Literal["CHW", "HWC"] = "CHW",
    ) -> None:
        self.train = checks.flag("train", train)
        checks.layout(layout)
        mirrors = chosen_mirrors(_MIRRORS, mirror, download)
        source = self._source
        folder = _obtain(source, local_root(root, self._source.name), self.train, mirrors)
        parts = [_load(folder / n, source, len(self.classes)) for n in source.files[self.train]]
        axes = (0, 1, 2, 3) if layout == "CHW" else (0, 2, 3, 1)
        views = [images.transpose(axes) for images, _ in parts]
        labels = np.concatenate([labels for _, labels in parts], dtype=np.int64)
        images = np.concatenate(views, out=np.empty((len(labels), *views[0].shape[1:]), np.uint8))
        columns = [LoadedRows.from_array(str(folder), array) for array in (images, labels)]
        super().__init__(tuple(columns))

    def _al_details(self) -> list[str]:
        return [*super()._al_details(), f"train={self.train}"]


_FINE_CLASSES = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly
    camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile
    cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp
    lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom
    oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
    possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake
    spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor
    train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""


class CIFAR100(CIFAR10):
    """Photographs like those of `CIFAR10`, and with its arguments, under the 100 fine labels."""

    classes = tuple(_FINE_CLASSES.split())
    mean = (0.5071, 0.4867, 0.4408)
    std = (0.2675, 0.2565, 0.2761)
    _source = _Source(
        "CIFAR100",
        "cifar-100-binary.tar.gz",
        "03b5dce01913d631647c71ecec9e9cb8",
        "cifar-100-binary",
        {True: ("train.bin",), False: ("test.bin",)},
        label_bytes=2,
    )


ARCHIVES = {dataset._source.archive: dataset for dataset in (CIFAR10, CIFAR100)}


def present(root: Path, train: bool) -> list[type[CIFAR10]]:
    """Which of the two `root` holds. CIFAR-100's file names are common, so its sizes count too."""
    found = []
    for dataset in ARCHIVES.values():
        source = dataset._source
        if place := _find(source, root, train):
            first = place / source.files[train][0]
            if place.is_file() or first.stat().st_size % (source.label_bytes + _PIXELS) == 0:
                found.append(dataset)
    return found


def _find(source: _Source, root: Path, train: bool) -> Path | None:
    """The folder of the `.bin` files, or else the archive."""
    homes = (root, root / source.name.lower(), root / source.name)
    for folder in (*(home / source.folder for home in homes), *homes):
        if all((folder / name).is_file() for name in source.files[train]):
            return folder
    archives = (home / source.archive for home in homes)
    return next((path for path in archives if path.is_file()), None)


def _obtain(source: _Source, root: Path, train: bool, mirrors: tuple[str, ...]) -> Path:
    """The folder of the `.bin` files, unpacked if need be, and downloaded if there are mirrors."""
    names, archive = source.files[train], _find(source, root, train)
    if archive is not None and archive.is_dir():
        return archive
    if archive is None:
        if not mirrors:
            raise MissingFileError(
                f"{source.name} needs {', '.join(names)} in {str(root)!r} or in its folder "
                f"{source.folder}, or the archive {source.archive}. The Python version of the data "
                "is made of pickles, which are never loaded. Pass download=True to fetch it."
            )
        archive = root / source.archive
        fetch(mirrors, archive, source.md5, _MAX_BYTES)
    folder = archive.with_name(source.folder)
    wanted = [name for side in source.files.values() for name in side]
    unpack.unpack(archive, [n for n in wanted if not (folder / n).is_file()], folder, _MAX_BYTES)
    return folder


def _load(path: Path, source: _Source, classes: int) -> tuple[Array, Array]:
    (file,), width = open_files(path), source.label_bytes + _PIXELS
    if file.size % width:
        raise DataError(
            f"{file.path!r} has {file.size} bytes, which is not a whole number of {source.name} "
            f"records of {width}. It is truncated, or from another dataset."
        )
    with file.open() as stream:
        records = np.frombuffer(stream.read(file.size), np.uint8).reshape(-1, width)
    labels = records[:, source.label_bytes - 1]
    if (wrong := np.flatnonzero(labels >= classes)).size:
        raise DataError(
            f"In {file.path!r}, record {wrong[0]} has the label {labels[wrong[0]]}, "
            f"but {source.name} has {classes} classes."
        )
    return records[:, source.label_bytes :].reshape(-1, 3, 32, 32), labels
