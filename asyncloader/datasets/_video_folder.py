"""Video files, labelled by their folders."""

from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from asyncloader._codecs.images.decoder import Crop
from asyncloader._codecs.video.decoder import EXTENSIONS, MAX_PIXELS, Clip, Decoder
from asyncloader._util import filenames
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._class_search import FileKind
from asyncloader.datasets._media_folder import MediaFolder

_UNSUPPORTED = frozenset({".flv", ".wmv", ".mpg", ".mpeg", ".ogv"})


class VideoFolder(MediaFolder):
    """`(clip, label)` for each video below `root`, which has a folder for each class.

    A clip is `frames` upright frames, `stride` apart, as uint8 RGB of the shape `(T, 3, H, W)`. It
    comes from the video's middle, or with `clip="random"` from a start that `al.rng()` draws.
    `clip="uniform"` spreads the frames over the whole video. `size` and `crop` are those of
    `ImageFolder`, and one crop serves all frames.
    """

    _kind = FileKind("video", EXTENSIONS, unsupported=_UNSUPPORTED)

    def __init__(
        self,
        root: filenames.PathLike,
        frames: int,
        stride: int = 1,
        size: tuple[int, int] | None = None,
        crop: Crop = None,
        *,
        clip: Clip = "center",
        extensions: str | Iterable[str] | None = None,
        max_pixels: int = MAX_PIXELS,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self._decoder = Decoder(frames, stride, size, crop, clip, max_pixels)
        super().__init__(root, extensions, storage_options, cache, cache_bytes)

    def _decode(self, file: BinaryIO, out: Array | None) -> Array:
        return self._decoder.decode(file, self._decoder.draw(), out)

    def _field(self) -> Field | None:
        size = self._decoder.size
        return None if size is None else Field((self._decoder.frames, 3, *size), np.uint8)

    def _al_details(self) -> list[str]:
        return [*super()._al_details(), *self._decoder.details()]
