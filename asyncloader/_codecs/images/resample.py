"""Resizing and the last copy, in code that releases the GIL."""

import math

import cv2
import numpy as np
from PIL import Image

from asyncloader._codecs.images.geometry import Box
from asyncloader._kernels import gather
from asyncloader._util.dtypes import Array

_KERNELS = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_MAX_BLURRED = 4  # past this reduction, averaging areas is cheaper than a wide blur
_MAX_WIDENED = 10_000  # rows; widening more before they are cropped could take gigabytes


def filtered(pixels: Array, height: int, width: int, interpolation: str, box: Box) -> Array:
    """Pillow's filters. The box may cut through pixels, and the filter reaches beyond it."""
    # Each pass rounds and clips, so the order is Pillow's too: across first, unless a tall image
    # is shrunk.
    rows, columns = pixels.shape[:2]
    if rows > 2 * columns and (rows * box.height > height or rows > _MAX_WIDENED):
        down = _resize_rows(pixels, height, box.top, box.height, interpolation)
        across = _resize_rows(cv2.transpose(down), width, box.left, box.width, interpolation)
        return cv2.transpose(across)
    across = _resize_rows(cv2.transpose(pixels), width, box.left, box.width, interpolation)
    return _resize_rows(cv2.transpose(across), height, box.top, box.height, interpolation)


def _resize_rows(
    pixels: Array, count: int, start: float, length: float, interpolation: str
) -> Array:
    """Resize a part of the first axis, given in fractions, to `count`."""
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    height, width = rows.shape
    top, bottom = start * height, min(1.0, start + length) * height
    if gather.native:
        out = np.empty((count, width), np.uint8)
        gather.native.resize_rows(rows, out, width, top, bottom, interpolation == "bicubic")
    else:
        kernel, box = Image.Resampling[interpolation.upper()], (0, top, width, bottom)
        out = np.asarray(Image.fromarray(rows).resize((width, count), kernel, box))
    return out.reshape(count, *pixels.shape[1:])


def smooth(pixels: Array, height: int, width: int, interpolation: str, *, antialias: bool) -> Array:
    """Faster resizing. With `antialias`, its bilinear filter is close to Pillow's."""
    if pixels.shape[:2] == (height, width):
        return pixels
    down, across = pixels.shape[0] / height, pixels.shape[1] / width
    if antialias and max(down, across) > _MAX_BLURRED:
        # INTER_AREA averages only if neither side grows.
        fewer = min(width, pixels.shape[1]), min(height, pixels.shape[0])
        pixels = cv2.resize(pixels, fewer, interpolation=cv2.INTER_AREA)
    elif antialias and max(down, across) > 1:
        (rows, sigma_y), (columns, sigma_x) = _blur(down), _blur(across)
        pixels = cv2.GaussianBlur(pixels, (columns, rows), sigma_x, sigmaY=sigma_y)
    return cv2.resize(pixels, (width, height), interpolation=_KERNELS[interpolation])


def _blur(reduction: float) -> tuple[int, float]:
    """Taps and sigma. Pillow's triangle has variance reduction² / 6, and interpolation adds 1/6."""
    if reduction <= 1:
        return 1, 1.0
    variance = (reduction**2 - 1) / 6
    if variance < 2 / 3:  # three taps can have exactly this variance
        return 3, math.sqrt(0.5 / math.log(2 / variance - 2))
    return 2 * round(2 * math.sqrt(variance)) + 1, math.sqrt(variance)


def nearest(pixels: Array, height: int, width: int) -> Array:
    """The value under the centre of each new pixel, for any dtype."""
    rows = (2 * np.arange(height) + 1) * pixels.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * pixels.shape[1] // (2 * width)
    chosen: Array = pixels[rows].take(columns, axis=1)
    return chosen


def write_planes(pixels: Array, out: Array) -> None:
    """Copy (H, W, 3) into a C-contiguous (3, H, W)."""
    cv2.split(pixels, list(out))
