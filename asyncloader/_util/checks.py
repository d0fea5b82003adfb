"""Checks of plain arguments, worded the same everywhere."""

import math
import numbers

import numpy as np

from asyncloader.errors import OptionError, OptionTypeError


def integer(name: str, value: object, *, minimum: int = 0, maximum: int | None = None) -> int:
    """Return `value` as an int within the bounds. A bool or a float is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise OptionTypeError(f"{name} must be an integer, not {value!r}.")
    number = int(value)
    if number < minimum:
        raise OptionError(f"{name} must be at least {minimum}, not {number}.")
    if maximum is not None and number > maximum:
        raise OptionError(f"{name} must be at most {maximum}, not {number}.")
    return number


def optional_integer(name: str, value: object, **bounds: int) -> int | None:
    return None if value is None else integer(name, value, **bounds)


def flag(name: str, value: object) -> bool:
    """Return `value` as a bool. Other truthy things, such as "false", are refused."""
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise OptionTypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def seconds(name: str, value: object) -> float:
    """Return `value` as a finite time that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise OptionTypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise OptionError(f"{name} must be 0 or more seconds, and finite, not {value}.")
    return float(value)


def function(name: str, value: object) -> None:
    """Refuse what cannot be called, and one of our own classes in place of an instance."""
    if not callable(value):
        raise OptionTypeError(f"{name} takes functions, and {value!r} is not one.")
    if isinstance(value, type) and value.__module__.startswith("asyncloader."):
        raise OptionTypeError(f"{name} needs an instance: write {value.__name__}(...).")


def seed(value: object) -> int:
    """Return `value` as an unsigned 64-bit seed."""
    return integer("seed", value, maximum=2**64 - 1)


def epoch(value: object) -> int:
    return integer("epoch", value, maximum=2**63 - 1)


def layout(value: object) -> None:
    """Refuse anything but the two orders of an image's axes."""
    if value not in ("CHW", "HWC"):
        raise OptionError(f'layout must be "CHW" or "HWC", not {value!r}.')


def size_and_crop(size: object, crop: object) -> tuple[int, int] | None:
    """Return the `(height, width)` of pictures, if one is given. A crop needs one."""
    if crop not in (None, "center", "random"):
        raise OptionError(f'crop must be None, "center" or "random", not {crop!r}.')
    if size is None:
        if crop:
            raise OptionError(f"crop={crop!r} needs size=(height, width) as well.")
        return None
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise OptionTypeError(f"size must be (height, width), such as (224, 224), not {size!r}.")
    height, width = (integer("A side of size", side, minimum=1) for side in size)
    return height, width
