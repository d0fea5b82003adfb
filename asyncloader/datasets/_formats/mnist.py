"""MNIST and Fashion-MNIST."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from asyncloader._util import checks, filenames
from asyncloader._util.dtypes import Array
from asyncloader.datasets._formats import idx
from asyncloader.datasets._formats.download import chosen_mirrors, fetch, local_root
from asyncloader.datasets._formats.rows import ColumnDataset, LoadedRows
from asyncloader.errors import DataError, MissingFileError

_MAX_DOWNLOAD = 64 << 20
_STEMS = {
    True: ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    False: ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}


class _Source(NamedTuple):
    name: str  # This is the name of the class, and of torchvision's folder.
    mirrors: tuple[str, ...]
    md5: dict[bool, tuple[str, str]]  # These are of the gzipped images and labels, by `train`.
    # The two sets share their file names and sizes, so only their labels tell them apart.
    first_labels: dict[bool, tuple[int, ...]]


_DIGITS = _Source(
    "MNIST",
    (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    ),
    {
        True: ("f68b3c2dcbeaaa9fbdd348bbdeb94873", "d53e105ee54ea40749a09fcbcd1e9432"),
        False: ("9fb629c4189551a2d022fa330f9573f3", "ec29112dd5afa0611ce80d1b7f02629c"),
    },
    {True: (5, 0, 4, 1, 9, 2, 1, 3, 1, 4), False: (7, 2, 1, 0, 4, 1, 4, 9, 5, 9)},
)
_FASHION = _Source(
    "FashionMNIST",
    (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ),
    {
        True: ("8d4fb7e6c68d591d4c3dfef9ec88bf0d", "25c81989df183df01b3e8a0aad5dffbe"),
        False: ("bef4ecab320f06d8554ea6380940ec79", "bb300cfdad3c16e7a12a480ee83cd310"),
    },
    {True: (9, 0, 0, 3, 0, 2, 7, 2, 5, 5), False: (9, 2, 1, 1, 6, 1, 4, 6, 5, 7)},
)


class MNIST(ColumnDataset):
    """Handwritten digits, held in memory: a uint8 `(1, 28, 28)` image and an int64 label.

    `root` holds the IDX files, compressed or not, or a folder of them named for the dataset, as
    torchvision makes. `download=True` fetches what is missing, from `mirror` (the URL of a folder)
    if one is given, and blocks until it is there. `layout="HWC"` gives `(28, 28, 1)`.
    `classes` names the labels. `mean` and `std` are those of the training images, scaled to 0..1.
    """

    classes: ClassVar[tuple[str, ...]] = tuple("0123456789")
    mean: ClassVar[tuple[float, ...]] = (0.1307,)
    std: ClassVar[tuple[float, ...]] = (0.3081,)
    _source = _DIGITS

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
        mirrors = chosen_mirrors(self._source.mirrors, mirror, download)
        folder = local_root(root, self._source.name)
        paths = _obtain(self._source, folder, self.train, mirrors)
        images, labels = _load(*paths, classes=len(self.classes))
        images = images[:, None] if layout == "CHW" else images[..., None]
        columns = map(LoadedRows.from_array, map(str, paths), (images, labels))
        super().__init__(tuple(columns))

    def _al_details(self) -> list[str]:
        return [*super()._al_details(), f"train={self.train}"]


class FashionMNIST(MNIST):
    """Pictures of clothes, in the format of `MNIST` and with its arguments."""

    classes = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )
    mean = (0.2860,)
    std = (0.3530,)
    _source = _FASHION


def _spelling(name: str) -> str:
    """A name without what varies between copies: case, separators, compression and t10k."""
    return re.sub(r"[-_. ]", "", filenames.COMPRESSED.sub("", name).lower()).replace("test", "t10k")


def _named(folder: Path, name: str) -> list[Path]:
    """The entries with some spelling of `name`. Plain files, which load faster, come first."""
    entries = folder.iterdir() if folder.is_dir() else ()
    matches = (entry for entry in entries if _spelling(entry.name) == _spelling(name))
    return sorted(matches, key=lambda entry: (bool(filenames.COMPRESSED.search(entry.name)), entry))


def _folders(source: _Source, root: Path) -> Iterator[Path]:
    for folder in (*_named(root, source.name), root):
        yield folder / "raw"
        yield folder


def _find(folder: Path, stem: str) -> Path | None:
    for entry in _named(folder, stem):
        # Some unpacking tools put each file in a folder of its own name.
        for path in _named(entry, stem) if entry.is_dir() else [entry]:
            if path.is_file():
                return path
    return None


def present(root: Path, train: bool) -> list[type[MNIST]]:
    """Which of the two `root` holds. Files that could be either count as MNIST."""
    found: dict[Path, type[MNIST]] = {}
    for dataset in (MNIST, FashionMNIST):
        # The files may be missing, or belong to the other dataset.
        with contextlib.suppress(MissingFileError, DataError):
            found.setdefault(_obtain(dataset._source, root, train, ())[0], dataset)
    return list(found.values())


def _obtain(
    source: _Source, root: Path, train: bool, mirrors: tuple[str, ...]
) -> tuple[Path, Path]:
    """The files of the images and the labels, downloaded if need be and there are mirrors."""
    other = _FASHION if source.name == _DIGITS.name else _DIGITS
    stems, target, seen = _STEMS[train], root / source.name / "raw", ""
    for folder in _folders(source, root):
        images, labels = (_find(folder, stem) for stem in stems)
        if images and labels:
            start = idx.load(labels).ravel()[:10]
            if tuple(start.tolist()) != other.first_labels[train]:
                return images, labels
            if not mirrors or folder == target:
                raise DataError(
                    f"The files in {str(folder)!r} are {other.name}, not {source.name}. "
                    f"Read them with al.datasets.{other.name}, or choose another folder."
                )
        elif images or labels:
            seen = f" {str(folder)!r} has the {'images' if images else 'labels'} alone."
    if not mirrors:
        raise MissingFileError(
            f"{source.name} needs {stems[0]} and {stems[1]}, compressed or not, in {str(root)!r} "
            f"or in its folder {source.name} or {source.name}/raw.{seen} Pass download=True to "
            "fetch them."
        )
    paths = []
    for stem, md5 in zip(stems, source.md5[train], strict=True):
        if (path := _find(target, stem)) is None:
            path = target / f"{stem}.gz"
            fetch(mirrors, path, md5, _MAX_DOWNLOAD)
        paths.append(path)
    return paths[0], paths[1]


def _load(images_path: Path, labels_path: Path, *, classes: int) -> tuple[Array, Array]:
    names = repr(str(images_path)), repr(str(labels_path))
    images, labels = idx.load(images_path), idx.load(labels_path)
    for name, array, axes, role in zip(
        names, (images, labels), (3, 1), ("images", "labels"), strict=True
    ):
        if array.ndim != axes or array.dtype != np.uint8:
            raise DataError(
                f"{name} should hold {role} ({axes}-dimensional uint8), "
                f"but holds {array.dtype}{list(array.shape)}."
            )
    if len(images) != len(labels):
        raise DataError(
            f"{names[0]} has {len(images)} images, but {names[1]} has {len(labels)} labels."
        )
    if (wrong := np.flatnonzero(labels >= classes)).size:
        raise DataError(
            f"In {names[1]}, sample {wrong[0]} has the label {labels[wrong[0]]}, "
            f"but there are {classes} classes. For other data in this format use IDXDataset."
        )
    return images, labels.astype(np.int64)
