"""Image files, labelled by their folders."""

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from asyncloader._codecs.images.decoder import MAX_PIXELS, Crop, Decoder, Layout, Undecodable
from asyncloader._util import filenames, rng
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets import _image_search
from asyncloader.datasets._combine import item_reader
from asyncloader.datasets._dataset import CheckedDataset
from asyncloader.datasets._files import FileDataset
from asyncloader.datasets._readers import Readers
from asyncloader.errors import DataError, OptionError


def _extensions(given: Any) -> frozenset[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not names or not all(isinstance(name, str) for name in names):
        raise OptionError(f'extensions must be like ".png" or [".jpg", ".png"], not {given!r}.')
    return frozenset("." + name.lower().removeprefix(".") for name in names)


class _Files:
    """The paths in a pickle of version 0.1.0, as bytes and their bounds."""

    _text: bytes
    _bounds: Array

    def paths(self) -> Iterable[str]:
        return (os.fsdecode(self._text[a:b]) for a, b in itertools.pairwise(self._bounds))


class ImageFolder(CheckedDataset):
    """`(image, label)` for each image below `root`, which has a folder for each class.

    Images are uint8 sRGB, as a viewer shows them, and are stretched to `size`, `(height, width)`.
    `crop="center"` first cuts the largest part of that shape, and `"random"` a random part, drawn
    from `al.rng()`. `exif=False` ignores a stored orientation. `classes` holds the sorted names,
    and `paths` each sample's file.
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
        exif: bool = True,
    ) -> None:
        self._decoder = Decoder(size, crop, antialias, layout, max_pixels, exif)
        wanted = None if extensions is None else _extensions(extensions)
        if filenames.is_url(folder := filenames.text(root)):
            raise OptionError(
                f"{filenames.shown(folder)!r} is a URL, but ImageFolder reads a local folder. "
                "Use FileDataset, with the transform DecodeImage."
            )
        found = _image_search.scan(os.path.join(os.getcwd(), folder), wanted)
        self.classes = tuple(found)
        self._set_paths(path for paths in found.values() for path in paths)
        counts = np.array([len(paths) for paths in found.values()], np.intp)
        self._labels = np.arange(len(found), dtype=np.int64).repeat(counts)

    def _set_paths(self, paths: Iterable[str]) -> None:
        self._files = FileDataset._from_local(paths)
        self.paths: Sequence[str] = self._files._paths
        self._al_length = len(self.paths)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["paths"], _Files):
            self._set_paths(state["paths"].paths())

    def _al_readers(self, plain: bool) -> Readers:
        decoder, paths, labels = self._decoder, self.paths, self._labels
        read = item_reader(self._files._al_readers(True))

        def image(index: int, out: Array | None = None) -> Array:
            try:
                return decoder.image(read(index), decoder.draw(), out)
            except Undecodable as error:
                message = f"Cannot decode image {index} ({paths[index]!r}): {error}."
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
