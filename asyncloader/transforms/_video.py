"""Decoding the videos in a sample."""

from typing import Any

from asyncloader._codecs.images.decoder import Crop
from asyncloader._codecs.video.decoder import MAX_PIXELS, Clip, Decoder
from asyncloader._util import filenames
from asyncloader.transforms._encoded import EncodedFields
from asyncloader.transforms._fields import Fields


class DecodeVideo:
    """Decodes a clip from the video in a field of a sample, with the options of `VideoFolder`.

    `field` and `root` work as in `DecodeImage`. If `field` is a list, videos of equal length and
    shape get the same random start and crop.
    """

    thread_safe = True
    """A loader may call it on several threads at once."""

    def __init__(
        self,
        frames: int,
        stride: int = 1,
        size: tuple[int, int] | None = None,
        crop: Crop = None,
        *,
        clip: Clip = "center",
        field: Fields = 0,
        root: filenames.PathLike | None = None,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        self._decoder = Decoder(frames, stride, size, crop, clip, max_pixels)
        self._encoded = EncodedFields("DecodeVideo", "a video file", field, root)

    def __call__(self, sample: Any) -> Any:
        """A sample like this one, with clips in place of the files."""
        randoms = self._decoder.draw()
        return self._encoded.map(sample, lambda _, file: self._decoder.decode(file, randoms))

    def __repr__(self) -> str:
        return f"DecodeVideo({', '.join([*self._decoder.details(), *self._encoded.details()])})"
