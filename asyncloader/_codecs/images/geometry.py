"""Crops and EXIF orientations, as views of an array."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from asyncloader._util.dtypes import Array

_TRIES = 10
DRAWS = 2 + 2 * _TRIES  # uniform numbers for one random crop
_MIN_AREA, _MAX_STRETCH = 0.08, 4 / 3


class Box(NamedTuple):
    """A part of the upright image, in fractions of its sides."""

    top: float = 0.0
    left: float = 0.0
    height: float = 1.0
    width: float = 1.0

    def of(self, pixels: Array) -> Array:
        rows, columns = pixels.shape[:2]
        return pixels[_span(self.top, self.height, rows), _span(self.left, self.width, columns)]


def _span(start: float, length: float, pixels: int) -> slice:
    count = max(1, round(length * pixels))
    first = min(round(start * pixels), pixels - count)
    return slice(first, first + count)


def centred(aspect: float) -> Box:
    """The largest box of the target's shape. `aspect` is its width over height, in fractions."""
    height, width = min(1.0, 1 / aspect), min(1.0, aspect)
    return Box((1 - height) / 2, (1 - width) / 2, height, width)


def random_resized(aspect: float, draws: Sequence[float]) -> Box:
    """The crop of Inception's training: the first try that fits, else the centre."""
    for area_draw, stretch_draw in zip(draws[2::2], draws[3::2], strict=True):
        area = _MIN_AREA + (1 - _MIN_AREA) * area_draw
        shape = aspect * _MAX_STRETCH ** (2 * stretch_draw - 1)
        height, width = math.sqrt(area / shape), math.sqrt(area * shape)
        if height <= 1 and width <= 1:
            return Box(draws[0] * (1 - height), draws[1] * (1 - width), height, width)
    return centred(aspect)


def is_sideways(orientation: int) -> bool:
    return orientation >= 5


def upright(pixels: Array, orientation: int) -> Array:
    if is_sideways(orientation):
        pixels = pixels.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::down, ::across]


def as_stored(pixels: Array, orientation: int) -> Array:
    """Undo `upright`. All but the quarter turns are their own inverse."""
    return upright(pixels, {6: 8, 8: 6}.get(orientation, orientation))
