"""Grey, RGB and CMYK pixels as sRGB."""

import functools
import io

import cv2
import numpy as np
from PIL import Image, ImageCms

from asyncloader._util.dtypes import Array

_LEVELS = np.linspace(0, 255, 9).astype(np.uint8)
_PROBE = np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), -1).reshape(1, -1, 3)


def to_srgb(pixels: Array, profile: bytes | None) -> Array:
    mode = "L" if pixels.ndim == 2 else "RGB" if pixels.shape[2] == 3 else "CMYK"
    transform = conversion(profile, mode) if profile else None
    if transform is None and mode != "CMYK":
        return pixels if mode == "RGB" else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    return np.asarray(transform.apply(image) if transform else image.convert("RGB"))


@functools.lru_cache(maxsize=16)
def conversion(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a damaged or unfitting profile, which viewers ignore too."""
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # threads share it
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        moved = np.asarray(transform.apply(Image.fromarray(_PROBE)), np.int16) - _PROBE
        if np.abs(moved).max() <= 1:
            return None
    return transform
