"""An image that Pillow has opened, as colours or as the numbers that it stores."""

import importlib
import io
from typing import Any

import numpy as np
from PIL import Image, ImagePalette
from PIL.GifImagePlugin import GifImageFile

from asyncloader._codecs.images import tags
from asyncloader._codecs.images.formats import ImageHeader
from asyncloader._util.dtypes import Array


class _StrictFile(io.BytesIO):
    """Raises at its end, which Pillow passes over once a user sets LOAD_TRUNCATED_IMAGES."""

    def read(self, size: int | None = -1) -> bytes:
        if not (data := super().read(size)) and size:
            raise ValueError("it ends before its pixels do")
        return data


class _FirstGifFrame(GifImageFile):
    """Pillow would allocate the next frame's background on opening, before the size is checked."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, 0 if name == "disposal_method" else value)


def read(data: bytes, kind: str, *, mask: bool) -> ImageHeader:
    """The first frame of a format that needs no module of its own."""
    if mask and kind == "Avif":
        raise ValueError("the format does not keep a mask's numbers")
    # Image.open would apply Pillow's global pixel limit, and try other formats after a failure.
    opener = getattr(importlib.import_module(f"PIL.{kind}ImagePlugin"), f"{kind}ImageFile")
    image = (_FirstGifFrame if kind == "Gif" else opener)(_StrictFile(data))
    if kind == "Bmp" and image.mode in ("1", "L"):
        _restore_palette(image, data)
    return ImageHeader(
        image.height,
        image.width,
        tags.orientation(image.info.get("exif") or b""),
        image.info.get("icc_profile"),
        lambda shrink: numbers(image) if mask else colours(image),
    )


def _restore_palette(bmp: Any, data: bytes) -> None:
    """Pillow drops a grey palette, and then assumes 1 bit for two colours and 8 bits for more."""
    bits = data[24 if data[14] == 12 else 28]  # OS/2 has a shorter header
    if bits != (1 if bmp.mode == "1" else 8):
        levels = np.array([0, 255] if bmp.mode == "1" else range(256), np.uint8)
        bmp._mode, bmp.palette = "P", ImagePalette.raw("RGB", levels.repeat(3).tobytes())
        set_rawmode(bmp, "P" if bits == 8 else f"P;{bits}")


def set_rawmode(image: Any, rawmode: str) -> None:
    """Correct how Pillow will unpack the stored bytes."""
    image.tile = [tile._replace(args=(rawmode, *tile.args[1:])) for tile in image.tile]


def numbers(image: Any, bits: int = 8) -> Array:
    """The palette indices or grey levels, which Pillow stretches to 8 `bits` if they have fewer."""
    if len(image.getbands()) > 1:
        raise ValueError(f"a mask must be a palette or grey image, and this one is {image.mode}")
    array: Array = np.asarray(image)
    if image.mode == "1":
        return np.minimum(array.view(np.uint8), 1)
    if image.mode == "L" and bits < 8:
        return array // np.uint8(255 // (2**bits - 1))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def colours(image: Any, bits: int = 16) -> Array:
    """Grey, RGB or CMYK over white. `bits` is the depth of grey that has more than 8."""
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255 instead of scaling
        stored = np.asarray(image)
        grey = to_8_bits(stored, 2**bits - 1)
        if "transparency" in image.info:
            grey[stored == image.info["transparency"]] = 255
        return grey
    if image.mode == "La":  # premultiplied, which Pillow converts to nothing else
        image = image.convert("LA")
    flat = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return np.asarray(image if image.mode == flat else image.convert(flat))


def to_8_bits(stored: Array, white: int) -> Array:
    return ((stored.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
