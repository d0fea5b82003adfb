"""Crops, which depend only on sizes and draws, and EXIF orientations, as views of an array."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from asyncloader._util.dtypes import Array

_TRIES = 10
DRAWS = 2 + 2 * _TRIES  # uniform numbers for one random crop
SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)

Size = tuple[int, int]
Bounds = tuple[float, float]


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


def crop(
    image: Size,
    target: Size | None,
    kind: str | None,
    draws: Sequence[float],
    scale: Bounds = SCALE,
    ratio: Bounds = RATIO,
) -> Box:
    """The box that the options `size=target` and `crop=kind` choose."""
    if target is None or kind is None:
        return Box()
    aspect = (image[0] / target[0]) / (image[1] / target[1])
    return random_resized(aspect, draws, scale, ratio) if kind == "random" else centred(aspect)


def centred(aspect: float) -> Box:
    """The largest box of the target's shape. `aspect` is its width over height, in fractions."""
    height, width = min(1.0, 1 / aspect), min(1.0, aspect)
    return Box((1 - height) / 2, (1 - width) / 2, height, width)


def resized_centre(image: Size, target: Size, crop_pct: float) -> Box:
    """What timm keeps by resizing to `target / crop_pct` and cutting the centre, as it rounds."""
    # The small term keeps `crop_pct=target / n` from giving n - 1.
    covered = [math.floor(side / crop_pct + 1e-9) for side in target]
    if covered[0] == covered[1]:
        height, width = (covered[0] * side // min(image) for side in image)
    else:
        reduction = min(image[0] / covered[0], image[1] / covered[1])
        height, width = (round(side / reduction) for side in image)
    top, left = round((height - target[0]) / 2), round((width - target[1]) / 2)
    return Box(top / height, left / width, target[0] / height, target[1] / width)


def random_resized(
    aspect: float, draws: Sequence[float], scale: Bounds = SCALE, ratio: Bounds = RATIO
) -> Box:
    """The crop of Inception's training: the first try that fits, else the centre."""
    middle = math.sqrt(ratio[0] * ratio[1])
    for area_draw, stretch_draw in zip(draws[2::2], draws[3::2], strict=True):
        area = scale[0] + (scale[1] - scale[0]) * area_draw
        shape = aspect * middle * (ratio[1] / middle) ** (2 * stretch_draw - 1)
        height, width = math.sqrt(area / shape), math.sqrt(area * shape)
        if height <= 1 and width <= 1:
            return Box(draws[0] * (1 - height), draws[1] * (1 - width), height, width)
    if (scale, ratio) == (SCALE, RATIO):  # A saved run must resume with the crops that it had.
        return centred(aspect)
    return centred(aspect * min(max(1 / aspect, ratio[0]), ratio[1]))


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
