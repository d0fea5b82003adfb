"""Image files, labelled by their folders."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from asyncloader._codecs.images.decoder import MAX_PIXELS, Crop, Decoder, Layout, Undecodable
from asyncloader._util import filenames, rng
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets import _image_search
from asyncloader.datasets._dataset import CheckedDataset
from asyncloader.datasets._readers import Readers
from asyncloader.errors import DataError, OptionError


class _Files(Sequence[str]):
    """Paths in two arrays, which worker processes receive and share cheaply."""

    def __init__(self, paths: Iterable[str]) -> None:
        names = [os.fsencode(path) for path in paths]
        self._text = b"".join(names)
        self._bounds = np.cumsum([0, *map(len, names)])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        return os.fsdecode(self._text[self._bounds[at] : self._bounds[at + 1]])

    def __repr__(self) -> str:
        return f"<{len(self)} paths>"


def _read(path: str) -> bytes:
    if not os.path.isfile(path):  # opening a named pipe would wait for ever
        raise filenames.not_a_file(path) if os.path.exists(path) else filenames.missing(path)
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _extensions(given: Any) -> frozenset[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not names or not all(isinstance(name, str) for name in names):
        raise OptionError(f'extensions must be like ".png" or [".jpg", ".png"], not {given!r}.')
    return frozenset("." + name.lower().removeprefix(".") for name in names)


class ImageFolder(CheckedDataset):
    """`(image, label)` for each image below `root`, which has a folder for each class.

    Images are uint8 sRGB, as a viewer shows them, and are stretched to `size`, `(height, width)`.
    `crop="center"` first cuts the largest part of that shape, and `"random"` a random part, drawn
    from `al.rng()`. `classes` holds the sorted names, and `paths` each sample's file.
    """

    def __init__(
        self,
        root: filenames.PathLike,
        size: tuple[int, int] | None = None,
        crop: Crop = None,
        antialias: bool = True,
        *,
        layout: Layout = "CHW",
        extensions: str | Iterable[str] | None = None,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        self._decoder = Decoder(size, crop, antialias, layout, max_pixels)
        wanted = None if extensions is None else _extensions(extensions)
        found = _image_search.scan(os.path.join(os.getcwd(), filenames.text(root)), wanted)
        self.classes = tuple(found)
        self.paths: Sequence[str] = _Files(path for paths in found.values() for path in paths)
        counts = np.array([len(paths) for paths in found.values()], np.intp)
        self._labels = np.arange(len(found), dtype=np.int64).repeat(counts)
        self._al_length = len(self.paths)

    def _al_readers(self, plain: bool) -> Readers:
        decoder, paths, labels = self._decoder, self.paths, self._labels

        def image(index: int, out: Array | None = None) -> Array:
            path = paths[index]
            try:
                return decoder.image(_read(path), decoder.draw(), out)
            except Undecodable as error:
                message = f"Cannot decode image {index} ({path!r}): {error}."
                raise DataError(message) from error.__cause__

        def read_into(indices: Array, out: Any) -> None:
            out[1][:] = labels[indices]
            for row, index in enumerate(indices.tolist()):
                with rng.at_rows([row]):
                    image(index, out[0][row])

        size = decoder.size
        return Readers(
            read_into=read_into if size else None,
            schema=size and (Field(decoder.shape(*size), np.uint8), Field((), np.int64)),
            get_item=lambda index: (image(index), labels[index]),
            locate=paths.__getitem__,
        )

    def _al_details(self) -> list[str]:
        return [f"{len(self.classes)} classes", *self._decoder.details()]
