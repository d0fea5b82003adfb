"""Image files, labelled by their folders."""

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from asyncloader._codecs.images import formats
from asyncloader._codecs.images.decoder import (
    MAX_PIXELS,
    Crop,
    Decoder,
    DecoderName,
    Interpolation,
    Layout,
)
from asyncloader._codecs.images.encoded import EncodedImage
from asyncloader._util import filenames
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._class_search import FileKind
from asyncloader.datasets._io.opening import open_store
from asyncloader.datasets._media_folder import MediaFolder

_UNSUPPORTED = frozenset({".heic", ".heif", ".jxl", ".jp2", ".dng"})


class _Files:
    """The paths in a pickle of version 0.1.0, as bytes and their bounds."""

    _text: bytes
    _bounds: Array

    def paths(self) -> Iterable[str]:
        return (os.fsdecode(self._text[a:b]) for a, b in itertools.pairwise(self._bounds))


class ImageFolder(MediaFolder):
    """`(image, label)` for each image below `root`, which has a folder for each class.

    Images are uint8 sRGB, as a viewer shows them, and are stretched to `size`, `(height, width)`.
    `crop="center"` first cuts the largest part of that shape, and keeps `crop_pct` of its sides.
    `"random"` cuts a part whose area lies within `scale` and whose shape within `ratio`, drawn from
    `al.rng()`. `exif=False` ignores a stored orientation, and `icc=False` a colour profile.
    `classes` holds the sorted names, `paths` each sample's file, and `targets` its label. `root`
    may be a bucket's URL, with `storage_options`, `cache` and `cache_bytes` as in `open_files`.

    `decoder="cuda"` decodes on the loader's GPU, and needs `size`. That has not yet run on a card.
    """

    _kind = FileKind("image", formats.EXTENSIONS, _UNSUPPORTED, formats.format_of)
    _reads_whole_files = True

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
        icc: bool = True,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        crop_pct: float = 1.0,
        interpolation: Interpolation = "bilinear",
        decoder: DecoderName = "cpu",
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self._decoder = Decoder(
            size,
            crop,
            antialias,
            layout,
            max_pixels,
            exif,
            icc=icc,
            scale=scale,
            ratio=ratio,
            crop_pct=crop_pct,
            interpolation=interpolation,
            decoder=decoder,
        )
        super().__init__(root, extensions, storage_options, cache, cache_bytes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["paths"], _Files):
            found = ((path, None) for path in state["paths"].paths())
            self._set_files(open_store(None, None, None), found)

    def _decode(self, file: BinaryIO, out: Array | None) -> Any:
        decoder = self._decoder
        if decoder.decoder == "cuda":
            return EncodedImage(decoder, file.read(), decoder.draw())
        return decoder.image(file.read(), decoder.draw(), out)

    def _decode_sample(self, index: int, file: BinaryIO, out: Array | None = None) -> Any:
        image: Any = super()._decode_sample(index, file, out)
        if type(image) is EncodedImage:
            image.name = f"image {index} ({self.paths[index]!r})"
        return image

    def _field(self) -> Field | None:
        size = self._decoder.size if self._decoder.decoder == "cpu" else None
        return None if size is None else Field(self._decoder.shape(*size), np.uint8)

    def _al_details(self) -> list[str]:
        return [*super()._al_details(), *self._decoder.details()]
