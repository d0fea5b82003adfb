"""Transforms of the images in a sample."""

from typing import Any, BinaryIO, Literal

import numpy as np

from asyncloader._codecs.images.decoder import (
    MAX_PIXELS,
    Crop,
    Decoder,
    DecoderName,
    Interpolation,
    Layout,
)
from asyncloader._codecs.images.encoded import EncodedImage
from asyncloader._util import checks, dtypes, filenames
from asyncloader._util.rng import rng
from asyncloader.errors import OptionError, OptionTypeError
from asyncloader.transforms._encoded import EncodedFields
from asyncloader.transforms._fields import Fields, as_list, map_fields, refuse_batches

Mode = Literal["rgb", "mask"]


class DecodeImage:
    """Decodes the image in a field of a sample, with the options of `ImageFolder`.

    `field` is a position, a key or a path of keys. The field holds a file's bytes, or Hugging
    Face's `{bytes, path}`. If you give a local folder as `root`, it may hold a file name instead. A
    name that is absolute or leaves `root` by `..` is an error, but links are followed.

    `mode="mask"` gives the stored numbers as `(H, W)`, and resizes to the nearest pixel. `field`
    and `mode` may be lists, and the fields then get the same random crop.
    """

    thread_safe = True
    """A loader may call it on several threads at once."""

    def __init__(
        self,
        size: tuple[int, int] | None = None,
        crop: Crop = None,
        antialias: bool = True,
        *,
        field: Fields = 0,
        mode: Mode | list[Mode] = "rgb",
        layout: Layout = "CHW",
        max_pixels: int = MAX_PIXELS,
        exif: bool = True,
        icc: bool = True,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        crop_pct: float = 1.0,
        interpolation: Interpolation = "bilinear",
        decoder: DecoderName = "cpu",
        root: filenames.PathLike | None = None,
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
        self._encoded = EncodedFields("DecodeImage", "an image file", field, root)
        count = len(self._encoded.fields)
        self._modes = list(mode) if isinstance(mode, list) else [mode] * count
        if len(self._modes) != count or any(each not in ("rgb", "mask") for each in self._modes):
            raise OptionError(
                f'mode must be "rgb", "mask" or a list with one for each field, not {mode!r}.'
            )
        if decoder == "cuda" and "rgb" not in self._modes:
            raise OptionError('decoder="cuda" does not apply to masks, which the CPU decodes.')

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if fields := vars(self).pop("_fields", None):  # The pickle is older than `root`.
            self._encoded = EncodedFields("DecodeImage", "an image file", fields, None)

    def __call__(self, sample: Any) -> Any:
        """A sample like this one, with images in place of the bytes."""
        decoder, randoms = self._decoder, self._decoder.draw()

        def decode(index: int, file: BinaryIO) -> Any:
            if self._modes[index] == "mask":
                return decoder.mask(file.read(), randoms)
            if decoder.decoder == "cuda":
                return EncodedImage(decoder, file.read(), randoms)
            return decoder.image(file.read(), randoms)

        return self._encoded.map(sample, decode)

    def __repr__(self) -> str:
        details = ", ".join([*self._decoder.details(), *self._encoded.details()])
        return f"DecodeImage({details}, mode={self._modes!r})"


class RandomFlip:
    """Mirrors a sample's image from left to right, with probability `p`, drawn from `al.rng()`.

    It goes in `transform`, and also takes a video clip. `field` may be a list, such as an image and
    its `(H, W)` mask, which then flip together.
    """

    thread_safe = True
    """A loader may call it on several threads at once."""

    def __init__(self, p: float = 0.5, *, field: Fields = 0, layout: Layout = "CHW") -> None:
        if isinstance(p, bool) or not isinstance(p, int | float | np.floating) or not 0 <= p <= 1:
            raise OptionError(f"p must be a probability from 0 to 1, not {p!r}.")
        self._p = float(p)
        self._fields = as_list(field)
        checks.layout(layout)
        self._layout = layout

    def __call__(self, sample: Any) -> Any:
        """A sample like this one, with all the fields mirrored or none."""
        flips = rng().random() < self._p

        def flip(_: int, leaf: Any, name: str) -> Any:
            axis = self._width_axis(tuple(getattr(leaf, "shape", ())), name)
            if type(leaf) is EncodedImage and axis != leaf.width_axis:
                raise OptionError(f"{name} is not {self._layout}. Give RandomFlip its layout=.")
            if not flips:
                return leaf
            if type(leaf) is EncodedImage:
                return leaf.mirrored()
            return leaf.flip(axis) if dtypes.is_tensor(leaf) else np.flip(leaf, axis).copy()

        refuse_batches("RandomFlip")
        return map_fields(sample, "RandomFlip", self._fields, flip)

    def _width_axis(self, shape: tuple[int, ...], name: str) -> int:
        if len(shape) < 2:
            raise OptionTypeError(
                f"RandomFlip needs an array of at least two axes, and {name} is not one. "
                "Decode the image first, or choose it with field=."
            )
        if len(shape) == 2:
            return -1
        # Flipping along the wrong axis would swap colours or turn the image over, silently.
        own, other = (-3, -1) if self._layout == "CHW" else (-1, -3)
        if shape[other] in (1, 3, 4) and shape[own] > 4:
            raise OptionError(
                f"{name} has shape {shape}, which does not look like {self._layout}. "
                "Give RandomFlip the image's layout=."
            )
        return -1 if self._layout == "CHW" else -2

    def __repr__(self) -> str:
        return f"RandomFlip({self._p}, field={self._fields!r}, layout={self._layout!r})"
