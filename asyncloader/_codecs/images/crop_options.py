"""Checks of the options that shape a crop."""

import math
from numbers import Real
from typing import Any

from asyncloader._codecs.images.geometry import Bounds
from asyncloader.errors import OptionError


def _is_positive(value: Any, most: float) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and 0 < value <= most and math.isfinite(value)


def check_bounds(name: str, value: Any, most: float, example: str) -> Bounds:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if not (is_pair and all(_is_positive(each, most) for each in value) and value[0] <= value[1]):
        limit = f" and at most {most:g}" if math.isfinite(most) else ""
        raise OptionError(
            f"{name} must be (least, most), both above 0{limit}, such as {example}, not {value!r}."
        )
    return float(value[0]), float(value[1])


def check_crop_pct(value: Any) -> float:
    if not _is_positive(value, 1):
        raise OptionError(f"crop_pct must be above 0 and at most 1, such as 0.875, not {value!r}.")
    return float(value)
