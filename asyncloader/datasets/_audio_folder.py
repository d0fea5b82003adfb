"""Audio files, labelled by their folders."""

from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from asyncloader._codecs.audio.decoder import Crop, Decoder
from asyncloader._util import filenames
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._class_search import FileKind
from asyncloader.datasets._media_folder import MediaFolder

EXTENSIONS = frozenset(
    {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aac", ".m4a", ".m4b", ".webm", ".weba"}
    | {".mka", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64", ".sph"}
)


class AudioFolder(MediaFolder):
    """`(samples, label)` for each audio file below `root`, which has a folder for each class.

    The samples are a float32 array of the shape `(channels, samples)`. Full scale is from -1 to 1,
    and values beyond it are not clipped.

    Args:
        root: A folder, or its URL in an object store.
        sample_rate: The rate to resample to, with soxr's high quality. By default each file keeps
            its own rate, so set this unless all your files have the same.
        seconds: How much of each file to decode. A shorter file is padded with zeros at its end. By
            default the whole file is decoded.
        crop: That part lies at the start, unless you pass `"center"`, or `"random"` for a place
            that `al.rng()` draws.
        mono: Whether to average the channels into one.
        extensions: Only files with these extensions, such as `".wav"`, are taken.
        storage_options: The settings of the object store, if you give a URL.
        cache: A local folder that keeps what was fetched from URLs.
        cache_bytes: The most that this folder may hold.
    """

    _kind = FileKind("audio file", EXTENSIONS, frozenset({".wma", ".amr", ".ape", ".wv"}))

    def __init__(
        self,
        root: filenames.PathLike,
        sample_rate: int | None = None,
        seconds: float | None = None,
        crop: Crop = None,
        *,
        mono: bool = True,
        extensions: str | Iterable[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self._decoder = Decoder(sample_rate, seconds, crop, mono)
        super().__init__(root, extensions, storage_options, cache, cache_bytes)
        # Finding a window takes many small reads, so one request for the whole file is faster.
        self._reads_whole_files = self._files._paths._any_remote

    def _decode(self, file: BinaryIO, out: Array | None) -> Array:
        return self._decoder.audio(file, self._decoder.draw(), out)

    def _field(self) -> Field | None:
        shape = self._decoder.shape
        return shape and Field(shape, np.float32)

    def _al_details(self) -> list[str]:
        return [*super()._al_details(), *self._decoder.details()]
