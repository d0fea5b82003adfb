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

    Samples are float32 `(channels, samples)`, resampled to `sample_rate` if it is given. With
    `seconds`, only that much is decoded, and a shorter file is padded with zeros. The window is at
    the start, or with `crop` at the `"center"` or at a `"random"` place, drawn from `al.rng()`.
    `mono=True` averages the channels. `root` may be a URL, with `storage_options`, `cache` and
    `cache_bytes` as in `open_files`.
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
        self._reads_whole_files = self._files._paths._any_remote  # type: ignore[misc]

    def _decode(self, file: BinaryIO, out: Array | None) -> Array:
        return self._decoder.audio(file, self._decoder.draw(), out)

    def _field(self) -> Field | None:
        shape = self._decoder.shape
        return shape and Field(shape, np.float32)

    def _al_details(self) -> list[str]:
        return [*super()._al_details(), *self._decoder.details()]
