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

    The clip is a uint8 RGB array of the shape `(frames, 3, height, width)`.

    Args:
        root: A folder, or its URL in an object store.
        frames: The number of frames in a clip.
        stride: 2 takes every second frame, whatever the frame rate.
        size: The `(height, width)` to resize to, with an antialiased bilinear filter. By default
            each video keeps its own size.
        crop: `"center"` or `"random"`, as in `ImageFolder`. All frames of a clip get the same crop.
        clip: `"center"` takes the middle of the video, and `"random"` draws the start from
            `al.rng()`. `"uniform"` spreads the frames over the whole video, and takes no `stride`.
        extensions: Only files with these extensions, such as `".mp4"`, are taken.
        max_pixels: A video with larger frames is refused before it is decoded.
        storage_options: The settings of the object store, if you give a URL.
        cache: A local folder that keeps what was fetched from URLs.
        cache_bytes: The most that this folder may hold.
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
