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

    The image is a uint8 array of sRGB values, and the label is an int64.

    Args:
        root: A folder, or its URL in an object store.
        size: The `(height, width)` to resize to. Without `crop`, the whole image is stretched to
            it. By default each image keeps its own size.
        crop: `"center"` first cuts out the largest centred part with the shape of `size`.
            `"random"` cuts out a part that `al.rng()` draws.
        antialias: Whether to smooth an image before shrinking it. `False` is faster.
        layout: `"CHW"` puts the channels first, and `"HWC"` last.
        extensions: Only files with these extensions, such as `".png"`, are taken.
        max_pixels: A larger image is refused before it is decoded.
        exif: Whether to turn an image upright by its EXIF orientation, before cropping it.
        icc: Whether to convert an image with a colour profile to sRGB. `False` is faster.
        scale: The least and the most of the image's area that a random crop covers.
        ratio: The least and the most of a random crop's width over its height, as a multiple of
            that of `size`.
        crop_pct: The share of the centred part's height and width to keep.
        interpolation: `"bilinear"`, or `"bicubic"`, which is sharper and slower.
        decoder: `"cuda"` decodes on the loader's GPU, and needs `size`. It has never run on a real
            card.
        storage_options: The settings of the object store, if you give a URL.
        cache: A local folder that keeps what was fetched from URLs.
        cache_bytes: The most that this folder may hold.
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
