"""Decoding the audio in a sample."""

from typing import Any

from asyncloader._codecs.audio.decoder import Crop, Decoder
from asyncloader._util import filenames
from asyncloader.transforms._encoded import EncodedFields
from asyncloader.transforms._fields import Fields


class DecodeAudio:
    """Decodes the audio file in a field of a sample, with the options of `AudioFolder`.

    `field` and `root` work as in `DecodeImage`. If `field` is a list, files of equal length get the
    same random part.
    """

    thread_safe = True
    """A loader may call it on several threads at once."""

    def __init__(
        self,
        sample_rate: int | None = None,
        seconds: float | None = None,
        crop: Crop = None,
        *,
        mono: bool = True,
        field: Fields = 0,
        root: filenames.PathLike | None = None,
    ) -> None:
        self._decoder = Decoder(sample_rate, seconds, crop, mono)
        self._encoded = EncodedFields("DecodeAudio", "an audio file", field, root)

    def __call__(self, sample: Any) -> Any:
        """A sample like this one, with float32 `(channels, samples)` in place of each file."""
        place = self._decoder.draw()
        return self._encoded.map(sample, lambda _, file: self._decoder.audio(file, place))

    def __repr__(self) -> str:
        return f"DecodeAudio({', '.join(self._decoder.details() + self._encoded.details())})"
